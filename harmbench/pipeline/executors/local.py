"""Runs units on this machine, one batch after another."""

import shlex
from collections.abc import Callable
from contextlib import closing

from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.executors.unit_queue import WORKER_COMMAND, UnitQueue
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.executors.worker_process import Worker
from harmbench.pipeline.jobs import build_job_environment, group_by_resources
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit, build_batch_command, describe_units
from harmbench.support.console import say

RunBatch = Callable[[Worker, UnitQueue, list[Unit]], int]


def _run_to_completion(worker: Worker, queue: UnitQueue, batch: list[Unit]) -> int:
    return worker.run(queue.serialize(batch))


def run_units(
    units: list[Unit],
    results: UnitResults,
    environment: dict[str, str],
    run_batch: RunBatch,
    verbose: bool = False,
) -> None:
    """Run units that need the same resources in one worker process, skipping those whose dependencies failed."""
    queue = UnitQueue(units, results)
    with closing(Worker(WORKER_COMMAND, environment)) as worker:
        while batch := queue.take():
            say(f"\n== Step {batch[0].step}: {describe_units(batch)}")
            if verbose:
                say(shlex.join(build_batch_command(batch)))
            if not queue.finish(batch, run_batch(worker, queue, batch)):
                say("The batch failed, so its units are now retried one at a time.")


class LocalExecutor(Executor):
    """Starts one worker process at a time, for each set of resources in the plan."""

    def run(self, plan: Plan) -> None:
        with self.results.track(plan.units):
            for units in group_by_resources(plan.units):
                run_units(
                    units,
                    self.results,
                    build_job_environment(),
                    _run_to_completion,
                    self.options.verbose,
                )
