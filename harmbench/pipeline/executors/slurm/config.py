"""Reads the SLURM settings from --slurm_config and the flags, and turns them into sbatch arguments."""

import os
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from harmbench.pipeline.executors.slurm.limits import Cluster, Partition, parse_minutes
from harmbench.pipeline.jobs import Job
from harmbench.support.config_files import Config, read_yaml
from harmbench.support.files import StrPath
from harmbench.support.secrets import is_secret_name, redact_known, remember

_DEFAULT_TIMES = {"1": "24:00:00", "1.5": "00:10:00", "2": "05:00:00", "3": "05:00:00"}
# vLLM runs a driver, an engine and a worker for each GPU. A job with no GPU gets half as many cores.
_CORES_PER_GPU = 4
_MEGABYTES_PER_GPU = 64 * 1024
_MEGABYTES_WITHOUT_A_GPU = 16 * 1024
# A smaller amount means that the cluster is not configured with its nodes' real memory.
_MIN_MEGABYTES = 1000
_MAX_WARNING_SECONDS = 300
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU", "SBATCH_MEM_PER_NODE")
# A setting with this value is left out of the sbatch arguments.
_NONE = "none"
# This finds a variable or an option whose value is written out, and is not a path, a variable or a command.
_NAMED_LITERAL = re.compile(r"(?<![\w./-])([\w-]+=|--[\w-]+\s+)['\"]?(\w[\w./+=:-]*)")
# This finds a long assigned word with many or scattered digits, a long run of letters and digits, or a URL's password.
_UNNAMED_KEY = re.compile(
    r"=['\"]?(?=[\w-]*(?:\d{5}|[a-z]\d+[a-z]))[\w-]{16,}(?![\w./-])|[\s'\"][\w-]*?(?=[a-z]*\d)[a-z\d]{20}|://[^/\s@$]+:[^/\s@$]+@",
    re.IGNORECASE,
)


def _find_option_value(arguments: list[str], name: str, letter: str) -> str | None:
    """Return the last value that the arguments give to an sbatch option, by its long name or letter, or None."""
    values = re.findall(rf"(?:^|\s)(?:--{name}[=\s]|-{letter}\s?)(\S+)", " ".join(arguments))
    return values[-1] if values else None


def _holds_key(script: str) -> bool:
    """Return whether shell code seems to spell out a key, and register each value that its name marks as one."""
    for name, value in _NAMED_LITERAL.findall(script):
        if is_secret_name(name.strip("= ")):
            remember(value)
    return redact_known(script) != script or bool(_UNNAMED_KEY.search(script))


def _parse_none(value: object) -> Any:
    return None if value == _NONE else value


class SlurmConfig(Config):
    """Holds the SLURM settings. Each field that has a description is also a flag of run_pipeline."""

    partition: str | None = Field(
        default=None, description="the partition (default: the cluster's default)"
    )
    account: str | None = Field(default=None, description="the account (default: the cluster's default)")
    qos: str | None = Field(
        default=None, description="the quality of service (default: the cluster's default)"
    )
    cpus_per_gpu: PositiveInt | None = Field(
        default=None,
        description="CPU cores per GPU (default: 4, or a GPU's share of its node if that is less)",
    )
    mem_per_gpu: str | None = Field(
        default=None,
        description="memory per GPU (default: 64G, or a GPU's share of its node if that is less)",
    )
    cpus_per_task: PositiveInt | None = Field(
        default=None, description="a fixed number of CPU cores for every job"
    )
    mem: str | None = Field(
        default=None,
        description="a fixed amount of memory for every job, or `none` to request no memory",
    )
    cpu_partition: str | None = Field(
        default=None, description="the partition for jobs with no GPU (default: --partition)"
    )
    cpu_account: str | None = Field(
        default=None, description="the account for jobs with no GPU (default: --account)"
    )
    cpu_qos: str | None = Field(
        default=None, description="the QOS for jobs with no GPU (default: --qos)"
    )
    cpu_mem: str | None = Field(
        default=None,
        description="the memory for jobs with no GPU (default: 16G, or two cores' share of a node)",
    )
    time: dict[str, str] = Field(
        default_factory=dict,
        description=f"the time limit of each step (default: {' '.join(map('='.join, _DEFAULT_TIMES.items()))})",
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
        default_factory=list,
        description="an extra sbatch argument, such as --sbatch_arg=--constraint=a100; repeatable",
    )
    cpu_sbatch_arg: list[str] | None = Field(
        default=None, description='replaces --sbatch_arg for jobs with no GPU; give "" for none'
    )
    min_gpus: NonNegativeInt = Field(
        default=0,
        description="the minimum number of GPUs per job; use 1 if the site rejects jobs with no GPU",
    )
    # `PipelineOptions` declares the flags for these three fields.
    job_per_unit: bool = False
    max_jobs: PositiveInt | None = None
    max_parallel: PositiveInt = 64

    @field_validator("mem", "mem_per_gpu", "cpu_mem", "cpu_account", "cpu_qos", mode="before")
    @classmethod
    def _normalize_none(cls, value: object) -> object:
        return _NONE if value is False or str(value).lower() == _NONE else value

    @model_validator(mode="after")
    def _check_one_cluster(self) -> Self:
        if len(self._list_named_clusters()) > 1:
            raise ValueError(
                "sbatch_arg and cpu_sbatch_arg must name one cluster, since jobs wait for each other"
            )
        return self

    @model_validator(mode="after")
    def _check_setup_can_be_passed(self) -> Self:
        arguments = " ".join([*self.sbatch_arg, *(self.cpu_sbatch_arg or ())])
        if self.setup_holds_key and re.search(r"--export[=\s](?!\S*\bALL\b)", arguments, re.IGNORECASE):
            raise ValueError(
                "a setup line seems to hold a key, which must not go into a batch script, and --export keeps it "
                "from the job's environment. Read the key from a file, as in `source ~/keys.sh`"
            )
        return self

    @property
    def setup_holds_key(self) -> bool:
        return _holds_key("\n".join(self.setup))

    @field_validator("time", mode="before")
    @classmethod
    def _check_times(cls, times: object) -> object:
        for step, time in times.items() if isinstance(times, dict) else ():
            if str(step) not in _DEFAULT_TIMES:
                raise ValueError(f"{step!r} is not one of the steps {', '.join(_DEFAULT_TIMES)}")
            # YAML reads an unquoted 24:00:00 as 86400, which SLURM would interpret as minutes.
            if not (isinstance(time, str) and re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time)):
                raise ValueError(
                    f'the time for step {step} must look like "2-00:00:00" or "90", with the quotes'
                )
        return times

    @classmethod
    def load(cls, path: StrPath | None, overrides: Mapping[str, Any]) -> Self:
        """Read the settings from the file, if there is one, and apply the values in `overrides` that are set."""
        file_values = cls.parse(read_yaml(path) if path else {}, str(path)).model_dump()
        flag_values = {name: overrides[name] for name in cls.model_fields if overrides.get(name)}
        return cls.parse(
            file_values
            | flag_values
            | {"time": file_values["time"] | dict(flag_values.get("time", ()))},
            "The SLURM flags",
        )

    def _find_user_argument(self, name: str, letter: str) -> str | None:
        """Return the value that `sbatch_arg` gives to an option, or None. It overrides the other settings."""
        return _find_option_value(self.sbatch_arg, name, letter)

    def _list_named_clusters(self) -> set[str]:
        names = (
            _find_option_value(arguments or [], "clusters?", "M")
            for arguments in (self.sbatch_arg, self.cpu_sbatch_arg)
        )
        return set(filter(None, names))

    @property
    def clusters(self) -> str | None:
        """The clusters that the jobs may go to, as a value for --clusters. None means this machine's cluster."""
        inherited = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
        return next(iter(self._list_named_clusters()), inherited or None)

    def _select_settings(self, num_gpus: int) -> Self:
        """Return the settings for a job with this many GPUs. The `cpu_...` settings apply if it gets none."""
        if num_gpus or self.min_gpus:
            return self
        cpu_settings = {
            name: getattr(self, f"cpu_{name}")
            for name in ("partition", "account", "qos", "mem", "sbatch_arg")
        }
        return self.model_copy(
            update={name: value for name, value in cpu_settings.items() if value is not None}
        )

    def make_cluster(self, num_gpus: int = 1) -> Cluster:
        """Return the cluster whose limits apply to a job with this many GPUs. If several are named, use the first."""
        settings = self._select_settings(num_gpus)
        account = (
            settings._find_user_argument("account", "A")
            or settings.account
            or os.environ.get("SBATCH_ACCOUNT")
        )
        qos = settings._find_user_argument("qos", "q") or settings.qos or os.environ.get("SBATCH_QOS")
        name = (self.clusters or "").partition(",")[0]
        return Cluster(_parse_none(account), _parse_none(qos), None if name in ("", "all") else name)

    def choose_partition(self, num_gpus: int) -> str | None:
        """Return the partition for a job with this many GPUs, or None for the cluster's default."""
        settings = self._select_settings(num_gpus)
        return (
            settings._find_user_argument("partition", "p")
            or settings.partition
            or os.environ.get("SBATCH_PARTITION")
        )

    def get_requested_minutes(self, job: Job) -> int | None:
        """Return the time limit that the settings ask for, in minutes, or None for no limit.

        A packed job gets the time of one unit, and is requeued if it needs more.
        """
        user_time = self._select_settings(job.num_gpus)._find_user_argument("time", "t")
        times = [
            parse_minutes(user_time or (_DEFAULT_TIMES | self.time)[resources.step])
            for resources in job.distinct_resources
        ]
        return None if None in times else max(filter(None, times))

    def choose_time_limit(self, job: Job, partition: Partition) -> int | None:
        """Return the job's time limit in minutes, capped at the partition's maximum, or None for no limit."""
        return min(filter(None, [self.get_requested_minutes(job), partition.max_minutes]), default=None)

    def choose_warning_seconds(self, job: Job, partition: Partition) -> int:
        """Return how many seconds before its time limit SLURM should signal the job."""
        return min(
            (self.choose_time_limit(job, partition) or _MAX_WARNING_SECONDS) * 60 // 6,
            _MAX_WARNING_SECONDS,
        )

    def _choose_cores(self, gpus: int, partition: Partition) -> int | None:
        """Return the number of CPU cores to request, or None if the user's arguments or the site's defaults set it."""
        if self.cpus_per_task or (gpus and self.cpus_per_gpu):
            return self.cpus_per_task or gpus * (self.cpus_per_gpu or 0)
        if self._find_user_argument("cpus-per-gpu", "c") or (
            gpus and "DefCpuPerGPU" in partition.defaults_per_gpu
        ):
            return None
        if not gpus:
            return min([_CORES_PER_GPU // 2, *(node.cores for node in partition.nodes)])
        # The job takes no more than its GPUs' share of a node's cores, so that the node's other GPUs stay usable.
        shares = [node.cores * gpus // node.gpus for node in partition.nodes if node.gpus >= gpus]
        return max(
            1, min([_CORES_PER_GPU * gpus, *(shares or [node.cores for node in partition.nodes])])
        )

    def _choose_memory(self, gpus: int, partition: Partition) -> dict[str, str | None]:
        """Return the sbatch option that requests memory, or an empty dictionary if none should be sent."""
        if gpus and self.mem_per_gpu:
            return {"mem-per-gpu": self.mem_per_gpu}
        if self.mem:
            return {"mem": self.mem}
        if any(argument.startswith("--mem") for argument in self.sbatch_arg) or any(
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
        default_megabytes = _MEGABYTES_PER_GPU * gpus or _MEGABYTES_WITHOUT_A_GPU
        megabytes = min([default_megabytes, partition.max_megabytes or default_megabytes, *shares])
        return {"mem": f"{megabytes}M"} if shares and megabytes >= _MIN_MEGABYTES else {}

    def build_sbatch_arguments(self, job: Job, partition: Partition) -> list[str]:
        """Return the sbatch arguments for a job. The user's `sbatch_arg` comes last, so that it takes precedence."""
        settings = self._select_settings(job.num_gpus)
        gpus = max(job.num_gpus, self.min_gpus)
        options = {
            # Some sites export no environment variables by default, and the jobs would then lose their API keys.
            "export": None if os.environ.get("SBATCH_EXPORT", "").upper().startswith("ALL,") else "ALL",
            "nodes": 1,
            "time": self.choose_time_limit(job, partition) or "UNLIMITED",
            "signal": f"B:USR1@{self.choose_warning_seconds(job, partition)}",
            "partition": self.choose_partition(gpus),
            "account": settings.account,
            "qos": settings.qos,
            "cpus-per-task": settings._choose_cores(gpus, partition),
            **settings._choose_memory(gpus, partition),
        }
        arguments = [f"--{name}={value}" for name, value in options.items() if _parse_none(value)]
        gpu_arguments = [self.gpu_option.replace("{n}", str(gpus))] if gpus else []
        return [*arguments, *gpu_arguments, *filter(None, settings.sbatch_arg)]
