"""A cluster's settings, from --slurm_config and the flags that override it."""

import os
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveInt, field_validator

from harmbench.pipeline.executors.slurm_limits import Cluster, Partition, minutes_of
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


class SlurmConfig(Config):
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    mem: str | None = None
    cpus_per_task: PositiveInt | None = None
    cpus_per_gpu: PositiveInt | None = None
    mem_per_gpu: str | None = None
    # For jobs with no GPU.
    cpu_partition: str | None = None
    cpu_mem: str | None = None
    max_jobs: PositiveInt | None = None
    time: dict[str, str] = Field(default_factory=dict)
    gpu_option: str = Field(default="--gpus-per-node={n}", pattern=r"^--\S*\{n\}\S*$")
    max_parallel: PositiveInt = 64
    setup: list[str] = Field(default_factory=list)
    sbatch_arg: list[str] = Field(default_factory=list)

    @field_validator("time", mode="before")
    @classmethod
    def _check_times(cls, times: Any) -> Any:
        for step, time in times.items() if isinstance(times, dict) else ():
            if str(step) not in _DEFAULT_TIMES:
                raise ValueError(f"{step!r} is not one of the steps {', '.join(_DEFAULT_TIMES)}")
            # YAML reads an unquoted 24:00:00 as 86400, which SLURM would take for minutes.
            if not (isinstance(time, str) and re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time)):
                raise ValueError(f'the time for step {step} must look like "2-00:00:00" or "90", with the quotes')
        return times

    @classmethod
    def load(cls, path: StrPath | None, overrides: Mapping[str, Any]) -> Self:
        """The file's settings, under those of `overrides` that are set."""
        values = cls.parse(read_yaml(path) if path else {}, str(path)).model_dump()
        given = {name: overrides[name] for name in cls.model_fields if overrides.get(name)}
        return cls.parse(values | given | {"time": values["time"] | dict(given.get("time", ()))}, "The SLURM flags")

    def own_argument(self, name: str, letter: str) -> str | None:
        """The value that `sbatch_arg` gives an option, which beats ours."""
        values = re.findall(rf"(?:^|\s)(?:--{name}[=\s]|-{letter}\s?)(\S+)", " ".join(self.sbatch_arg))
        return values[-1] if values else None

    def cluster(self) -> Cluster:
        return Cluster(self.own_argument("account", "A") or self.account, self.own_argument("qos", "q") or self.qos)

    def partition_for(self, num_gpus: int) -> str | None:
        chosen = self.partition if num_gpus else self.cpu_partition or self.partition
        return self.own_argument("partition", "p") or chosen or os.environ.get("SBATCH_PARTITION")

    def minutes_wanted(self, job: Job) -> int | None:
        """None for no limit. A packed job gets the time of one unit, and is requeued for more."""
        own = self.own_argument("time", "t")
        times = [minutes_of(own or (_DEFAULT_TIMES | self.time)[setup.step]) for setup in job.setups]
        return None if None in times else max(filter(None, times))

    def minutes(self, job: Job, partition: Partition) -> int | None:
        return min(filter(None, [self.minutes_wanted(job), partition.max_minutes]), default=None)

    def warning_seconds(self, job: Job, partition: Partition) -> int:
        """How long before its limit the job is warned."""
        return min((self.minutes(job, partition) or _MOST_WARNING_SECONDS) * 60 // 6, _MOST_WARNING_SECONDS)

    def _cores(self, gpus: int, partition: Partition) -> int | None:
        if self.cpus_per_task or (gpus and self.cpus_per_gpu):
            return self.cpus_per_task or gpus * (self.cpus_per_gpu or 0)
        if self.own_argument("cpus-per-gpu", "c") or (gpus and "DefCpuPerGPU" in partition.defaults_per_gpu):
            return None
        if not gpus:
            return min([_CORES_PER_GPU // 2, *(node.cores for node in partition.nodes)])
        # No more than the GPUs' share of a node, so that the rest of its GPUs can be used.
        shares = [node.cores * gpus // node.gpus for node in partition.nodes if node.gpus >= gpus]
        return max(1, min([_CORES_PER_GPU * gpus, *(shares or [node.cores for node in partition.nodes])]))

    def _memory(self, gpus: int, partition: Partition) -> dict[str, str | None]:
        if gpus and self.mem_per_gpu:
            return {"mem-per-gpu": self.mem_per_gpu}
        if own := self.mem if gpus else self.cpu_mem or self.mem:
            return {"mem": own}
        if any(word.startswith("--mem") for word in self.sbatch_arg):
            return {}
        if gpus and "DefMemPerGPU" in partition.defaults_per_gpu:
            return {}
        if gpus:
            shares = [node.megabytes * gpus // node.gpus for node in partition.nodes if node.gpus >= gpus]
        else:
            shares = [node.megabytes * min(2, node.cores) // node.cores for node in partition.nodes]
        wanted = _MEGABYTES_PER_GPU * gpus or _MEGABYTES_WITHOUT_A_GPU
        megabytes = min([wanted, partition.max_megabytes or wanted, *shares])
        return {"mem": f"{megabytes}M"} if shares and megabytes >= _LEAST_MEGABYTES else {}

    def resources(self, job: Job, partition: Partition | None = None) -> list[str]:
        """The sbatch arguments for a job. The user's own come last, and so win."""
        partition = partition or Partition()
        options = {
            "nodes": 1,
            "time": self.minutes(job, partition) or "UNLIMITED",
            "signal": f"B:USR1@{self.warning_seconds(job, partition)}",
            "partition": self.partition_for(job.num_gpus),
            "account": self.account,
            "qos": self.qos,
            "cpus-per-task": self._cores(job.num_gpus, partition),
            **self._memory(job.num_gpus, partition),
        }
        gpus = [self.gpu_option.replace("{n}", str(job.num_gpus))] if job.num_gpus else []
        return [f"--{name}={value}" for name, value in options.items() if value] + gpus + self.sbatch_arg
