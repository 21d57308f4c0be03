"""The units of one setup that are still to be done, handed out in batches that one command can do."""

import math
from collections import Counter
from typing import Any

from baselines import METHODS
from harmbench.errors import EXIT_GAPS
from harmbench.pipeline import timings
from harmbench.pipeline.executors.job_statuses import JobStatuses
from harmbench.pipeline.units import MODULE_OF_STEP, Unit, python_command, step_flags

WORKER_COMMAND = python_command("harmbench.commands.worker")
# Steps 2 and 3 hold all the files of a batch in memory.
_MOST_FILES_AT_ONCE = 20


class Backlog:
    def __init__(self, units: list[Unit], outcome: JobStatuses, workers: int = 1) -> None:
        """`workers` is how many could share this work. No batch is then so large as to leave them without any."""
        self.setup = units[0].setup
        self.waiting = list(units)
        self.workers = workers
        self._outcome = outcome
        self._one_by_one: set[str] = set()
        self._alike = Counter(unit.arguments for unit in units if unit.input or unit.behavior_ids)

    def has_ready(self) -> bool:
        return any(map(self._outcome.is_ready, self.waiting))

    def is_all_ready(self) -> bool:
        """Whether a process that starts now could go through to the end without waiting."""
        return all(self._outcome.is_ready(unit) for unit in self.waiting if unit.needs)

    def take(self) -> list[Unit]:
        """The next batch, which is noted as running. Empty if no unit is ready."""
        ready = filter(self._outcome.is_ready, self.waiting)
        if not (first := next(ready, None)):
            return []
        batch = [first]
        if first.arguments in self._alike and first.name not in self._one_by_one:
            size = math.ceil(self._alike[first.arguments] / self.workers)
            size = min(size, _MOST_FILES_AT_ONCE) if first.input else size
            batch += [unit for unit in ready if first.can_batch_with(unit) and unit.name not in self._one_by_one]
            del batch[size:]
        taken = {unit.name for unit in batch}
        self.waiting = [unit for unit in self.waiting if unit.name not in taken]
        self._outcome.start(batch)
        return batch

    def finish(self, batch: list[Unit], status: int) -> bool:
        """False if the batch failed, and its units are to be tried one by one so that only the bad ones fail."""
        if len(batch) > 1 and status not in (0, EXIT_GAPS):
            self._one_by_one.update(unit.name for unit in batch)
            self.waiting[:0] = batch
            self._outcome.put_back(batch)
            return False
        self._outcome.finish(batch, status)
        return True

    def order(self, batch: list[Unit]) -> dict[str, Any]:
        """What a worker is sent."""
        return {
            "module": MODULE_OF_STEP[self.setup.step],
            "flags": step_flags(batch),
            "logs": [str(unit.log_path) for unit in batch] if self._outcome.logged else [],
            "timings": str(self._outcome.base_save_dir / timings.FILE_NAME),
            "kinds": {str(unit.output): unit.kind for unit in batch if unit.kind},
            "load_kind": timings.load_kind(self.setup),
            "num_gpus": self.setup.num_gpus,
            # A user's own method may have loaded models that only the collector can free.
            "frees_memory": self.setup.step == "1" and self.setup.family not in (*METHODS, "gradients"),
        }
