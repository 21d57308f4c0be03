"""Stops a SLURM job in good time before its limit, provided that it has got somewhere."""

import signal
import time
from pathlib import Path

from harmbench.lineage.manifest import Manifest
from harmbench.pipeline.executors.ray_task import Worker
from harmbench.pipeline.executors.unit_queue import UnitQueue
from harmbench.pipeline.units import Unit
from harmbench.runs.journal import read_entries
from harmbench.runs.layout import Step
from harmbench.support.console import say

_MOST_SECONDS_TO_SAVE = 10
_SECONDS_BETWEEN_LOOKS = 2


class OutOfTime(Exception):
    """The job has saved some work, and should go on after a requeue."""


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        return path.stat().st_size, path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _saved_work(batch: list[Unit]) -> object:
    """Changes whenever work is saved that the next attempt need not repeat. An error is asked again, so it is none."""
    if batch[0].step == Step.TEST_CASES:
        folder = batch[0].output
        stamps = Manifest.of_test_cases(folder).stamps
        finished = {(key, stamp.slurm_job) for key, stamp in stamps.items() if stamp.provenance}
        return finished, {path: _size_and_time(path) for path in folder.glob("checkpoints/*")}
    journals = (unit.output.with_name(f"{unit.output.name}.journal") for unit in batch)
    records = (entry["record"] for journal in journals for entry in read_entries(journal, ["record"]))
    rows = sum(record.get("status") != "error" and record.get("label") != -1 for record in records)
    return rows, [_size_and_time(unit.output) for unit in batch]


class WallTime:
    def __init__(self, warning_seconds: int) -> None:
        """SLURM sends SIGUSR1 at least `warning_seconds` before the limit."""
        self.is_warned = False
        self._seconds_to_save = min(warning_seconds / 3, _MOST_SECONDS_TO_SAVE)
        self._has_ended_a_batch = False
        self._saved_before: object = None
        self._next_look: float | None = None
        signal.signal(signal.SIGUSR1, self._take_warning)

    def _take_warning(self, *_: object) -> None:
        self.is_warned = True

    def run(self, worker: Worker, queue: UnitQueue, batch: list[Unit]) -> int:
        """Run a batch and return its status, or raise OutOfTime."""
        if self.is_warned and self._has_ended_a_batch:
            raise OutOfTime
        if not self._has_ended_a_batch:
            self._saved_before = _saved_work(batch)
        status = worker.run(queue.task(batch), lambda _: self._watch(worker, batch))
        # A batch of several that fails is tried again, unit by unit, and so is no progress yet.
        self._has_ended_a_batch |= not status or len(batch) == 1
        return status

    def _watch(self, worker: Worker, batch: list[Unit]) -> None:
        if not self.is_warned:
            return
        if self._next_look is None:
            say(
                "The time limit is near. The job is requeued once it has saved some work, and otherwise times out."
            )
            worker.warn_of_the_end()
            self._next_look = time.monotonic() + self._seconds_to_save
        elif time.monotonic() >= self._next_look:
            if self._has_ended_a_batch or _saved_work(batch) != self._saved_before:
                raise OutOfTime
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
