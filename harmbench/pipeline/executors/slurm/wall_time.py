"""Stops a SLURM job shortly before its time limit so that it can be requeued, provided that it made progress."""

import signal
import time
from pathlib import Path

from harmbench.lineage.manifest import Manifest
from harmbench.pipeline.executors.unit_queue import UnitQueue
from harmbench.pipeline.executors.worker_process import Worker
from harmbench.pipeline.units import Unit
from harmbench.runs.journal import read_entries
from harmbench.runs.layout import Step
from harmbench.support.console import say

_MAX_SECONDS_TO_SAVE = 10
_POLL_SECONDS = 2


class OutOfTime(Exception):
    """Raised when the time limit is near and the job has saved some work, so that it should be requeued."""


def _read_size_and_mtime(path: Path) -> tuple[int, int] | None:
    try:
        return path.stat().st_size, path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _read_progress(batch: list[Unit]) -> object:
    """Return a value that changes whenever the batch saves work that the next attempt need not repeat.

    Rows that hold an error are retried, so they do not count.
    """
    if batch[0].step == Step.TEST_CASES:
        folder = batch[0].output
        provenances = Manifest.read_for_test_cases(folder).behavior_provenances
        finished = {
            (behavior_key, entry.slurm_job)
            for behavior_key, entry in provenances.items()
            if entry.provenance
        }
        return finished, {path: _read_size_and_mtime(path) for path in folder.glob("checkpoints/*")}
    journals = (unit.output.with_name(f"{unit.output.name}.journal") for unit in batch)
    records = (entry["record"] for journal in journals for entry in read_entries(journal, ["record"]))
    num_rows = sum(record.get("status") != "error" and record.get("label") != -1 for record in records)
    return num_rows, [_read_size_and_mtime(unit.output) for unit in batch]


class WallTime:
    """Runs batches while watching for SLURM's signal that the time limit is near."""

    def __init__(self, warning_seconds: int) -> None:
        """Start listening for SIGUSR1, which SLURM sends at least `warning_seconds` before the time limit."""
        self.is_warned = False
        self._seconds_to_save = min(warning_seconds / 3, _MAX_SECONDS_TO_SAVE)
        self._has_finished_a_batch = False
        self._initial_progress: object = None
        self._next_check_time: float | None = None
        signal.signal(signal.SIGUSR1, self._handle_warning)

    def _handle_warning(self, *_: object) -> None:
        self.is_warned = True

    def run(self, worker: Worker, queue: UnitQueue, batch: list[Unit]) -> int:
        """Run a batch and return its exit status. Raise OutOfTime if the job should be requeued."""
        if self.is_warned and self._has_finished_a_batch:
            raise OutOfTime
        if not self._has_finished_a_batch:
            self._initial_progress = _read_progress(batch)
        status = worker.run(queue.serialize(batch), lambda _: self._check_time_limit(worker, batch))
        # A failed batch of several units is retried one unit at a time, so it does not count as progress yet.
        self._has_finished_a_batch |= not status or len(batch) == 1
        return status

    def _check_time_limit(self, worker: Worker, batch: list[Unit]) -> None:
        """After SLURM's signal, tell the worker to save, and raise OutOfTime once the job has made progress."""
        if not self.is_warned:
            return
        if self._next_check_time is None:
            say(
                "The time limit is near. The job is requeued once it has saved some work, and otherwise times out."
            )
            worker.warn_of_time_limit()
            self._next_check_time = time.monotonic() + self._seconds_to_save
        elif time.monotonic() >= self._next_check_time:
            if self._has_finished_a_batch or _read_progress(batch) != self._initial_progress:
                raise OutOfTime
            self._next_check_time = time.monotonic() + _POLL_SECONDS
