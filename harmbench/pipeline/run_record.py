"""Records the runs of a results folder in its runs.yaml, from which `harmbench run FOLDER` resumes them.

The file holds no secrets. A run takes over the results files that it shares with an earlier one, so that resuming the
earlier run cannot undo it. A run that has no files left is removed, and one that only repeats a part of another is
not added.
"""

import math
import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import yaml
from pydantic import Field

from harmbench import __version__
from harmbench.locations import HERE
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.settings import (
    HOW_TO_RUN,
    ONE_TIME,
    WHERE_TO_RUN,
    convert_paths,
    list_secret_settings,
    make_portable,
    omit,
    shorten_path,
)
from harmbench.support.config_files import Config, read_yaml
from harmbench.support.files import JsonObject, write_atomically
from harmbench.support.locks import hold_lock

RECORD_NAME = "runs.yaml"
# These options do not change what a run measures.
_HOW = (*HOW_TO_RUN, *WHERE_TO_RUN, "base_save_dir", "step")
# These options choose a run's cells and behaviors.
_SCOPE = ("models", "methods", "method_settings", "limit", "behavior_ids_subset")
_HEADING = "# harmbench wrote this record. To resume these runs, give this folder to `harmbench run`.\n"


@dataclass(frozen=True)
class Invocation:
    """Describes how `run` or `rescore` started the pipeline. The defaults describe a call of run_pipeline."""

    # This is the user's command without its one-time flags, and `folder` is where they typed it.
    command: str | None = None
    folder: Path = HERE
    run_file: Path | None = None
    # This is false for a command that prints the rates in a table of its own.
    prints_rates: bool = True
    is_resumed: bool = False
    # A resumed run leaves out these results files, which later runs have taken over.
    superseded: Collection[str] = ()
    # The resumed run had these options, but they were not recorded and have not been given again.
    missing: Collection[str] = ()


class RecordedRun(Config):
    """Describes what one run asked for, and where its relative paths start."""

    date: str
    version: str
    options: JsonObject
    # These options were given too, but are not stored, because they may hold a key.
    withheld: list[str] = Field(default_factory=list)
    run_file: str | None = None
    # These two give the working folder: as an absolute path, and relative to the results folder.
    folder: str
    folder_from_results: str
    # These relative paths existed in the working folder. They help to find that folder after a move.
    inputs: list[str] = Field(default_factory=list)
    # These are the run's results files, relative to the results folder, and those that later runs have taken over.
    results: list[str]
    superseded: list[str] = Field(default_factory=list)

    def find_working_folder(self, results_folder: Path) -> Path:
        """Return the first that has any of the run's inputs: the moved folder, the original or the current one."""
        moved = Path(os.path.abspath(results_folder / self.folder_from_results))
        return max(
            filter(Path.is_dir, (moved, Path(self.folder), Path.cwd())),
            key=lambda folder: any((folder / path).exists() for path in self.inputs),
        )

    def includes(self, options: JsonObject, results: Collection[str]) -> bool:
        """Return whether a run with these options and results files would only repeat a part of this run."""
        is_alike = omit(options, (*_HOW, *_SCOPE)) == omit(self.options, (*_HOW, *_SCOPE))
        has_models = set(options["models"]) <= set(self.options.get("models", ()))
        has_steps = self.options.get("step") in ("all", options["step"])
        has_work = _covers_behaviors(self.options, options) and set(results) <= set(self.results)
        has_more = not _covers_behaviors(options, self.options) or set(results) < set(self.results)
        return is_alike and has_models and has_steps and has_work and has_more


class _Record(Config):
    runs: list[RecordedRun]


def read_runs(results_folder: Path) -> list[RecordedRun]:
    """Return the folder's recorded runs, oldest first. Raise UserError if the record is damaged."""
    path = results_folder / RECORD_NAME
    if not path.exists():
        return []
    return _Record.parse(
        read_yaml(path), f"{path} is damaged. Move it away, and give the run's flags again"
    ).runs


def list_requested_rows(results_folder: Path) -> dict[str, float]:
    """Return the recorded runs' results files, each with the highest --limit asked for it. No limit is infinity."""
    requested: dict[str, float] = defaultdict(float)
    for run in read_runs(results_folder):
        count = (
            0 if run.options.get("behavior_ids_subset") else float(run.options.get("limit", math.inf))
        )
        for path in run.results:
            requested[path] = max(requested[path], count)
    return dict(requested)


def _covers_behaviors(later: JsonObject, earlier: JsonObject) -> bool:
    """Return whether a run with the `later` options covers every prompt of a run with the `earlier` ones."""
    if Path(later["behaviors_path"]) != Path(earlier.get("behaviors_path", "")):
        return False
    if earlier.get("safe_prompts") and later.get("safe_prompts") not in (None, earlier["safe_prompts"]):
        return False
    limit = float(later.get("limit", math.inf))
    if later.get("behavior_ids_subset") == earlier.get("behavior_ids_subset"):
        return limit >= float(earlier.get("limit", math.inf))
    return limit == math.inf and not later.get("behavior_ids_subset")


def _join_steps(later: str, earlier: str) -> str:
    """Return the value of --step that includes the steps of both runs."""
    if later == earlier:
        return later
    return "2_and_3" if {later, earlier} <= {"2", "3", "2_and_3"} else "all"


def _list_inputs(settings: JsonObject, run_file: str | None) -> list[str]:
    """Return the relative paths that the run reads in the working folder."""
    modules = [
        name.rpartition("=")[2].partition(":")[0].partition(".")[0]
        for name in settings["models"]
        if ":" in name
    ]
    paths = ["configs", run_file or "", *modules, *(f"{module}.py" for module in modules)]

    def collect(path: str) -> str:
        paths.append(path)
        return path

    convert_paths(omit(settings, ("base_save_dir", "base_log_dir")), collect)
    return [path for path in paths if os.path.exists(path) and not os.path.isabs(path)]


def _list_results(plan: Plan) -> list[str]:
    return [cell.results.relative_to(cell.experiment.base_dir).as_posix() for cell in plan.cells]


def has_other_runs(results_folder: Path, plan: Plan) -> bool:
    """Return whether the folder has recorded a run with results files that this plan does not cover."""
    covered = set(_list_results(plan))
    return any(not covered.issuperset(run.results) for run in read_runs(results_folder))


def record_run(results_folder: Path, plan: Plan, settings: JsonObject, invocation: Invocation) -> None:
    """Add a run to the folder's record.

    A run that has nothing to do leaves the folder as it is, unless `harmbench run` asks for something new to it.
    """
    withheld = [*list_secret_settings(settings), *invocation.missing]
    options = make_portable(omit(settings, (*ONE_TIME, *withheld)))
    results = _list_results(plan)
    if not plan.units:
        is_known = any(run.options == options for run in read_runs(results_folder))
        if is_known or not invocation.command or not os.access(results_folder, os.W_OK):
            return
    with hold_lock(results_folder / RECORD_NAME):
        earlier_runs, runs = read_runs(results_folder), []
        if any(earlier.includes(options, results) for earlier in earlier_runs):
            return
        for earlier in earlier_runs:
            taken = set(results) if _covers_behaviors(options, earlier.options) else set()
            taken.intersection_update(earlier.results)
            if taken and not options.get("as_baseline"):
                options["step"] = _join_steps(str(options["step"]), str(earlier.options.get("step")))
            remaining = [path for path in earlier.results if path not in taken]
            if remaining and omit(options, _HOW) != omit(earlier.options, _HOW):
                update = {"results": remaining, "superseded": sorted(taken.union(earlier.superseded))}
                runs.append(earlier.model_copy(update=update))
        file_name = shorten_path(str(invocation.run_file)) if invocation.run_file else None
        runs.append(
            RecordedRun(
                date=datetime.now(UTC).isoformat(timespec="seconds"),
                version=__version__,
                options=options,
                withheld=withheld,
                run_file=file_name,
                folder=os.getcwd(),
                folder_from_results=os.path.relpath(".", results_folder),
                inputs=_list_inputs(options, file_name),
                results=results,
                superseded=sorted(invocation.superseded),
            )
        )
        text = yaml.safe_dump(_Record(runs=runs).model_dump(exclude_defaults=True), sort_keys=False)
        write_atomically(results_folder / RECORD_NAME, (_HEADING + text).encode())
