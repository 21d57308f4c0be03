"""Runs jobs one after another on this machine, with their output on the terminal."""

import shlex

from harmbench.pipeline.executors.job_statuses import JobStatuses
from harmbench.pipeline.executors.ray_task import run_watched
from harmbench.pipeline.jobs import Job, job_environment, shared_command
from harmbench.support.console import say


def run_locally(jobs: list[Job], outcome: JobStatuses, verbose: bool = False) -> None:
    """Run every job whose inputs were made, and note how each ended."""
    for job in jobs:
        if not outcome.is_ready(job):
            continue
        # One process serves all the test-case sets of a model and of its adapters, so the weights load once.
        group = [job]
        if job.input:
            group = [other for other in jobs if job.can_share_process_with(other) and outcome.is_ready(other)]
        command = shared_command(group)
        say(f"\n== Step {job.step}: {job.name}" + (f", and {len(group) - 1} more" if len(group) > 1 else ""))
        if verbose:
            say(shlex.join(command))
        outcome.start(group)
        outcome.finish(group, run_watched(command, env=job_environment()))
