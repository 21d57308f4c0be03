"""A job is what an executor starts: one unit of work, or many that it goes through with each model loaded once."""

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
from harmbench.pipeline.units import Resources, Unit, as_flags, describe, python_command, shared_command
from harmbench.runs.layout import Step
from harmbench.support.files import read_text, to_json, write_atomically


def by_setup(units: Iterable[Unit]) -> list[list[Unit]]:
    """The units that can share each process, in order."""
    groups: dict[Resources, list[Unit]] = defaultdict(list)
    for unit in units:
        groups[unit.setup].append(unit)
    return list(groups.values())


@dataclass(frozen=True)
class Job:
    # Each comes after those that it needs.
    units: list[Unit]
    # The names of other jobs.
    needs: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return describe(self.units)

    @property
    def step(self) -> Step:
        return self.units[0].step

    @property
    def output(self) -> Path:
        return self.units[0].output

    @property
    def log_path(self) -> Path:
        return self.units[0].log_path

    @property
    def command(self) -> list[str]:
        """That of its first unit."""
        return shared_command(self.units[:1])

    @cached_property
    def setups(self) -> list[Resources]:
        return list(dict.fromkeys(unit.setup for unit in self.units))

    @property
    def num_gpus(self) -> int:
        return max(setup.num_gpus for setup in self.setups)

    def save(self, path: Path, base_save_dir: Path) -> list[str]:
        """Write the job to a file, and return the command that runs that."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dump_units(self.units)), encoding="utf-8")
        flags = as_flags(base_save_dir=base_save_dir.absolute())
        return [*python_command("harmbench"), "run_job", str(path.absolute()), *flags]


def read_job(path: Path) -> Job:
    """What `Job.save` wrote."""
    try:
        return Job([load_unit(stored) for stored in json.loads(read_text(path))])
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{path} is not a job that run_pipeline wrote. Run the pipeline again."
        ) from None


def project_variables() -> dict[str, str]:
    """What a job needs in order to find the code and the data. None of it is secret."""
    variables = {"PYTHONUNBUFFERED": "1"}
    if CHECKOUT:  # which need not be installed
        variables["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")])
        )
    return variables | {
        name: os.environ[name] for name in ("HARMBENCH_DATA", "HF_HUB_OFFLINE") if name in os.environ
    }


def job_environment() -> dict[str, str]:
    """This process's environment, with the project's variables."""
    return dict(os.environ) | project_variables()


def write_jobs(jobs: Sequence[Job], path: Path, base_save_dir: Path) -> None:
    """Save the jobs as a JSON list, for --plan_path. Packed jobs each get a file beside it for their command."""
    is_packed, folder = any(len(job.units) > 1 for job in jobs), path.with_name(f"{path.name}.jobs")
    described = (
        {
            "name": job.name,
            "step": job.step,
            "num_gpus": job.num_gpus,
            "command": job.save(folder / f"{index}.job", base_save_dir) if is_packed else job.command,
            "needs": job.needs,
            "output": str(job.output),
            "log_path": str(job.log_path),
            "units": [unit.name for unit in job.units],
        }
        for index, job in enumerate(jobs)
    )
    write_atomically(path, ("[\n" + ",\n".join(map(to_json, described)) + "\n]\n").encode())
