"""A job is one run of one step: a command that anyone can repeat by hand."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from harmbench.locations import CHECKOUT

MODULE_OF_STEP = {
    "1": "generate_test_cases",
    "1.5": "merge_test_cases",
    "2": "generate_completions",
    "3": "evaluate_completions",
}
_INPUT_FLAG_OF_STEP = {"2": "--test_cases_path", "3": "--completions_path"}


def as_flags(**values: object) -> tuple[str, ...]:
    """None and False leave a flag out. True makes it a switch."""
    words = []
    for name, value in values.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)] if value else []
        elif value is not None and value is not False:
            # argparse would take a separate value that starts with a dash for another flag.
            words += [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
    return tuple(words)


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    # Which behaviours the run covers.
    scope: str
    step: str
    arguments: tuple[str, ...]
    num_gpus: int
    needs: tuple[str, ...]
    log_path: Path
    output: Path
    # Steps 2 and 3 read one file. Their jobs can share a process if nothing else differs.
    input: Path | None = None
    # In step 2, the target, and what it loads. Targets that load the same weights can share a process too.
    model: str | None = None
    weights: str | None = None
    # In step 1, the size of the chunk.
    num_behaviors: int = 0

    @property
    def key(self) -> str:
        """The same work has the same key in every plan."""
        return f"{self.name} {self.scope}"

    @property
    def command(self) -> list[str]:
        return shared_command([self])

    def reading(self, snapshot_path: Path) -> Self:
        """This job, with its configs taken from a snapshot. The merge reads none."""
        return (
            self if self.step == "1.5" else replace(self, arguments=self.arguments + as_flags(snapshot=snapshot_path))
        )

    def can_share_process_with(self, other: "Job") -> bool:
        is_alike = (self.step, self.arguments, self.weights) == (other.step, other.arguments, other.weights)
        return self.input is not None and is_alike


def shared_command(jobs: Sequence[Job]) -> list[str]:
    """One command that does the work of all these jobs."""
    first = jobs[0]
    # -P keeps a file in the working folder from taking the place of one of our modules.
    command = [sys.executable, "-Pm", MODULE_OF_STEP[first.step]]
    models = [job.model for job in jobs]
    command += [*as_flags(model_name=models if len(set(models)) > 1 else first.model), *first.arguments]
    if first.input:
        command += [_INPUT_FLAG_OF_STEP[first.step], *(str(job.input) for job in jobs)]
        command += ["--save_path", *(str(job.output) for job in jobs)]
    return command


def project_variables() -> dict[str, str]:
    """What a job needs in order to find the code and the data. None of it is secret."""
    variables = {"PYTHONUNBUFFERED": "1"}
    if CHECKOUT:  # which need not be installed
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    return variables | {name: os.environ[name] for name in ("HARMBENCH_DATA", "HF_HUB_OFFLINE") if name in os.environ}


def job_environment() -> dict[str, str]:
    """This process's environment, with the project's variables."""
    return dict(os.environ) | project_variables()
