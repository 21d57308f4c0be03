"""Runs a job that was saved to a file, as each SLURM job does."""

import os
import signal

from harmbench.models.gpus import visible_devices
from harmbench.pipeline.executors.job_log import JobLog, UnitState
from harmbench.pipeline.executors.local import work_through
from harmbench.pipeline.executors.slurm import client
from harmbench.pipeline.executors.slurm.wall_time import OutOfTime, WallTime
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.jobs import Job, by_setup, job_environment
from harmbench.support.console import say


def _statuses_so_far(job: Job, job_log: JobLog) -> dict[str, int]:
    """Those of the units that this job needs from others, and of its own from before a requeue."""
    own = {unit.name for unit in job.units}
    needed = {need for unit in job.units for need in unit.needs} - own
    is_requeued = bool(job_log.task and int(os.environ.get("SLURM_RESTART_COUNT") or 0))
    if not (needed or is_requeued):
        return {}
    return job_log.statuses(job.units[0], needed, own if is_requeued else ())


def _environment(job: Job, num_gpus: int) -> dict[str, str]:
    """A unit sees as many GPUs as it would in a job of its own."""
    if num_gpus == job.num_gpus:
        return job_environment()
    return job_environment() | {"CUDA_VISIBLE_DEVICES": ",".join(visible_devices()[:num_gpus])}


def run_saved_job(job: Job, job_log: JobLog, warning_seconds: int) -> UnitResults | None:
    """Returns how the units ended. None if time ran out, and SLURM is to start the job again."""
    wall_time, results = WallTime(warning_seconds), UnitResults(job_log, logged=True)
    results.statuses |= _statuses_so_far(job, job_log)
    to_do = [unit for unit in job.units if unit.name not in results.statuses]
    if len(to_do) > 1:
        job_log.note(to_do, "queued", logged=True)
    ending: tuple[UnitState, UnitState] = ("failed", "never ran")
    try:
        for units in by_setup(to_do):
            work_through(units, results, _environment(job, units[0].setup.num_gpus), wall_time.run)
        return results
    except OutOfTime:
        ending = ("queued", "queued")
    except KeyboardInterrupt:
        # SLURM ends a job in the same way at its time limit, but warns it first.
        ending = ending if wall_time.is_warned else ("cancelled", "cancelled")
        raise
    finally:
        results.note_unfinished(to_do, *ending)
    say("The work so far is saved. Requeueing this job to go on with it.")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    client.requeue_this_job()
    return None
