"""Runs a job that was saved to a file, as each SLURM job does."""

import os
import signal
from contextlib import closing

from harmbench.models.gpus import list_visible_devices
from harmbench.pipeline.executors.job_log import JobLog, UnitState
from harmbench.pipeline.executors.local import announce_batch, finish_batch
from harmbench.pipeline.executors.slurm import client
from harmbench.pipeline.executors.slurm.wall_time import OutOfTime, WallTime
from harmbench.pipeline.executors.unit_queue import WORKER_COMMAND, UnitQueue
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.executors.worker_process import Worker
from harmbench.pipeline.jobs import Job, build_job_environment, group_by_resources
from harmbench.support.console import say


def _read_earlier_statuses(job: Job, job_log: JobLog) -> dict[str, int]:
    """Return the exit statuses of the job's dependencies, and of its units that ended before a requeue."""
    job_units = {unit.name for unit in job.units}
    dependencies = {need for unit in job.units for need in unit.needs} - job_units
    is_requeued = bool(job_log.slurm_task and int(os.environ.get("SLURM_RESTART_COUNT") or 0))
    if not (dependencies or is_requeued):
        return {}
    return job_log.read_statuses(job.units[0], dependencies, job_units if is_requeued else ())


def _build_environment(job: Job, num_gpus: int) -> dict[str, str]:
    """Return an environment in which a unit sees only as many GPUs as it would in a job of its own."""
    if num_gpus == job.num_gpus:
        return build_job_environment()
    return build_job_environment() | {
        "CUDA_VISIBLE_DEVICES": ",".join(list_visible_devices()[:num_gpus])
    }


def run_saved_job(job: Job, job_log: JobLog, warning_seconds: int) -> UnitResults | None:
    """Run the job's units and return their results. Return None if time ran out and the job was requeued."""
    wall_time = WallTime(warning_seconds)
    results = UnitResults(job_log, logged=True)
    results.statuses |= _read_earlier_statuses(job, job_log)
    remaining = [unit for unit in job.units if unit.name not in results.statuses]
    if len(remaining) > 1:
        job_log.record(remaining, "queued", logged=True)
    # These states are recorded for unfinished units: the first if the unit had started, and the second if not.
    final_states: tuple[UnitState, UnitState] = ("failed", "never ran")
    try:
        for units in group_by_resources(remaining):
            queue = UnitQueue(units, results)
            environment = _build_environment(job, queue.resources.num_gpus)
            with closing(Worker(WORKER_COMMAND, environment)) as worker:
                # The queue leaves out the units whose dependencies failed.
                while batch := queue.take():
                    announce_batch(batch, verbose=False)
                    finish_batch(queue, batch, wall_time.run(worker, queue, batch))
        return results
    except OutOfTime:
        final_states = ("queued", "queued")
    except KeyboardInterrupt:
        # SLURM sends the same signal to cancel a job and at its time limit, but only the limit has a warning first.
        if not wall_time.is_warned:
            final_states = ("cancelled", "cancelled")
        raise
    finally:
        results.record_unfinished(remaining, *final_states)
    say("The work so far is saved. Requeueing this job to continue.")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    client.requeue_this_job()
    return None
