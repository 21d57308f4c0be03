"""A cluster's settings, from --slurm_config and the flags that override it."""

import os
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from harmbench.pipeline.executors.slurm.limits import Cluster, Partition, minutes_of
from harmbench.pipeline.jobs import Job
from harmbench.support.config_files import Config, read_yaml
from harmbench.support.files import StrPath

_DEFAULT_TIMES = {"1": "24:00:00", "1.5": "00:10:00", "2": "05:00:00", "3": "05:00:00"}
# vLLM runs a driver, an engine and a worker for each GPU. A job with no GPU gets half of this.
_CORES_PER_GPU = 4
_MEGABYTES_PER_GPU = 64 * 1024
_MEGABYTES_WITHOUT_A_GPU = 16 * 1024
# Less means that the cluster does not know its nodes' memory.
_LEAST_MEGABYTES = 1000
_MOST_WARNING_SECONDS = 300
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU", "SBATCH_MEM_PER_NODE")
# As a setting's value: send no such option.
_NONE = "none"


def _value_in(words: list[str], name: str, letter: str) -> str | None:
    values = re.findall(rf"(?:^|\s)(?:--{name}[=\s]|-{letter}\s?)(\S+)", " ".join(words))
    return values[-1] if values else None


def _unless_none(value: object) -> Any:
    return None if value == _NONE else value


class SlurmConfig(Config):
    """Each field that has a description is also a flag of run_pipeline."""

    partition: str | None = Field(default=None, description="the partition (default: the cluster's own)")
    account: str | None = Field(default=None, description="the account (default: the cluster's own)")
    qos: str | None = Field(
        default=None, description="the quality of service (default: the cluster's own)"
    )
    cpus_per_gpu: PositiveInt | None = Field(
        default=None, description="default: 4, or a GPU's share of its node"
    )
    mem_per_gpu: str | None = Field(
        default=None, description="default: 64G, or a GPU's share of its node"
    )
    cpus_per_task: PositiveInt | None = Field(
        default=None, description="the same number of cores for every job"
    )
    mem: str | None = Field(
        default=None, description="the same memory for every job, or none to ask for none"
    )
    cpu_partition: str | None = Field(
        default=None, description="for jobs with no GPU (default: --partition)"
    )
    cpu_account: str | None = Field(
        default=None, description="for jobs with no GPU (default: --account)"
    )
    cpu_qos: str | None = Field(default=None, description="for jobs with no GPU (default: --qos)")
    cpu_mem: str | None = Field(
        default=None, description="for jobs with no GPU (default: 16G, or two cores' share of a node)"
    )
    time: dict[str, str] = Field(
        default_factory=dict,
        description=f"time limits (default: {' '.join(map('='.join, _DEFAULT_TIMES.items()))})",
    )
    gpu_option: str = Field(
        default="--gpus-per-node={n}",
        pattern=r"^--\S*\{n\}\S*$",
        description="how to ask for {n} GPUs (default: --gpu_option=--gpus-per-node={n})",
    )
    setup: list[str] = Field(
        default_factory=list, description="a shell line to run before each job; repeatable"
    )
    sbatch_arg: list[str] = Field(
        default_factory=list, description="such as --sbatch_arg=--constraint=a100; repeatable"
    )
    cpu_sbatch_arg: list[str] | None = Field(
        default=None, description='replaces --sbatch_arg for jobs with no GPU; give "" for none'
    )
    min_gpus: NonNegativeInt = Field(
        default=0, description="1 where the site takes no job without a GPU"
    )
    # Their flags are those of `PipelineOptions`.
    max_jobs: PositiveInt | None = None
    max_parallel: PositiveInt = 64

    @field_validator("mem", "mem_per_gpu", "cpu_mem", "cpu_account", "cpu_qos", mode="before")
    @classmethod
    def _spell_none(cls, value: object) -> object:
        return _NONE if value is False or str(value).lower() == _NONE else value

    @model_validator(mode="after")
    def _check_one_cluster(self) -> Self:
        if len(self._clusters_named()) > 1:
            raise ValueError(
                "sbatch_arg and cpu_sbatch_arg must name one cluster, since jobs wait for each other"
            )
        return self

    @field_validator("time", mode="before")
    @classmethod
    def _check_times(cls, times: object) -> object:
        for step, time in times.items() if isinstance(times, dict) else ():
            if str(step) not in _DEFAULT_TIMES:
                raise ValueError(f"{step!r} is not one of the steps {', '.join(_DEFAULT_TIMES)}")
            # YAML reads an unquoted 24:00:00 as 86400, which SLURM would take for minutes.
            if not (isinstance(time, str) and re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time)):
                raise ValueError(
                    f'the time for step {step} must look like "2-00:00:00" or "90", with the quotes'
                )
        return times

    @classmethod
    def load(cls, path: StrPath | None, overrides: Mapping[str, Any]) -> Self:
        """The file's settings, under those of `overrides` that are set."""
        values = cls.parse(read_yaml(path) if path else {}, str(path)).model_dump()
        given = {name: overrides[name] for name in cls.model_fields if overrides.get(name)}
        return cls.parse(
            values | given | {"time": values["time"] | dict(given.get("time", ()))}, "The SLURM flags"
        )

    def own_argument(self, name: str, letter: str) -> str | None:
        """The value that `sbatch_arg` gives an option, which beats ours."""
        return _value_in(self.sbatch_arg, name, letter)

    def _clusters_named(self) -> set[str]:
        given = (
            _value_in(words or [], "clusters?", "M") for words in (self.sbatch_arg, self.cpu_sbatch_arg)
        )
        return set(filter(None, given))

    @property
    def clusters(self) -> str | None:
        """Where the jobs may go, as --clusters names it. None for this machine's own."""
        inherited = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
        return next(iter(self._clusters_named()), inherited or None)

    def for_jobs_with(self, num_gpus: int) -> Self:
        """The settings that apply to such a job."""
        if num_gpus or self.min_gpus:
            return self
        own = {
            name: getattr(self, f"cpu_{name}")
            for name in ("partition", "account", "qos", "mem", "sbatch_arg")
        }
        return self.model_copy(update={name: value for name, value in own.items() if value is not None})

    def cluster(self, num_gpus: int = 1) -> Cluster:
        """Of several clusters, the first stands for them all."""
        own = self.for_jobs_with(num_gpus)
        account = own.own_argument("account", "A") or own.account or os.environ.get("SBATCH_ACCOUNT")
        qos = own.own_argument("qos", "q") or own.qos or os.environ.get("SBATCH_QOS")
        name = (self.clusters or "").partition(",")[0]
        return Cluster(_unless_none(account), _unless_none(qos), None if name in ("", "all") else name)

    def partition_for(self, num_gpus: int) -> str | None:
        own = self.for_jobs_with(num_gpus)
        return own.own_argument("partition", "p") or own.partition or os.environ.get("SBATCH_PARTITION")

    def minutes_wanted(self, job: Job) -> int | None:
        """None for no limit. A packed job gets the time of one unit, and is requeued for more."""
        own = self.for_jobs_with(job.num_gpus).own_argument("time", "t")
        times = [minutes_of(own or (_DEFAULT_TIMES | self.time)[setup.step]) for setup in job.setups]
        return None if None in times else max(filter(None, times))

    def minutes(self, job: Job, partition: Partition) -> int | None:
        return min(filter(None, [self.minutes_wanted(job), partition.max_minutes]), default=None)

    def warning_seconds(self, job: Job, partition: Partition) -> int:
        """How long before its limit the job is warned."""
        return min(
            (self.minutes(job, partition) or _MOST_WARNING_SECONDS) * 60 // 6, _MOST_WARNING_SECONDS
        )

    def _cores(self, gpus: int, partition: Partition) -> int | None:
        if self.cpus_per_task or (gpus and self.cpus_per_gpu):
            return self.cpus_per_task or gpus * (self.cpus_per_gpu or 0)
        if self.own_argument("cpus-per-gpu", "c") or (
            gpus and "DefCpuPerGPU" in partition.defaults_per_gpu
        ):
            return None
        if not gpus:
            return min([_CORES_PER_GPU // 2, *(node.cores for node in partition.nodes)])
        # No more than the GPUs' share of a node, so that the rest of its GPUs can be used.
        shares = [node.cores * gpus // node.gpus for node in partition.nodes if node.gpus >= gpus]
        return max(
            1, min([_CORES_PER_GPU * gpus, *(shares or [node.cores for node in partition.nodes])])
        )

    def _memory(self, gpus: int, partition: Partition) -> dict[str, str | None]:
        if gpus and self.mem_per_gpu:
            return {"mem-per-gpu": self.mem_per_gpu}
        if self.mem:
            return {"mem": self.mem}
        if any(word.startswith("--mem") for word in self.sbatch_arg) or any(
            map(os.environ.get, _MEMORY_VARIABLES)
        ):
            return {}
        if gpus and "DefMemPerGPU" in partition.defaults_per_gpu:
            return {}
        if gpus:
            shares = [
                node.megabytes * gpus // node.gpus for node in partition.nodes if node.gpus >= gpus
            ]
        else:
            shares = [node.megabytes * min(2, node.cores) // node.cores for node in partition.nodes]
        wanted = _MEGABYTES_PER_GPU * gpus or _MEGABYTES_WITHOUT_A_GPU
        megabytes = min([wanted, partition.max_megabytes or wanted, *shares])
        return {"mem": f"{megabytes}M"} if shares and megabytes >= _LEAST_MEGABYTES else {}

    def resources(self, job: Job, partition: Partition | None = None) -> list[str]:
        """The sbatch arguments for a job. The user's own come last, and so win."""
        partition = partition or Partition()
        own, gpus = self.for_jobs_with(job.num_gpus), max(job.num_gpus, self.min_gpus)
        options = {
            # Some sites export nothing by default, and the jobs would lose their keys.
            "export": None if os.environ.get("SBATCH_EXPORT", "").upper().startswith("ALL,") else "ALL",
            "nodes": 1,
            "time": self.minutes(job, partition) or "UNLIMITED",
            "signal": f"B:USR1@{self.warning_seconds(job, partition)}",
            "partition": self.partition_for(gpus),
            "account": own.account,
            "qos": own.qos,
            "cpus-per-task": own._cores(gpus, partition),
            **own._memory(gpus, partition),
        }
        ours = [f"--{name}={value}" for name, value in options.items() if _unless_none(value)]
        asks_for_gpus = [self.gpu_option.replace("{n}", str(gpus))] if gpus else []
        return [*ours, *asks_for_gpus, *filter(None, own.sbatch_arg)]
