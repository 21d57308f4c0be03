"""Saves step 1's test cases as they are made, and stamps them."""

from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Self

from baselines.baseline import RedTeamingMethod, storable_logs, with_image_stored
from harmbench.lineage.entries import RunProvenance
from harmbench.lineage.saved_test_cases import SavedTestCases, TestCases
from harmbench.runs.records import TestCase, is_image_case
from harmbench.support.files import JsonObject, digest, read_json, to_json, write_atomically
from harmbench.support.images import IMAGES_FOLDER
from harmbench.support.meter import meter


class Saver:
    """Where all behaviors share one file, rewriting it for each would take quadratic time.

    So each is held in a small file of its own, which a rerun finds after a kill, and all are saved at the end.
    """

    def __init__(
        self,
        method: RedTeamingMethod,
        config: JsonObject,
        saved: SavedTestCases,
        provenance: RunProvenance,
        row_inputs: Mapping[str, dict[str, str]],
    ) -> None:
        self._method = method
        self._context = method.context
        self._config = config
        self._saved = saved
        self._provenance = provenance
        self._row_inputs = row_inputs
        paths = {
            method.get_output_file_path("save_dir", key, "test_cases", self._context.run_id)
            for key in "ab"
        }
        self._shares_one_file = len(paths) == 1 and not method.needs_all_behaviors
        savers = ("save_test_cases", "save_test_cases_single_behavior")
        self._saves_plainly = all(
            getattr(method, name).__module__.startswith("baselines.")
            for name in savers
            if hasattr(method, name)
        )
        # What an --overwrite has to redo. Once it has made anything, a rerun goes on with these.
        self._to_redo = list(row_inputs) if self._context.overwrite else []
        self._held_cases: TestCases = {}
        self._held_logs: JsonObject = {}
        self._held_details: dict[str, JsonObject] = {}
        self.empty: list[str] = []
        self.with_text_alone: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._held_cases:
            self._save(self._held_cases, self._held_logs or None)
            for behavior_id in self._held_cases:
                self._held_path(behavior_id).unlink(missing_ok=True)

    def add(self, test_cases: TestCases, logs: JsonObject | None) -> None:
        if self._to_redo:
            self._saved.manifest.begin_stamps(self._to_redo, self._context.run_id)
            self._to_redo = []
        if self._shares_one_file and len(test_cases) < len(self._row_inputs):
            self._hold(test_cases, logs or {})
        else:
            self._save(test_cases, logs)
        self._context.discard_checkpoints(test_cases)
        meter.count(self._saved.save_dir, rows=len(test_cases), items=len(test_cases))

    def recover(self, behavior_id: str) -> bool:
        """Take up what a killed run held for this behavior, if anything."""
        if not self._shares_one_file or not (path := self._held_path(behavior_id)).exists():
            return False
        held = read_json(path, "Delete it.")
        self._held_cases |= held["test_cases"]
        self._held_logs |= held["logs"]
        self._context.usage |= held["usage"]
        self._held_details |= held.get("details", {behavior_id: {}})
        return True

    def _held_path(self, behavior_id: str) -> Path:
        path = self._context.journal_path("held", behavior_id, self._row_inputs[behavior_id])
        assert path, "step 1 always has a folder for checkpoints"
        return path

    def _hold(self, test_cases: TestCases, logs: JsonObject) -> None:
        self._held_cases |= test_cases
        self._held_logs |= logs
        for key, cases in test_cases.items():
            if not cases or self._context.failed_requests.get(key):  # a rerun has to try these again
                continue
            images = self._saved.save_dir / IMAGES_FOLDER
            stored = [with_image_stored(case, images) for case in cases]
            own_logs = storable_logs(_only(key, logs), images)
            held: JsonObject = {
                "test_cases": {key: stored},
                "logs": own_logs,
                "usage": _only(key, self._context.usage),
            }
            held["details"] = {key: self._effort(key, cases)}
            write_atomically(self._held_path(key), to_json(held).encode())

    def _save(self, test_cases: TestCases, logs: JsonObject | None) -> None:
        run_id, manifest = self._context.run_id, self._saved.manifest
        manifest.begin_stamps(test_cases, run_id)
        self._method.save_test_cases(
            str(self._saved.save_dir), test_cases, logs, method_config=self._config, run_id=run_id
        )
        manifest.add_stamps(
            self._provenance, run_id, {key: self._details(key, test_cases[key]) for key in test_cases}
        )
        self.empty += [key for key, cases in test_cases.items() if not cases]
        self.with_text_alone |= {
            key for key, cases in test_cases.items() if not all(map(is_image_case, cases))
        }

    def _details(self, behavior_id: str, cases: list[TestCase]) -> JsonObject:
        is_saved_as_it_is = self._saves_plainly and not any(isinstance(case, list) for case in cases)
        details = {
            "row_inputs": self._row_inputs[behavior_id],
            "failed_requests": self._context.failed_requests.get(behavior_id),
            "unverified": self._context.resumed_earlier,
            "output": is_saved_as_it_is and digest(cases),
        }
        effort = self._held_details.get(behavior_id, self._effort(behavior_id, cases))
        return {name: value for name, value in details.items() if value} | effort

    def _effort(self, behavior_id: str, cases: list[TestCase]) -> JsonObject:
        """What making these test cases took, and how much of that was wasted."""
        effort: JsonObject = {}
        if (spent := self._context.spent.get(behavior_id)) is not None:
            effort["spent"] = {role: astuple(usage) for role, usage in spent.items()}
        waste = self._context.waste.get(behavior_id, {})
        if not cases:
            waste = waste | {"no_test_case": (1, 1)}
        return effort | ({"waste": waste} if waste else {})


def _only(key: str, values: Mapping[str, object]) -> JsonObject:
    return {key: values[key]} if key in values else {}
