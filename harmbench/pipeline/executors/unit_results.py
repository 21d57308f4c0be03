"""Collects the exit statuses of the units that this process runs, and writes them to the job log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harmbench.errors import EXIT_GAPS
from harmbench.pipeline.executors.job_log import JobLog, UnitState
from harmbench.pipeline.units import Unit


class UnitResults:
    """Holds exit statuses by unit name. After a run, a unit has no status if one of its dependencies failed."""

    def __init__(self, job_log: JobLog, logged: bool) -> None:
        self.statuses: dict[str, int] = {}
        self.logged = logged
        self.base_save_dir = job_log.path.parent.absolute()
        self._job_log = job_log
        self._started: set[str] = set()

    @contextmanager
    def track(self, units: Sequence[Unit]) -> Iterator[None]:
        """Record the units as queued, and make sure that none is left queued or running, however the run ends."""
        self._job_log.record(units, "queued", self.logged)
        try:
            yield
        finally:
            self.record_unfinished(units, "failed", "never ran")

    def record_unfinished(
        self, units: Sequence[Unit], if_started: UnitState, otherwise: UnitState
    ) -> None:
        """Record a state for each unit that has no exit status, depending on whether it had started."""
        unfinished = [unit for unit in units if unit.name not in self.statuses]
        self._job_log.record(
            (unit for unit in unfinished if unit.name in self._started), if_started, self.logged
        )
        self._job_log.record(
            (unit for unit in unfinished if unit.name not in self._started), otherwise, self.logged
        )

    def is_ready(self, unit: Unit) -> bool:
        """Return whether the unit has not started and all its dependencies have succeeded."""
        return unit.name not in self._started and all(
            self.statuses.get(need) == 0 for need in unit.needs
        )

    def start(self, units: Sequence[Unit]) -> None:
        self._started.update(unit.name for unit in units)
        self._job_log.record(units, "running", self.logged)

    def put_back(self, units: Sequence[Unit]) -> None:
        """Mark the units as not started, so that they can be retried."""
        self._started.difference_update(unit.name for unit in units)
        for unit in units:
            self.statuses.pop(unit.name, None)
        self._job_log.record(units, "queued", self.logged)

    def finish(self, units: Sequence[Unit], status: int) -> None:
        self.statuses |= {unit.name: status for unit in units}
        self._job_log.record(units, "failed" if status else "ended", self.logged, status)

    def has_written_output(self, unit: Unit) -> bool:
        """Return whether the unit wrote its output, even if some rows are errors."""
        return self.statuses.get(unit.name) in (0, EXIT_GAPS)
