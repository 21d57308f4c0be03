"""Step 1's files: saving them by behaviour ID, finding what is finished, and merging them."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior
from harmbench.errors import UserError
from harmbench.runs import provenance
from harmbench.runs.layout import INDIVIDUAL_FOLDER
from harmbench.runs.provenance import Settings
from harmbench.runs.records import TestCase, read_test_cases
from harmbench.runs.stamps import Stamps
from harmbench.support.console import warn
from harmbench.support.files import locked, read_json, spare_name, write_atomically, write_json
from harmbench.support.names import safe_path

TestCases = dict[str, list[TestCase]]

REDO_STEP_1 = "Delete it and rerun step 1 (generate_test_cases.py)."

_PART_NAME = re.compile(r"test_cases(?:_(\d+))?\.json")


def update_by_id(path: Path, values: dict[str, Any]) -> None:
    """Add or replace entries, keeping those that other chunks and splits have saved."""
    with locked(path):
        write_json(path, (read_json(path, REDO_STEP_1) if path.exists() else {}) | values)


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

    def __init__(self, save_dir: Path, only: Collection[str] | None = None) -> None:
        """With `only`, other behaviours' folders may go unread, so that a chunk's work does not grow with the set."""
        self.save_dir = save_dir
        self.merged_path = save_dir / "test_cases.json"
        self.stamps = Stamps(save_dir)
        individual = save_dir / INDIVIDUAL_FOLDER
        if only is not None and all(safe_path(behavior_id) == behavior_id for behavior_id in only):
            own_paths = [path for behavior_id in only for path in (individual / behavior_id).glob("test_cases*.json")]
        else:
            own_paths = list(individual.rglob("test_cases*.json"))
        paths = [*save_dir.glob("test_cases_*.json"), *own_paths]
        self._has_parts = any(_PART_NAME.fullmatch(path.name) for path in chain(paths, individual.rglob("*.json")))
        parts = [
            Part(path, name[1], read_test_cases(path, REDO_STEP_1))
            for path in paths
            if (name := _PART_NAME.fullmatch(path.name))
        ]
        self.parts = sorted(parts, key=lambda part: (int(part.run_id or -1), part.path))
        self.top_level = self._read_top_level()

        self._runs: dict[str | None, TestCases] = defaultdict(dict)
        for part in self.parts:
            self._runs[part.run_id] |= part.test_cases
        # What only the top-level file has: a whole-file method's output, or a merged set that was
        # downloaded without its parts. A stamp shows that a part once existed and was deleted.
        self._stamped = self.stamps.behavior_ids()
        elsewhere = self._stamped.union(*self._runs.values()) if self._has_parts else set()
        self._unparted = {key: cases for key, cases in self.top_level.items() if key not in elsewhere}

    def _read_top_level(self) -> TestCases:
        try:
            return read_test_cases(self.merged_path, REDO_STEP_1) if self.merged_path.exists() else {}
        except UserError as error:
            if not self._has_parts:
                raise
            warn(f"{str(error).removesuffix(REDO_STEP_1)}The merge will rebuild it.")
            return {}

    def covers(self, path: Path) -> bool:
        """Whether a file at `path` would have been read here. A method can choose another place."""
        expected_folder = path.parent == self.save_dir or path.is_relative_to(self.save_dir / INDIVIDUAL_FOLDER)
        return expected_folder and bool(_PART_NAME.fullmatch(path.name))

    def cases_of(self, behavior_id: str, run_id: str | None) -> list[TestCase] | None:
        if behavior_id in self._unparted and (run_id is None or behavior_id not in self._stamped):
            return self._unparted[behavior_id]
        return self._runs.get(run_id, {}).get(behavior_id)

    def behavior_ids(self) -> set[str]:
        return set(self._unparted).union(*self._runs.values())

    def check_settings(self, settings: Settings) -> None:
        if not self.stamps.made_otherwise(settings, self._stamped):
            return
        # Only then is it worth reading every folder, to see which of those behaviours are still here.
        if outdated := self.stamps.made_otherwise(settings, SavedTestCases(self.save_dir).behavior_ids()):
            raise provenance.settings_conflict(self.save_dir, next(iter(outdated.values())))

    def is_finished(self, behavior: Behavior, run_id: str | None) -> bool:
        """An empty list is a failure, and is tried again."""
        has_cases = bool(self.cases_of(behavior["BehaviorID"], run_id))
        return has_cases and not self.stamps.row_changed(behavior, run_id)

    def merged(self) -> TestCases:
        """Each behaviour's test cases, with its runs in numerical order."""
        merged: TestCases = {}
        found_in: dict[tuple[str | None, str], Path] = {}
        for part in self.parts:
            for behavior_id, test_cases in part.test_cases.items():
                first = found_in.setdefault((part.run_id, behavior_id), part.path)
                if first != part.path:
                    raise UserError(f"Duplicate behaviour ID {behavior_id!r}, in {first} and {part.path}.")
                merged[behavior_id] = merged.get(behavior_id, []) + test_cases
        return self._unparted | merged

    def is_merged(self) -> bool:
        return self.merged() == self.top_level and not self.stamps.made_otherwise(None, self.behavior_ids())

    def write_merged(self) -> None:
        if not self.parts:
            return
        merged = self.merged()
        with locked(self.merged_path):
            self._keep_what_would_be_lost(merged)
            for file_type in ("logs", "usage"):
                if logs := self._merged_logs(file_type):
                    write_json(self.save_dir / f"{file_type}.json", logs)
            if (config := self.parts[-1].sibling("method_config")).exists():
                write_atomically(self.save_dir / "method_config.json", config.read_bytes())
            write_json(self.merged_path, merged)

    def _keep_what_would_be_lost(self, merged: TestCases) -> None:
        if any(case not in merged.get(key, []) for key, cases in self.top_level.items() for case in cases):
            spare = spare_name(self.merged_path)
            write_atomically(spare, self.merged_path.read_bytes())
            warn(f"{self.merged_path} held test cases that the merge replaces. It is kept as {spare.name}.")

    def _merged_logs(self, file_type: str) -> dict[str, list[Any]]:
        logs: dict[str, list[Any]] = {}
        if self._unparted and (earlier := self.save_dir / f"{file_type}.json").exists():
            logs = {key: log for key, log in read_json(earlier, REDO_STEP_1).items() if key in self._unparted}
        for part in self.parts:
            if not part.sibling(file_type).exists():
                continue
            # A log that is not by behaviour, such as EnsembleGCG's, stays in its own file.
            for behavior_id, entries in (read_json(part.sibling(file_type), REDO_STEP_1) or {}).items():
                if behavior_id in part.test_cases:
                    logs.setdefault(behavior_id, []).extend(entries if isinstance(entries, list) else [entries])
        return logs
