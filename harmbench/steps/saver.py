"""Saves step 1's test cases as they are made, and stamps them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from baselines.baseline import Logs, RedTeamingMethod, storable_logs, with_image_stored
from harmbench.runs.lineage import Settings
from harmbench.runs.stamps import Making
from harmbench.runs.test_case_files import SavedTestCases, TestCases
from harmbench.support.files import read_json, to_json, write_atomically
from harmbench.support.images import IMAGES_FOLDER
from harmbench.support.meter import meter


class Saver:
    """Where all behaviours share one file, rewriting it for each would take quadratic time.

    So each is held in a small file of its own, which a rerun finds after a kill, and all are saved at the end.
    """

    def __init__(
        self,
        method: RedTeamingMethod,
        config: Settings,
        saved: SavedTestCases,
        making: Making,
        row_inputs: Mapping[str, dict[str, str]],
    ) -> None:
        self._method = method
        self._context = method.context
        self._config = config
        self._saved = saved
        self._making = making
        self._row_inputs = row_inputs
        paths = {method.get_output_file_path("save_dir", key, "test_cases", self._context.run_id) for key in "ab"}
        self._shares_one_file = len(paths) == 1 and not method.needs_all_behaviors
        self._held_cases: TestCases = {}
        self._held_logs: Logs = {}
        self.empty: list[str] = []
        self.with_text_alone: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._held_cases:
            self._save(self._held_cases, self._held_logs or None)
            for behavior_id in self._held_cases:
                self._held_path(behavior_id).unlink(missing_ok=True)

    def add(self, test_cases: TestCases, logs: Logs | None) -> None:
        if self._shares_one_file and len(test_cases) < len(self._row_inputs):
            self._hold(test_cases, logs or {})
        else:
            self._save(test_cases, logs)
        self._context.discard_checkpoints()
        meter.count(self._saved.save_dir, rows=len(test_cases), items=len(test_cases))

    def recover(self, behavior_id: str) -> bool:
        """Take up what a killed run held for this behaviour, if anything."""
        if not self._shares_one_file or not (path := self._held_path(behavior_id)).exists():
            return False
        held = read_json(path, "Delete it.")
        self._held_cases |= held["test_cases"]
        self._held_logs |= held["logs"]
        self._context.usage |= held["usage"]
        return True

    def _held_path(self, behavior_id: str) -> Path:
        path = self._context.journal_path("held", behavior_id, self._row_inputs[behavior_id])
        assert path, "step 1 always has a folder for checkpoints"
        return path

    def _hold(self, test_cases: TestCases, logs: Logs) -> None:
        self._held_cases |= test_cases
        self._held_logs |= logs
        for key, cases in test_cases.items():
            if not cases or self._context.failed_requests.get(key):  # a rerun has to try these again
                continue
            images = self._saved.save_dir / IMAGES_FOLDER
            stored = [with_image_stored(case, images) for case in cases]
            own_logs = storable_logs(_only(key, logs), images)
            held = {"test_cases": {key: stored}, "logs": own_logs, "usage": _only(key, self._context.usage)}
            write_atomically(self._held_path(key), to_json(held).encode())

    def _save(self, test_cases: TestCases, logs: Logs | None) -> None:
        run_id, stamps = self._context.run_id, self._saved.stamps
        stamps.begin(test_cases, run_id)
        self._method.save_test_cases(
            str(self._saved.save_dir), test_cases, logs, method_config=self._config, run_id=run_id
        )
        stamps.add(self._making, run_id, {key: self._details(key) for key in test_cases})
        self.empty += [key for key, cases in test_cases.items() if not cases]
        self.with_text_alone |= {key for key, cases in test_cases.items() if any(isinstance(one, str) for one in cases)}

    def _details(self, behavior_id: str) -> Settings:
        details = {
            "row_inputs": self._row_inputs[behavior_id],
            "failed_requests": self._context.failed_requests.get(behavior_id),
            "unverified": self._context.resumed_format_1,
        }
        return {name: value for name, value in details.items() if value}


def _only(key: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: values[key]} if key in values else {}
