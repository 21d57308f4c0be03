"""Hands out the units that share a set of resources, in batches that one call of the step can do."""

import math
from collections import Counter

from harmbench.errors import EXIT_BAD_GPU, EXIT_GAPS
from harmbench.pipeline.batches import Batch
from harmbench.pipeline.estimates import timings
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.units import Unit, build_python_command

WORKER_COMMAND = build_python_command("harmbench.commands.worker")
# The size of a batch is limited, because steps 2 and 3 hold all of its files in memory.
_MAX_FILES_PER_BATCH = 20


class UnitQueue:
    """Holds the waiting units that need the same resources."""

    def __init__(self, units: list[Unit], results: UnitResults, workers: int = 1) -> None:
        """Queue the units. Batches are kept small enough to give work to this many `workers`."""
        self.resources = units[0].setup
        self.waiting = list(units)
        self.workers = workers
        self._results = results
        self._retried_alone: set[str] = set()
        self._count_by_options = Counter(unit.shared_options for unit in units if unit.can_batch)

    def has_ready(self) -> bool:
        """Return whether any waiting unit can start now."""
        return any(map(self._results.is_ready, self.waiting))

    def is_all_ready(self) -> bool:
        """Return whether a worker that starts now could run every waiting unit without waiting for a dependency."""
        return all(self._results.is_ready(unit) for unit in self.waiting if unit.needs)

    def take(self) -> list[Unit]:
        """Remove the next batch from the queue and record it as running. Return an empty list if no unit is ready."""
        ready = filter(self._results.is_ready, self.waiting)
        if not (first := next(ready, None)):
            return []
        batch = [first]
        if first.shared_options in self._count_by_options and first.name not in self._retried_alone:
            size = math.ceil(self._count_by_options[first.shared_options] / self.workers)
            if not first.behavior_ids:
                size = min(size, _MAX_FILES_PER_BATCH)
            batch += [
                unit
                for unit in ready
                if first.can_batch_with(unit) and unit.name not in self._retried_alone
            ]
            # Long units get smaller and smaller batches, so that all the workers finish at about the same time.
            if first.is_long and self.workers > 1:
                size = math.ceil(len(batch) / (2 * self.workers))
            del batch[size:]
        taken = {unit.name for unit in batch}
        self.waiting = [unit for unit in self.waiting if unit.name not in taken]
        self._results.start(batch)
        return batch

    def finish(self, batch: list[Unit], status: int) -> bool:
        """Record the batch's exit status, and return whether that status is final.

        If a batch of several units fails, they are queued again to run one at a time, so that only the bad ones fail.
        In that case, return False.
        """
        if len(batch) > 1 and status not in (0, EXIT_GAPS):
            self._retried_alone.update(unit.name for unit in batch)
            self.retry(batch)
            return False
        self._results.finish(batch, 1 if status == EXIT_BAD_GPU else status)
        return True

    def retry(self, units: list[Unit]) -> None:
        """Put the units back at the front of the queue."""
        self.waiting[:0] = units
        self._results.put_back(units)

    def serialize(self, batch: list[Unit]) -> str:
        """Return the batch as the JSON text that is sent to a worker."""
        timings_path = self._results.base_save_dir / timings.FILE_NAME
        return Batch(batch, self._results.logged, timings_path).to_json()
