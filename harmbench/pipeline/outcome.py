"""How the jobs of a run ended."""

from dataclasses import dataclass, field

from harmbench.errors import EXIT_GAPS
from harmbench.pipeline.jobs import Job


@dataclass
class Outcome:
    """Exit statuses by job name. A job with none never ran, because something that it needs failed."""

    statuses: dict[str, int] = field(default_factory=dict)

    def is_ready(self, job: Job) -> bool:
        return job.name not in self.statuses and all(self.statuses.get(need) == 0 for need in job.needs)

    def wrote_its_file(self, job: Job) -> bool:
        return self.statuses.get(job.name) in (0, EXIT_GAPS)
