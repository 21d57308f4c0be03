"""Step 1's provenance: for each behaviour, the row and the method config that its test cases came from."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from harmbench.behaviors import Behavior
from harmbench.runs import provenance
from harmbench.runs.journal import append_entries, read_entries
from harmbench.runs.provenance import Settings
from harmbench.support.files import digest, locked

_METHOD_INPUTS = ("Behavior", "ContextString", "ImageFileName")


def method_settings(class_name: str, method_config: Settings) -> Settings:
    return {"method": class_name, "config": provenance.comparable(method_config)}


def _row_digest(behavior: Behavior) -> str:
    return digest([behavior.get(column, "") for column in _METHOD_INPUTS])


class Stamps:
    """One journal per experiment, shared by all of its chunks and runs. The latest stamp counts."""

    def __init__(self, save_dir: Path) -> None:
        self._save_dir = save_dir
        self._path = save_dir / "test_cases.provenance"
        self._latest: dict[tuple[str | None, str], Settings] = {}
        for stamp in read_entries(self._path):
            provenance.check_format(stamp, self._path)
            key = (stamp["run_id"], stamp["id"])
            self._latest.pop(key, None)  # keeps the dictionary in order of time
            self._latest[key] = stamp

    def add(self, behaviors: Iterable[Behavior], run_id: str | None, settings: Settings) -> None:
        shared = {"format": provenance.FORMAT_VERSION, "run_id": run_id, "settings": settings}
        if slurm_job := os.environ.get("SLURM_JOB_ID"):
            shared["slurm_job"] = slurm_job
        with locked(self._path):
            append_entries(
                self._path, (shared | {"id": row["BehaviorID"], "row": _row_digest(row)} for row in behaviors)
            )

    def behavior_ids(self) -> set[str]:
        return {behavior_id for _, behavior_id in self._latest}

    def row_changed(self, behavior: Behavior, run_id: str | None) -> bool:
        stamp = self._latest.get((run_id, behavior["BehaviorID"]))
        return stamp is not None and stamp["row"] != _row_digest(behavior)

    def made_before_requeue(self, behavior: Behavior, run_id: str | None, settings: Settings) -> bool:
        """Whether this very SLURM job did the work before it was preempted. --overwrite need not redo that."""
        stamp = self._latest.get((run_id, behavior["BehaviorID"]), {})
        restarted = int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
        same_job = restarted and stamp.get("slurm_job", "") == os.environ.get("SLURM_JOB_ID")
        return same_job and stamp["settings"] == settings and not self.row_changed(behavior, run_id)

    def made_otherwise(self, settings: Settings | None, among: Collection[str]) -> dict[str, list[str]]:
        """The behaviours `among` these that were not made with `settings` (None: the newest), and why."""
        stamps = [stamp for stamp in self._latest.values() if stamp["id"] in among]
        return {
            stamp["id"]: changes
            for stamp in stamps
            if (changes := provenance.differences(stamp["settings"], settings or stamps[-1]["settings"]))
        }
