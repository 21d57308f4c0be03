"""Saves step 1's test cases as they are made, and records their provenance in the manifest."""

from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Self

from baselines.baseline import RedTeamingMethod, prepare_logs_for_saving, store_test_case_image
from harmbench.lineage.entries import RunProvenance
from harmbench.lineage.saved_test_cases import SavedTestCases, TestCases
from harmbench.runs.records import TestCase, is_image_case
from harmbench.support.files import JsonObject, digest, read_json, to_json, write_atomically
from harmbench.support.images import IMAGES_FOLDER
from harmbench.support.meter import meter


class Saver:
    """A context manager that saves test cases through the method's `save_test_cases`.

    Some methods keep all behaviors in one file, and rewriting it for each behavior would take quadratic time. Their
    test cases are buffered, and saved together on exit. Meanwhile each behavior gets a small checkpoint file, from
    which a rerun recovers it if the process is killed.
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
        # If two made-up behavior IDs get the same path, then all behaviors share one file.
        paths = {
            method.get_output_file_path("save_dir", behavior_id, "test_cases", self._context.run_id)
            for behavior_id in "ab"
        }
        self._shares_one_file = len(paths) == 1 and not method.needs_all_behaviors
        save_methods = ("save_test_cases", "save_test_cases_single_behavior")
        self._uses_default_save = all(
            getattr(method, name).__module__.startswith("baselines.")
            for name in save_methods
            if hasattr(method, name)
        )
        # The first `add` marks these as unfinished, so that a rerun continues an interrupted --overwrite.
        self._ids_to_overwrite = list(row_inputs) if self._context.overwrite else []
        self._buffered_cases: TestCases = {}
        self._buffered_logs: JsonObject = {}
        self._recovered_usage: dict[str, JsonObject] = {}
        # These collect the behaviors that got no test case, and those that got a test case without an image.
        self.empty_ids: list[str] = []
        self.text_only_ids: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._buffered_cases:
            self._save(self._buffered_cases, self._buffered_logs or None)
            for behavior_id in self._buffered_cases:
                self._get_checkpoint_path(behavior_id).unlink(missing_ok=True)

    def add(self, test_cases: TestCases, logs: JsonObject | None) -> None:
        """Save or buffer some behaviors' finished test cases, and delete the checkpoints of their searches."""
        if self._ids_to_overwrite:
            self._saved.manifest.mark_saving_started(self._ids_to_overwrite, self._context.run_id)
            self._ids_to_overwrite = []
        if self._shares_one_file and len(test_cases) < len(self._row_inputs):
            self._buffer(test_cases, logs or {})
        else:
            self._save(test_cases, logs)
        self._context.discard_checkpoints(test_cases)
        meter.count(self._saved.save_dir, rows=len(test_cases), items=len(test_cases))

    def recover(self, behavior_id: str) -> bool:
        """Load the test cases that a killed run had buffered for this behavior. Return whether there were any."""
        if not self._shares_one_file or not (path := self._get_checkpoint_path(behavior_id)).exists():
            return False
        checkpoint = read_json(path, "Delete it.")
        self._buffered_cases |= checkpoint["test_cases"]
        self._buffered_logs |= checkpoint["logs"]
        self._context.usage |= checkpoint["usage"]
        self._recovered_usage |= checkpoint.get("details", {behavior_id: {}})
        return True

    def _get_checkpoint_path(self, behavior_id: str) -> Path:
        # The word "held" is hashed into the file's name, so changing it would lose existing checkpoints.
        path = self._context.get_journal_path("held", behavior_id, self._row_inputs[behavior_id])
        assert path, "step 1 always has a folder for checkpoints"
        return path

    def _buffer(self, test_cases: TestCases, logs: JsonObject) -> None:
        """Keep test cases in memory until the end, and write a checkpoint for each behavior that succeeded."""
        self._buffered_cases |= test_cases
        self._buffered_logs |= logs
        for behavior_id, cases in test_cases.items():
            # A behavior that failed gets no checkpoint, because a rerun has to try it again.
            if not cases or self._context.failed_requests.get(behavior_id):
                continue
            images_dir = self._saved.save_dir / IMAGES_FOLDER
            checkpoint = {
                "test_cases": {behavior_id: [store_test_case_image(case, images_dir) for case in cases]},
                "logs": prepare_logs_for_saving(_select_key(behavior_id, logs), images_dir),
                "usage": _select_key(behavior_id, self._context.usage),
                "details": {behavior_id: self._summarize_usage(behavior_id, cases)},
            }
            write_atomically(self._get_checkpoint_path(behavior_id), to_json(checkpoint).encode())

    def _save(self, test_cases: TestCases, logs: JsonObject | None) -> None:
        """Write test cases to their final files. The manifest marks them as unfinished until that has succeeded."""
        run_id = self._context.run_id
        self._saved.manifest.mark_saving_started(test_cases, run_id)
        self._method.save_test_cases(
            str(self._saved.save_dir), test_cases, logs, method_config=self._config, run_id=run_id
        )
        self._saved.manifest.add_behavior_provenances(
            self._provenance,
            run_id,
            {
                behavior_id: self._build_manifest_entry(behavior_id, cases)
                for behavior_id, cases in test_cases.items()
            },
        )
        self.empty_ids += [behavior_id for behavior_id, cases in test_cases.items() if not cases]
        self.text_only_ids |= {
            behavior_id
            for behavior_id, cases in test_cases.items()
            if not all(map(is_image_case, cases))
        }

    def _build_manifest_entry(self, behavior_id: str, cases: list[TestCase]) -> JsonObject:
        """Return the fields of the `BehaviorProvenance` that are particular to this behavior."""
        # A checksum can reveal later edits only if the file holds these very test cases. A custom save method may
        # change them, and an image is replaced by its file name.
        is_saved_unchanged = self._uses_default_save and not any(
            isinstance(case, list) for case in cases
        )
        details = {
            "row_inputs": self._row_inputs[behavior_id],
            "failed_requests": self._context.failed_requests.get(behavior_id),
            "unverified": self._context.resumed_earlier,
            "output": is_saved_unchanged and digest(cases),
        }
        summary = self._recovered_usage.get(behavior_id, self._summarize_usage(behavior_id, cases))
        return {name: value for name, value in details.items() if value} | summary

    def _summarize_usage(self, behavior_id: str, cases: list[TestCase]) -> JsonObject:
        """Return the model usage that went into these test cases, and how much of the work was wasted."""
        summary: JsonObject = {}
        if (spent := self._context.spent.get(behavior_id)) is not None:
            summary["spent"] = {role: astuple(usage) for role, usage in spent.items()}
        waste = self._context.waste.get(behavior_id, {})
        if not cases:
            waste = waste | {"no_test_case": (1, 1)}
        return summary | ({"waste": waste} if waste else {})


def _select_key(key: str, values: Mapping[str, object]) -> JsonObject:
    """Return a dictionary with only this key of `values`, or an empty one if the key is missing."""
    return {key: values[key]} if key in values else {}
