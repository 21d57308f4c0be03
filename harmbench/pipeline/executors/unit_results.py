"""How the units of a run that this process drives have ended."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harmbench.errors import EXIT_GAPS
from harmbench.pipeline.executors.job_log import JobLog, UnitState
from harmbench.pipeline.units import Unit


class UnitResults:
    """Exit statuses by unit name. A unit with none never ran, because something that it needs failed."""

    def __init__(self, job_log: JobLog, logged: bool) -> None:
        self.statuses: dict[str, int] = {}
        self.logged = logged
        self.base_save_dir = job_log.path.parent.absolute()
        self._job_log = job_log
        self._started: set[str] = set()

    @contextmanager
    def tracking(self, units: Sequence[Unit]) -> Iterator[None]:
        """However the run ends, the ledger is left with none of these units queued or running."""
        self._job_log.note(units, "queued", self.logged)
        try:
            yield
        finally:
            self.note_unfinished(units, "failed", "never ran")

    def note_unfinished(
        self, units: Sequence[Unit], if_started: UnitState, otherwise: UnitState
    ) -> None:
        unfinished = [unit for unit in units if unit.name not in self.statuses]
        self._job_log.note(
            (unit for unit in unfinished if unit.name in self._started), if_started, self.logged
        )
        self._job_log.note(
            (unit for unit in unfinished if unit.name not in self._started), otherwise, self.logged
        )

    def is_ready(self, unit: Unit) -> bool:
        return unit.name not in self._started and all(
            self.statuses.get(need) == 0 for need in unit.needs
        )

    def start(self, units: Sequence[Unit]) -> None:
        self._started.update(unit.name for unit in units)
        self._job_log.note(units, "running", self.logged)

    def put_back(self, units: Sequence[Unit]) -> None:
        self._started.difference_update(unit.name for unit in units)
        for unit in units:
            self.statuses.pop(unit.name, None)
        self._job_log.note(units, "queued", self.logged)

    def finish(self, units: Sequence[Unit], status: int) -> None:
        self.statuses |= {unit.name: status for unit in units}
        self._job_log.note(units, "failed" if status else "ended", self.logged, status)

    def wrote_its_file(self, unit: Unit) -> bool:
        return self.statuses.get(unit.name) in (0, EXIT_GAPS)
