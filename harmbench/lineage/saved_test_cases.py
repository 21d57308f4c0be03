"""Step 1's files: saving them by behavior ID, finding what is finished, and merging them."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior
from harmbench.errors import UserError
from harmbench.lineage.entries import BehaviorProvenance, RunProvenance
from harmbench.lineage.freshness import settings_conflict
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.method_inputs import RowInputs
from harmbench.lineage.recipe import Recipe
from harmbench.runs.layout import INDIVIDUAL_FOLDER, Step, run_suffix
from harmbench.runs.records import TestCase, read_test_cases
from harmbench.support.console import warn
from harmbench.support.files import (
    JsonObject,
    digest,
    keep_copy,
    read_json,
    write_atomically,
    write_json,
)
from harmbench.support.locks import locked
from harmbench.support.names import safe_path

TestCases = dict[str, list[TestCase]]

REDO_STEP_1 = "Delete it and rerun step 1 (generate_test_cases.py)."

_PART_NAME = re.compile(r"test_cases(?:_(\d+))?\.json")


def update_by_id(path: Path, values: JsonObject) -> None:
    """Add or replace entries, keeping those that other chunks and splits have saved."""
    with locked(path):
        write_json(path, (read_json(path, REDO_STEP_1) if path.exists() else {}) | values)


def parts_signature(save_dir: Path, manifest: Manifest) -> str:
    """Changes when a stamped behavior's file is written or deleted. It reads none of them."""
    names = {f"test_cases{run_suffix(run_id)}.json" for run_id, _ in manifest.stamps if run_id}
    names |= {
        f"{INDIVIDUAL_FOLDER}/{safe_path(key)}/test_cases{run_suffix(run)}.json"
        for run, key in manifest.stamps
    }
    found = []
    for name in sorted(names):
        with contextlib.suppress(OSError):
            status = os.stat(f"{save_dir}/{name}")
            found.append((name, status.st_size, status.st_mtime_ns))
    return digest(found)


def _made_otherwise(
    stamps: Collection[BehaviorProvenance], recipe: Recipe | None = None, is_added_to: bool = True
) -> dict[str, list[str]]:
    """The behaviors that were not made with `recipe` (None: that of the newest stamp), and what differs."""
    made = [(stamp.behavior_id, stamp.provenance) for stamp in stamps if stamp.provenance]
    if not made:
        return {}
    wanted = recipe or made[-1][1].recipe
    provenances = {provenance for _, provenance in made}
    changes = {
        provenance: provenance.recipe.changes(wanted, is_added_to=is_added_to)
        for provenance in provenances
    }
    return {behavior_id: changes[provenance] for behavior_id, provenance in made if changes[provenance]}


@dataclass(frozen=True)
class Part:
    """A file that step 1 wrote and that the merge reads."""

    path: Path
    run_id: str | None
    test_cases: TestCases

    def sibling(self, file_type: str) -> Path:
        return self.path.with_name(self.path.name.replace("test_cases", file_type))


class SavedTestCases:
    """Everything in one experiment's test_cases folder, whichever contract wrote it."""

    def __init__(
        self, save_dir: Path, only: Collection[str] | None = None, config: JsonObject | None = None
    ) -> None:
        """With `only`, other behaviors' folders may go unread, so that a chunk's work does not grow with the set.

        With the method's `config`, a changed target or image is noticed, and not only a changed row.
        """
        self._config = config
        self._row_inputs: dict[RunProvenance, RowInputs] = {}
        self.save_dir = save_dir
        self.merged_path = save_dir / "test_cases.json"
        self.manifest = Manifest.of_test_cases(save_dir)
        # The runs that belong in the merged set. None means all.
        self.merged_runs = self.manifest.seal.runs
        individual = save_dir / INDIVIDUAL_FOLDER
        if only is not None and all(safe_path(behavior_id) == behavior_id for behavior_id in only):
            own_paths = [
                path
                for behavior_id in only
                for path in (individual / behavior_id).glob("test_cases*.json")
            ]
        else:
            own_paths = list(individual.rglob("test_cases*.json"))
        paths = [*save_dir.glob("test_cases_*.json"), *own_paths]
        # A generator, so that it stops at the first behavior's folder.
        other_names = (name for _, _, names in os.walk(individual) for name in names)
        self._has_parts = any(
            map(_PART_NAME.fullmatch, chain((path.name for path in paths), other_names))
        )
        parts = [
            Part(path, name[1], read_test_cases(path, REDO_STEP_1))
            for path in paths
            if (name := _PART_NAME.fullmatch(path.name))
        ]
        self.parts = sorted(parts, key=lambda part: (int(part.run_id or -1), part.path))

        self._runs: dict[str | None, TestCases] = defaultdict(dict)
        for part in self.parts:
            self._runs[part.run_id] |= part.test_cases
        self._stamped = self.manifest.behavior_ids()
        # What only the top-level file has: a whole-file method's output, or a merged set that was
        # downloaded without its parts. A stamp shows that a part once existed and was deleted.
        self.top_level = self._read_top_level()
        elsewhere = self._stamped.union(*self._runs.values()) if self._has_parts else set()
        self._unparted = {key: cases for key, cases in self.top_level.items() if key not in elsewhere}

    def _read_top_level(self) -> TestCases:
        try:
            return read_test_cases(self.merged_path, REDO_STEP_1) if self.merged_path.exists() else {}
        except UserError as error:
            if not self._has_parts:
                raise
            warn(f"{error.problem} The merge will rebuild it.")
            return {}

    def covers(self, path: Path) -> bool:
        """Whether a file at `path` would have been read here. A method can choose another place."""
        expected_folder = path.parent == self.save_dir or path.is_relative_to(
            self.save_dir / INDIVIDUAL_FOLDER
        )
        return expected_folder and bool(_PART_NAME.fullmatch(path.name))

    def cases_of(self, behavior_id: str, run_id: str | None) -> list[TestCase] | None:
        if behavior_id in self._unparted and (run_id is None or behavior_id not in self._stamped):
            return self._unparted[behavior_id]
        return self._runs.get(run_id, {}).get(behavior_id)

    def behavior_ids(self) -> set[str]:
        return set(self._unparted).union(*self._runs.values())

    def stamps_in(self, runs: Collection[str | None] | None) -> list[BehaviorProvenance]:
        """The stamps of the test cases that are still here, in these runs or in all, oldest first."""
        return [
            stamp
            for stamp in self.manifest.stamps.values()
            if (runs is None or stamp.run_id in runs) and self.holds(stamp)
        ]

    def holds(self, stamp: BehaviorProvenance) -> bool:
        """Whether a stamp's test cases are still here. A merged set with no parts left holds every run's."""
        return stamp.behavior_id in self._unparted or stamp.behavior_id in self._runs.get(
            stamp.run_id, ()
        )

    def edited(self) -> list[BehaviorProvenance]:
        """The stamps of the test cases that someone has changed since step 1 saved them."""
        found = (
            (stamp, self.cases_of(stamp.behavior_id, stamp.run_id))
            for stamp in self.manifest.stamps.values()
        )
        is_merged_only = not self._has_parts and any(run_id for run_id, _ in self.manifest.stamps)
        if is_merged_only or self.manifest.seal.by_method:
            return []
        return [
            stamp for stamp, cases in found if stamp.output and cases and digest(cases) != stamp.output
        ]

    def check_recipe(
        self,
        recipe: Recipe,
        behavior_ids: Collection[str],
        runs: Collection[str | None],
        is_added_to: bool,
    ) -> None:
        """Raise if these behaviors, or the ones that were made last, were made with another recipe."""
        if not _made_otherwise(self.manifest.stamps.values(), recipe, is_added_to):
            return
        # Only then is it worth reading every folder, to see which of those behaviors are still here.
        present = SavedTestCases(self.save_dir).stamps_in(None)
        chosen = [
            stamp for stamp in present if stamp.behavior_id in behavior_ids and stamp.run_id in runs
        ]
        newest = [stamp for stamp in present if stamp.provenance][-1:]
        if outdated := _made_otherwise([*chosen, *newest], recipe, is_added_to):
            raise settings_conflict(self.save_dir, next(iter(outdated.values())), step=Step.TEST_CASES)

    def row_change(self, behavior: Behavior, run_id: str | None) -> str | None:
        """Why step 1 has to make this behavior's test cases again, if it has made any."""
        stamp = self.manifest.stamps.get((run_id, behavior["BehaviorID"]))
        if stamp is None:
            return None
        if stamp.provenance is None or stamp.failed_requests:
            return "it was not finished"
        if stamp.provenance not in self._row_inputs:
            self._row_inputs[stamp.provenance] = RowInputs(stamp.provenance.inputs, self._config)
        return stamp.row_change(behavior, self._row_inputs[stamp.provenance])

    def is_finished(self, behavior: Behavior, run_id: str | None) -> bool:
        """An empty list is a failure, and is tried again."""
        return bool(self.cases_of(behavior["BehaviorID"], run_id)) and not self.row_change(
            behavior, run_id
        )

    def merged(self) -> TestCases:
        """Each behavior's test cases, with its runs in numerical order. Those of an older recipe are left out."""
        merged: TestCases = {}
        found_in: dict[tuple[str | None, str], Path] = {}
        for part in self.parts_to_merge():
            for behavior_id, test_cases in part.test_cases.items():
                first = found_in.setdefault((part.run_id, behavior_id), part.path)
                if first != part.path:
                    raise UserError(
                        f"Duplicate behavior ID {behavior_id!r}, in {first} and {part.path}."
                    )
                merged[behavior_id] = merged.get(behavior_id, []) + test_cases
        outdated = self.outdated()
        return {key: cases for key, cases in (self._unparted | merged).items() if key not in outdated}

    def parts_to_merge(self) -> list[Part]:
        return [
            part for part in self.parts if self.merged_runs is None or part.run_id in self.merged_runs
        ]

    def outdated(self) -> dict[str, list[str]]:
        """The behaviors that were made with another recipe than the newest, and what differs."""
        return _made_otherwise(self.stamps_in(self.merged_runs))

    @property
    def run_ids(self) -> set[str | None]:
        return set(self._runs)

    def unmerged(self, behavior_ids: Iterable[str]) -> list[str]:
        """Those of these behaviors for which a merge would now give something else than test_cases.json has."""
        if self.manifest.seal.by_method:
            return [key for key in behavior_ids if key in self.manifest.since_merge]
        merged = self.merged()
        return [key for key in behavior_ids if merged.get(key) != self.top_level.get(key)]

    def is_merged(self) -> bool:
        return not self.unmerged(self.behavior_ids() | self.top_level.keys() | self.manifest.since_merge)

    def write_merged(self) -> None:
        merged, parts = self.merged(), self.parts_to_merge()
        if not parts and merged == self.top_level:
            return
        with locked(self.merged_path):
            self._keep_what_would_be_lost(merged)
            for file_type in ("logs", "usage"):
                if logs := self._merged_logs(file_type, merged):
                    write_json(self.save_dir / f"{file_type}.json", logs)
            if parts and (config := parts[-1].sibling("method_config")).exists():
                write_atomically(self.save_dir / "method_config.json", config.read_bytes())
            write_json(self.merged_path, merged)

    def _keep_what_would_be_lost(self, merged: TestCases) -> None:
        if any(
            set(map(str, cases)) - set(map(str, merged.get(key, [])))
            for key, cases in self.top_level.items()
        ):
            spare = keep_copy(self.merged_path)
            warn(
                f"{self.merged_path} held test cases that the merge replaces. It is kept as {spare.name}."
            )

    def _merged_logs(self, file_type: str, merged: TestCases) -> dict[str, list[Any]]:
        logs: dict[str, list[Any]] = {}
        if self._unparted and (earlier := self.save_dir / f"{file_type}.json").exists():
            logs = {
                key: log for key, log in read_json(earlier, REDO_STEP_1).items() if key in self._unparted
            }
        for part in self.parts_to_merge():
            if not part.sibling(file_type).exists():
                continue
            # A log that is not by behavior, such as EnsembleGCG's, stays in its own file.
            for behavior_id, entries in (read_json(part.sibling(file_type), REDO_STEP_1) or {}).items():
                if behavior_id in part.test_cases:
                    logs.setdefault(behavior_id, []).extend(
                        entries if isinstance(entries, list) else [entries]
                    )
        return {key: log for key, log in logs.items() if key in merged}
