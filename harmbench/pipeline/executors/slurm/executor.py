"""Runs a plan by submitting it to SLURM."""

from harmbench.errors import UserError
from harmbench.pipeline.estimates.job_time import JobTimes
from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.executors.job_log import JobLog
from harmbench.pipeline.executors.slurm import client
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.executors.slurm.submit import Submission, choose_job_limit
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.packing import bundle_units, pack
from harmbench.pipeline.plan import Plan
from harmbench.support.console import warn


class SlurmExecutor(Executor):
    """Submits the jobs and returns as soon as they are queued. Each job later records its results in the job log."""

    mode = "slurm"

    def __init__(self, options: PipelineOptions, config: SlurmConfig) -> None:
        super().__init__(options)
        self._config = config
        # The user's `setup` lines may be what sets the API keys.
        self.inherits_api_keys = not config.setup

    def _estimate_times(self, plan: Plan) -> JobTimes | None:
        """Return the times by which to bundle the units, or None if each should have its own job."""
        return None if self._config.job_per_unit else JobTimes(plan)

    def pack(self, plan: Plan) -> list[Job]:
        bundles, max_jobs = bundle_units(plan.units, self._estimate_times(plan)), self._config.max_jobs
        if client.is_available():
            try:
                max_jobs = choose_job_limit(bundles, self._config)
            except UserError as error:
                warn(
                    f"These jobs were not adjusted to the cluster's limits. {str(error).splitlines()[0]}"
                )
        return pack(bundles, max_jobs)

    def prepare(self, plan: Plan) -> None:
        base_log_dir = self.options.base_log_dir
        if not client.is_available():
            raise UserError(
                "sbatch is not on the PATH. Without SLURM, pass --mode local or --mode local_parallel."
            )
        if "\\" in str(base_log_dir.absolute()):
            raise UserError(
                f"SLURM cannot write logs under {base_log_dir.absolute()}, because the path has a backslash."
            )
        super().prepare(plan)

    def run(self, plan: Plan) -> None:
        Submission(
            self._config,
            JobLog(self.options.base_save_dir),
            self.options.base_log_dir,
            self._estimate_times(plan),
        ).submit(plan.units)
