"""Step 1's provenance: one journal for an experiment, shared by all of its chunks, runs and merges."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from harmbench.behaviors import Behavior
from harmbench.errors import UserError
from harmbench.moved import moved_name
from harmbench.runs import format_1
from harmbench.runs.journal import append_entries, read_entries
from harmbench.runs.lineage import FORMAT_VERSION, Content, Recipe, Settings
from harmbench.runs.method_inputs import MethodInputs, RowInputs
from harmbench.runs.origin import Origin
from harmbench.runs.provenance import WITHOUT_PROVENANCE, check_format
from harmbench.support.config_files import Config
from harmbench.support.files import digest, locked

__getattr__ = partial(moved_name, __name__)


@dataclass(frozen=True, eq=False)
class Making:
    """One way in which test cases were made. Many stamps share it."""

    recipe: Recipe
    inputs: MethodInputs = field(default_factory=MethodInputs)
    origin: Origin = field(default_factory=Origin)


class _MakingLine(Config):
    format: int
    making: str
    settings: Settings
    contents: dict[str, Content]
    format_1_settings: Settings
    inputs: MethodInputs
    origin: Origin


class Stamp(NamedTuple):
    """What one behaviour's test cases in one run were made from."""

    behavior_id: str
    run_id: str | None
    # None from the moment that their saving begins until it has ended.
    making: Making | None
    row_inputs: Mapping[str, str] = {}
    failed_requests: int = 0
    unverified: bool = False
    slurm_job: str | None = None

    def row_change(self, behavior: Behavior, now: RowInputs) -> str | None:
        """Which of the things that were read for this behaviour has changed."""
        is_format_1 = self.making and self.making.recipe.is_format_1
        found = {"row": format_1.row_digest(behavior)} if is_format_1 else now.of(behavior)
        return next((name for name, value in found.items() if self.row_inputs.get(name, value) != value), None)


class Merge(Config):
    # The runs that the merged set is limited to. None means all.
    runs: list[str | None] | None = None
    # Once it has ended: fingerprints of the merged file, and of its parts' sizes and times.
    output: str | None = None
    parts: str | None = None
    # Whether the method did it with code of its own, whose result we cannot work out.
    by_method: bool = False


class Stamps:
    def __init__(self, save_dir: Path) -> None:
        self._path = save_dir / "test_cases.provenance"
        self._makings: dict[str, Making] = {}
        # By run and behaviour ID, oldest first.
        self.latest: dict[tuple[str | None, str], Stamp] = {}
        self.merge = Merge()
        # The behaviours that step 1 has saved since the last merge ended.
        self.since_merge: set[str] = set()
        for line in read_entries(self._path):
            check_format(line, self._path)
            try:
                self._take(line)
            except (KeyError, TypeError, ValueError, UserError):
                raise UserError(f"{self._path} is damaged. {WITHOUT_PROVENANCE}") from None

    def _take(self, line: dict[str, Any]) -> None:
        if "id" in line:
            stamp = self._stamp_of(line) if line["format"] > 1 else self._format_1_stamp_of(line)
            self.latest.pop((stamp.run_id, stamp.behavior_id), None)
            self.latest[stamp.run_id, stamp.behavior_id] = stamp
            self.since_merge.add(stamp.behavior_id)
        elif "merge" in line:
            self.merge = Merge.parse(line["merge"], "")
            if self.merge.output:
                self.since_merge.clear()
        elif line["making"] not in self._makings:
            read = _MakingLine.parse(line, "")
            recipe = Recipe(read.settings, read.contents, read.format_1_settings)
            self._makings[read.making] = Making(recipe, read.inputs, read.origin)

    def _stamp_of(self, line: dict[str, Any]) -> Stamp:
        if "making" not in line:
            return Stamp(line["id"], line["run_id"], None)
        extras = {name: line[name] for name in ("failed_requests", "unverified", "slurm_job") if name in line}
        return Stamp(line["id"], line["run_id"], self._makings[line["making"]], dict(line["row_inputs"]), **extras)

    def _format_1_stamp_of(self, line: dict[str, Any]) -> Stamp:
        key = str(line["settings"])
        if key not in self._makings:
            settings = format_1.method_settings(line["settings"]["method"], line["settings"]["config"])
            self._makings[key] = Making(Recipe(settings | {"version": 1}, is_format_1=True))
        making, row_inputs = self._makings[key], {"row": line["row"]}
        return Stamp(line["id"], line["run_id"], making, row_inputs, slurm_job=line.get("slurm_job"))

    def _append(self, lines: Iterable[dict[str, Any]]) -> None:
        stamped = [{"format": FORMAT_VERSION} | line for line in lines]
        with locked(self._path):
            append_entries(self._path, stamped)
        for line in stamped:
            self._take(line)

    def begin(self, behavior_ids: Iterable[str], run_id: str | None) -> None:
        """Call before saving. If `add` never follows, whatever was saved counts as unfinished."""
        self._append({"id": behavior_id, "run_id": run_id} for behavior_id in behavior_ids)

    def add(self, making: Making, run_id: str | None, details: Mapping[str, Settings]) -> None:
        """Call after saving. `details` has each behaviour's `row_inputs`, and any other field of a `Stamp`."""
        recipe = making.recipe
        described = {"settings": recipe.settings, "contents": recipe.contents, "format_1_settings": recipe.as_format_1}
        described |= {name: getattr(making, name).model_dump(exclude_defaults=True) for name in ("inputs", "origin")}
        key = digest(described)
        if key not in self._makings:
            self._append([{"making": key} | described])
        shared = {"run_id": run_id, "making": key}
        if slurm_job := os.environ.get("SLURM_JOB_ID"):
            shared["slurm_job"] = slurm_job
        self._append({"id": behavior_id} | shared | own for behavior_id, own in details.items())

    def note_merge(self, merge: Merge) -> None:
        self._append([{"merge": merge.model_dump(exclude_defaults=True)}])

    def behavior_ids(self) -> set[str]:
        return {behavior_id for _, behavior_id in self.latest}

    @property
    def are_format_1(self) -> bool:
        return all(stamp.making and stamp.making.recipe.is_format_1 for stamp in self.latest.values())

    def departures(self) -> list[str]:
        """Why these test cases are not the paper's. The newest stamp decides, as it does in a merge."""
        newest = next((stamp.making.recipe for stamp in reversed(self.latest.values()) if stamp.making), None)
        if newest and newest.is_format_1 and (name := newest.settings["method"]) in format_1.REWRITTEN:
            return [f"an earlier release made the {name} test cases, with an algorithm unlike the original's"]
        return []

    def made_before_requeue(self, behavior_id: str, run_id: str | None) -> bool:
        """Whether this very SLURM job did the work before it was preempted. --overwrite need not redo that."""
        stamp = self.latest.get((run_id, behavior_id))
        restarted = int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
        return bool(restarted and stamp and stamp.slurm_job == os.environ.get("SLURM_JOB_ID"))


def made_otherwise(stamps: Collection[Stamp], recipe: Recipe | None = None) -> dict[str, list[str]]:
    """The behaviours that were not made with `recipe` (None: that of the newest stamp), and what differs."""
    made = [(stamp.behavior_id, stamp.making) for stamp in stamps if stamp.making]
    if not made:
        return {}
    wanted = recipe or made[-1][1].recipe
    changes = {making: making.recipe.changes(wanted) for making in {making for _, making in made}}
    return {behavior_id: changes[making] for behavior_id, making in made if changes[making]}
