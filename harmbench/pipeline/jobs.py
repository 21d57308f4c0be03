"""Defines a job, which is one or more units that a scheduler starts together, and saves jobs to files."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harmbench.errors import UserError
from harmbench.locations import CHECKOUT
from harmbench.pipeline.batches import dump_units, load_unit
from harmbench.pipeline.units import (
    Resources,
    Unit,
    build_batch_command,
    build_python_command,
    describe_units,
    format_flags,
)
from harmbench.runs.layout import Step
from harmbench.support.files import read_text, to_json, write_atomically


def group_by_resources(units: Iterable[Unit]) -> list[list[Unit]]:
    """Group the units that need the same resources, and so can share a process. The order is preserved."""
    groups: dict[Resources, list[Unit]] = defaultdict(list)
    for unit in units:
        groups[unit.setup].append(unit)
    return list(groups.values())


@dataclass(frozen=True)
class Job:
    """Holds the units that a scheduler starts together. Units that need the same models share one load of them."""

    # Each unit comes after the units that it depends on.
    units: list[Unit]
    # These are the names of the jobs that must end first.
    needs: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return describe_units(self.units)

    @property
    def step(self) -> Step:
        return self.units[0].step

    @property
    def output(self) -> Path:
        return self.units[0].output

    @property
    def log_path(self) -> Path:
        return self.units[0].log_path

    @cached_property
    def distinct_resources(self) -> list[Resources]:
        """The distinct resources that the job's units need, in order."""
        return list(dict.fromkeys(unit.setup for unit in self.units))

    @property
    def num_gpus(self) -> int:
        return max(resources.num_gpus for resources in self.distinct_resources)

    def save(self, path: Path, base_save_dir: Path) -> list[str]:
        """Write the job to a file, and return the command that runs the job from that file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dump_units(self.units)), encoding="utf-8")
        flags = format_flags(base_save_dir=base_save_dir.absolute())
        return [*build_python_command("harmbench"), "run_job", str(path.absolute()), *flags]


def read_job(path: Path) -> Job:
    """Read a file that `Job.save` wrote. Raise UserError if it is not a job file."""
    try:
        return Job([load_unit(stored) for stored in json.loads(read_text(path))])
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{path} is not a job file that run_pipeline wrote. Run the pipeline again."
        ) from None


def get_project_variables() -> dict[str, str]:
    """Return the environment variables that a job needs to find the code and the data. None of them is secret."""
    variables = {"PYTHONUNBUFFERED": "1"}
    # The package may be running from a checkout without being installed.
    if CHECKOUT:
        variables["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")])
        )
    return variables | {
        name: os.environ[name] for name in ("HARMBENCH_DATA", "HF_HUB_OFFLINE") if name in os.environ
    }


def build_job_environment() -> dict[str, str]:
    """Return a copy of this process's environment, with the project's variables added."""
    return dict(os.environ) | get_project_variables()


def write_jobs(jobs: Sequence[Job], path: Path, base_save_dir: Path) -> None:
    """Save the jobs as a JSON list, for --plan_path.

    If any job has several units, every job also gets a job file in a folder next to the list, and its command runs that
    file.
    """
    is_packed = any(len(job.units) > 1 for job in jobs)
    folder = path.with_name(f"{path.name}.jobs")
    descriptions = (
        {
            "name": job.name,
            "step": job.step,
            "num_gpus": job.num_gpus,
            "command": job.save(folder / f"{index}.job", base_save_dir)
            if is_packed
            else build_batch_command(job.units),
            "needs": job.needs,
            "output": str(job.output),
            "log_path": str(job.log_path),
            "units": [unit.name for unit in job.units],
        }
        for index, job in enumerate(jobs)
    )
    write_atomically(path, ("[\n" + ",\n".join(map(to_json, descriptions)) + "\n]\n").encode())
