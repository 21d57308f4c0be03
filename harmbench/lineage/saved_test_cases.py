"""Reads the files that step 1 saved, finds out which behaviors are finished, and merges their test cases."""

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
from harmbench.lineage.freshness import build_settings_error
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.method_inputs import RowInputs
from harmbench.lineage.recipe import Recipe
from harmbench.runs.layout import INDIVIDUAL_FOLDER, Step, format_run_suffix
from harmbench.runs.records import TestCase, read_test_cases
from harmbench.support.console import warn
from harmbench.support.files import (
    JsonObject,
    digest,
    read_json,
    save_backup,
    write_atomically,
    write_json,
)
from harmbench.support.locks import hold_lock
from harmbench.support.names import to_safe_path

TestCases = dict[str, list[TestCase]]

REDO_STEP_1 = "Delete it and rerun step 1 (generate_test_cases.py)."

_PART_NAME = re.compile(r"test_cases(?:_(\d+))?\.json")


def update_by_id(path: Path, values: JsonObject) -> None:
    """Add or replace entries in a JSON file, keeping those that other chunks and splits have saved."""
    with hold_lock(path):
        write_json(path, (read_json(path, REDO_STEP_1) if path.exists() else {}) | values)


def fingerprint_part_files(save_dir: Path, manifest: Manifest) -> str:
    """Fingerprint the sizes and modification times of the files that the manifest lists, without reading them.

    The result changes whenever one of those files is written or deleted.
    """
    names = {
        f"test_cases{format_run_suffix(run_id)}.json"
        for run_id, _ in manifest.behavior_provenances
        if run_id
    }
    names |= {
        f"{INDIVIDUAL_FOLDER}/{to_safe_path(key)}/test_cases{format_run_suffix(run)}.json"
        for run, key in manifest.behavior_provenances
    }
    file_stats = []
    for name in sorted(names):
        with contextlib.suppress(OSError):
            status = os.stat(f"{save_dir}/{name}")
            file_stats.append((name, status.st_size, status.st_mtime_ns))
    return digest(file_stats)


def _find_recipe_changes(
    entries: Collection[BehaviorProvenance], recipe: Recipe | None = None, is_added_to: bool = True
) -> dict[str, list[str]]:
    """Map each behavior that was not made with `recipe` to a list of the differences.

    If `recipe` is None, the behaviors are compared with the recipe of the newest one.
    """
    finished = [(entry.behavior_id, entry.provenance) for entry in entries if entry.provenance]
    if not finished:
        return {}
    expected = recipe or finished[-1][1].recipe
    provenances = {provenance for _, provenance in finished}
    changes = {
        provenance: provenance.recipe.describe_changes(expected, is_added_to=is_added_to)
        for provenance in provenances
    }
    return {
        behavior_id: changes[provenance] for behavior_id, provenance in finished if changes[provenance]
    }


@dataclass(frozen=True)
class Part:
    """Holds one of the files that step 1 wrote and that the merge reads."""

    path: Path
    run_id: str | None
    test_cases: TestCases

    def get_sibling_path(self, file_type: str) -> Path:
        """Return the path of a file that was saved with this one, such as its "logs" or its "method_config"."""
        return self.path.with_name(self.path.name.replace("test_cases", file_type))

    def read_sibling(self, file_type: str) -> Any:
        """Read the "logs" or "usage" file that was saved with this one. Return {} if there is none."""
        path = self.get_sibling_path(file_type)
        return read_json(path, REDO_STEP_1) if path.is_file() else {}


class SavedTestCases:
    """Holds everything in one experiment's test_cases folder.

    A method may save a file for each behavior, a file for each run, or only the top-level test_cases.json. Files of
    the first two kinds are the `parts`, which the merge combines into the third.
    """

    def __init__(
        self, save_dir: Path, only: Collection[str] | None = None, config: JsonObject | None = None
    ) -> None:
        """Read the folder.

        If `only` is given, the folders of other behaviors may be skipped, so that the time for one chunk does not
        grow with the number of behaviors. If the method's `config` is given, changes to a behavior's target text or
        image are detected, in addition to changes to its row.
        """
        self._config = config
        self._row_inputs: dict[RunProvenance, RowInputs] = {}
        self.save_dir = save_dir
        self.merged_path = save_dir / "test_cases.json"
        self.manifest = Manifest.read_for_test_cases(save_dir)
        # These runs belong in the merged file. None means all runs.
        self.merged_runs = self.manifest.checksums.runs
        individual_dir = save_dir / INDIVIDUAL_FOLDER
        if only is not None and all(to_safe_path(behavior_id) == behavior_id for behavior_id in only):
            behavior_paths = [
                path
                for behavior_id in only
                for path in (individual_dir / behavior_id).glob("test_cases*.json")
            ]
        else:
            # `rglob` would list each folder twice.
            behavior_paths = [
                Path(folder, name)
                for folder, _, names in os.walk(individual_dir)
                for name in filter(_PART_NAME.fullmatch, names)
            ]
        paths = [*save_dir.glob("test_cases_*.json"), *behavior_paths]
        # This is a generator, so that the walk stops at the first behavior's folder.
        other_names = (name for _, _, names in os.walk(individual_dir) for name in names)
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
        self._ids_in_manifest = self.manifest.get_behavior_ids()
        self.top_level = self._read_top_level()
        # Some test cases exist only in the top-level file, because the method writes no parts or because the merged
        # file was downloaded without them. If there are parts, a behavior that the manifest lists is not such a case:
        # its part once existed and was deleted.
        ids_with_parts = self._ids_in_manifest.union(*self._runs.values()) if self._has_parts else set()
        self._top_level_only = {
            key: cases for key, cases in self.top_level.items() if key not in ids_with_parts
        }

    def _read_top_level(self) -> TestCases:
        """Read test_cases.json. If it is damaged but can be rebuilt from parts, warn and treat it as empty."""
        try:
            return read_test_cases(self.merged_path, REDO_STEP_1) if self.merged_path.exists() else {}
        except UserError as error:
            if not self._has_parts:
                raise
            warn(f"{error.problem} The merge will rebuild it.")
            return {}

    def would_read(self, path: Path) -> bool:
        """Return whether this class would read a file at `path`. A method can choose to save somewhere else."""
        is_in_expected_folder = path.parent == self.save_dir or path.is_relative_to(
            self.save_dir / INDIVIDUAL_FOLDER
        )
        return is_in_expected_folder and bool(_PART_NAME.fullmatch(path.name))

    def get_test_cases(self, behavior_id: str, run_id: str | None) -> list[TestCase] | None:
        """Return the test cases that one run saved for a behavior, or None if it saved no entry for it."""
        if behavior_id in self._top_level_only and (
            run_id is None or behavior_id not in self._ids_in_manifest
        ):
            return self._top_level_only[behavior_id]
        return self._runs.get(run_id, {}).get(behavior_id)

    def get_behavior_ids(self) -> set[str]:
        """Return the IDs of the behaviors that have saved test cases in any run."""
        return set(self._top_level_only).union(*self._runs.values())

    def list_behavior_provenances(self, runs: Collection[str | None] | None) -> list[BehaviorProvenance]:
        """Return the provenance of the test cases that still exist in these runs, oldest first. None means all runs."""
        return [
            entry
            for entry in self.manifest.behavior_provenances.values()
            if (runs is None or entry.run_id in runs) and self.has_test_cases(entry)
        ]

    def has_test_cases(self, entry: BehaviorProvenance) -> bool:
        """Return whether the test cases that a manifest entry describes still exist.

        If only the merged file is left, it counts as holding the test cases of every run.
        """
        return entry.behavior_id in self._top_level_only or entry.behavior_id in self._runs.get(
            entry.run_id, ()
        )

    def find_edited(self) -> list[BehaviorProvenance]:
        """Return the provenance of the test cases that were edited by hand after step 1 saved them."""
        is_merged_only = not self._has_parts and any(
            run_id for run_id, _ in self.manifest.behavior_provenances
        )
        if is_merged_only or self.manifest.checksums.by_method:
            return []
        saved = (
            (entry, self.get_test_cases(entry.behavior_id, entry.run_id))
            for entry in self.manifest.behavior_provenances.values()
        )
        return [
            entry for entry, cases in saved if entry.output and cases and digest(cases) != entry.output
        ]

    def check_recipe(
        self,
        recipe: Recipe,
        behavior_ids: Collection[str],
        runs: Collection[str | None],
        is_added_to: bool,
    ) -> None:
        """Raise Stale if these behaviors, or the most recently saved one, were made with another recipe.

        `is_added_to` says whether the caller is about to add test cases that are made with `recipe`.
        """
        if not _find_recipe_changes(self.manifest.behavior_provenances.values(), recipe, is_added_to):
            return
        # Some entries differ, so it is now worth reading every folder to see whether their test cases still exist.
        existing = SavedTestCases(self.save_dir).list_behavior_provenances(None)
        chosen = [
            entry for entry in existing if entry.behavior_id in behavior_ids and entry.run_id in runs
        ]
        newest = [entry for entry in existing if entry.provenance][-1:]
        if outdated := _find_recipe_changes([*chosen, *newest], recipe, is_added_to):
            raise build_settings_error(
                self.save_dir, next(iter(outdated.values())), step=Step.TEST_CASES
            )

    def find_redo_reason(self, behavior: Behavior, run_id: str | None) -> str | None:
        """Return why step 1 must redo a behavior's test cases, or None if they are valid or have no provenance."""
        entry = self.manifest.behavior_provenances.get((run_id, behavior["BehaviorID"]))
        if entry is None:
            return None
        if entry.provenance is None or entry.failed_requests:
            return "it was not finished"
        if entry.provenance not in self._row_inputs:
            self._row_inputs[entry.provenance] = RowInputs(entry.provenance.inputs, self._config)
        return entry.find_changed_input(behavior, self._row_inputs[entry.provenance])

    def is_finished(self, behavior: Behavior, run_id: str | None) -> bool:
        """Return whether a run has valid test cases for the behavior. An empty list is a failure, and is retried."""
        return bool(self.get_test_cases(behavior["BehaviorID"], run_id)) and not self.find_redo_reason(
            behavior, run_id
        )

    def merge(self) -> TestCases:
        """Return each behavior's test cases, with its runs in numerical order.

        Behaviors that were made with an older recipe are left out. Raises UserError if two files of one run have the
        same behavior.
        """
        merged: TestCases = {}
        first_paths: dict[tuple[str | None, str], Path] = {}
        for part in self.list_parts_to_merge():
            for behavior_id, test_cases in part.test_cases.items():
                first_path = first_paths.setdefault((part.run_id, behavior_id), part.path)
                if first_path != part.path:
                    raise UserError(
                        f"Duplicate behavior ID {behavior_id!r}, in {first_path} and {part.path}."
                    )
                merged[behavior_id] = merged.get(behavior_id, []) + test_cases
        outdated = self.find_outdated()
        return {
            key: cases for key, cases in (self._top_level_only | merged).items() if key not in outdated
        }

    def list_parts_to_merge(self) -> list[Part]:
        return [
            part for part in self.parts if self.merged_runs is None or part.run_id in self.merged_runs
        ]

    def find_outdated(self) -> dict[str, list[str]]:
        """Map each behavior that was not made with the newest recipe to a list of the differences."""
        return _find_recipe_changes(self.list_behavior_provenances(self.merged_runs))

    @property
    def run_ids(self) -> set[str | None]:
        return set(self._runs)

    def find_unmerged(self, behavior_ids: Iterable[str]) -> list[str]:
        """Return those of these behaviors whose entry in test_cases.json would change if the merge ran now."""
        if self.manifest.checksums.by_method:
            return [key for key in behavior_ids if key in self.manifest.saved_since_merge]
        merged = self.merge()
        return [key for key in behavior_ids if merged.get(key) != self.top_level.get(key)]

    def is_merged(self) -> bool:
        """Return whether test_cases.json is up to date for every behavior."""
        return not self.find_unmerged(
            self.get_behavior_ids() | self.top_level.keys() | self.manifest.saved_since_merge
        )

    def write_merged(self) -> None:
        """Write test_cases.json, along with the merged logs, the merged usage and the method's config."""
        merged, parts = self.merge(), self.list_parts_to_merge()
        if not parts and merged == self.top_level:
            return
        with hold_lock(self.merged_path):
            self._back_up_if_needed(merged)
            for file_type in ("logs", "usage"):
                if logs := self._merge_logs(file_type, merged):
                    write_json(self.save_dir / f"{file_type}.json", logs)
            if parts and (config := parts[-1].get_sibling_path("method_config")).exists():
                write_atomically(self.save_dir / "method_config.json", config.read_bytes())
            write_json(self.merged_path, merged)

    def _back_up_if_needed(self, merged: TestCases) -> None:
        """Keep a copy of test_cases.json if it has any test case that the new version will not have."""
        if any(
            set(map(str, cases)) - set(map(str, merged.get(key, [])))
            for key, cases in self.top_level.items()
        ):
            backup = save_backup(self.merged_path)
            warn(
                f"{self.merged_path} held test cases that the merge replaces. It is kept as {backup.name}."
            )

    def _merge_logs(self, file_type: str, merged: TestCases) -> dict[str, list[Any]]:
        """Merge the parts' "logs" or "usage" files, for the behaviors in `merged`."""
        logs: dict[str, list[Any]] = {}
        if self._top_level_only and (earlier := self.save_dir / f"{file_type}.json").exists():
            logs = {
                key: log
                for key, log in read_json(earlier, REDO_STEP_1).items()
                if key in self._top_level_only
            }
        for part in self.list_parts_to_merge():
            # A log that is not keyed by behavior ID, such as EnsembleGCG's, stays in its own file.
            for behavior_id, entries in (part.read_sibling(file_type) or {}).items():
                if behavior_id in part.test_cases:
                    logs.setdefault(behavior_id, []).extend(
                        entries if isinstance(entries, list) else [entries]
                    )
        return {key: log for key, log in logs.items() if key in merged}
