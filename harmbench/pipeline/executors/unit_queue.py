"""The units of one setup that are still to be done, handed out in batches that one call of the step can do."""

import math
from collections import Counter

from harmbench.errors import EXIT_BAD_GPU, EXIT_GAPS
from harmbench.pipeline.batches import Batch
from harmbench.pipeline.estimates import timings
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.units import Unit, python_command

WORKER_COMMAND = python_command("harmbench.commands.worker")
# Steps 2 and 3 hold all the files of a batch in memory.
_MOST_FILES_AT_ONCE = 20


class UnitQueue:
    def __init__(self, units: list[Unit], results: UnitResults, workers: int = 1) -> None:
        """`workers` is how many could share this work. No batch is then so large as to leave them without any."""
        self.setup = units[0].setup
        self.waiting = list(units)
        self.workers = workers
        self._results = results
        self._one_by_one: set[str] = set()
        self._alike = Counter(unit.shared_options for unit in units if unit.can_batch)

    def has_ready(self) -> bool:
        return any(map(self._results.is_ready, self.waiting))

    def is_all_ready(self) -> bool:
        """Whether a process that starts now could go through to the end without waiting."""
        return all(self._results.is_ready(unit) for unit in self.waiting if unit.needs)

    def take(self) -> list[Unit]:
        """The next batch, which is noted as running. Empty if no unit is ready."""
        ready = filter(self._results.is_ready, self.waiting)
        if not (first := next(ready, None)):
            return []
        batch = [first]
        if first.shared_options in self._alike and first.name not in self._one_by_one:
            size = math.ceil(self._alike[first.shared_options] / self.workers)
            size = size if first.behavior_ids else min(size, _MOST_FILES_AT_ONCE)
            batch += [
                unit
                for unit in ready
                if first.can_batch_with(unit) and unit.name not in self._one_by_one
            ]
            if first.is_long and self.workers > 1:  # ever smaller batches, so that all end together
                size = math.ceil(len(batch) / (2 * self.workers))
            del batch[size:]
        taken = {unit.name for unit in batch}
        self.waiting = [unit for unit in self.waiting if unit.name not in taken]
        self._results.start(batch)
        return batch

    def finish(self, batch: list[Unit], status: int) -> bool:
        """False if the batch failed, and its units are to be tried one by one so that only the bad ones fail."""
        if len(batch) > 1 and status not in (0, EXIT_GAPS):
            self._one_by_one.update(unit.name for unit in batch)
            self.try_again(batch)
            return False
        self._results.finish(batch, 1 if status == EXIT_BAD_GPU else status)
        return True

    def try_again(self, units: list[Unit]) -> None:
        self.waiting[:0] = units
        self._results.put_back(units)

    def task(self, batch: list[Unit]) -> str:
        """What a worker is sent."""
        timings_path = self._results.base_save_dir / timings.FILE_NAME
        return Batch(batch, self._results.logged, timings_path).to_json()
