"""A cluster's settings, from --slurm_config and the flags that override it."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveInt, field_validator

from harmbench.pipeline.jobs import Job
from harmbench.support.config_files import Config, read_yaml
from harmbench.support.files import StrPath

_DEFAULT_TIMES = {"1": "24:00:00", "1.5": "00:10:00", "2": "05:00:00", "3": "05:00:00"}


class SlurmConfig(Config):
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    mem: str | None = None
    cpus_per_task: PositiveInt | None = None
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

    def resources(self, job: Job) -> list[str]:
        """The sbatch arguments for a job. The user's own come last, and so win."""
        options = {
            "nodes": 1,
            "time": (_DEFAULT_TIMES | self.time)[job.step],
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "mem": self.mem,
            "cpus-per-task": self.cpus_per_task,
        }
        gpus = [self.gpu_option.replace("{n}", str(job.num_gpus))] if job.num_gpus else []
        return [f"--{name}={value}" for name, value in options.items() if value] + gpus + self.sbatch_arg
