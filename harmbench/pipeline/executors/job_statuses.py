"""How the jobs of a run that this process drives have ended."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harmbench.errors import EXIT_GAPS
from harmbench.pipeline.executors.ledger import Ledger
from harmbench.pipeline.jobs import Job


class JobStatuses:
    """Exit statuses by job name. A job with none never ran, because something that it needs failed."""

    def __init__(self, ledger: Ledger, logged: bool) -> None:
        self.statuses: dict[str, int] = {}
        self.logged = logged
        self._ledger = ledger
        self._started: set[str] = set()

    @contextmanager
    def tracking(self, jobs: Sequence[Job]) -> Iterator[None]:
        """However the run ends, the ledger is left with none of its jobs queued or running."""
        self._ledger.note(jobs, "queued", self.logged)
        try:
            yield
        finally:
            unfinished = [job for job in jobs if job.name not in self.statuses]
            self._ledger.note((job for job in unfinished if job.name in self._started), "failed", self.logged)
            self._ledger.note((job for job in unfinished if job.name not in self._started), "never ran", self.logged)

    def is_ready(self, job: Job) -> bool:
        return job.name not in self._started and all(self.statuses.get(need) == 0 for need in job.needs)

    def start(self, jobs: Sequence[Job]) -> None:
        self._started.update(job.name for job in jobs)
        self._ledger.note(jobs, "running", self.logged)

    def finish(self, jobs: Sequence[Job], status: int) -> None:
        self.statuses |= {job.name: status for job in jobs}
        self._ledger.note(jobs, "failed" if status else "ended", self.logged)

    def wrote_its_file(self, job: Job) -> bool:
        return self.statuses.get(job.name) in (0, EXIT_GAPS)
