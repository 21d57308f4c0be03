"""Works through jobs on this machine, one unit after another."""

import shlex
from collections.abc import Callable
from contextlib import closing

from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.executors.ray_task import Worker
from harmbench.pipeline.executors.unit_queue import WORKER_COMMAND, UnitQueue
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.jobs import by_setup, job_environment
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit, describe, shared_command
from harmbench.support.console import say

RunBatch = Callable[[Worker, UnitQueue, list[Unit]], int]


def _run_to_its_end(worker: Worker, queue: UnitQueue, batch: list[Unit]) -> int:
    return worker.run(queue.task(batch))


def work_through(
    units: list[Unit],
    results: UnitResults,
    environment: dict[str, str],
    run: RunBatch,
    verbose: bool = False,
) -> None:
    """Run these units of one setup, as far as their inputs were made, in one process."""
    queue = UnitQueue(units, results)
    with closing(Worker(WORKER_COMMAND, environment)) as worker:
        while batch := queue.take():
            say(f"\n== Step {batch[0].step}: {describe(batch)}")
            if verbose:
                say(shlex.join(shared_command(batch)))
            if not queue.finish(batch, run(worker, queue, batch)):
                say("Those failed together, so each is now tried on its own.")


class LocalExecutor(Executor):
    def run(self, plan: Plan) -> None:
        with self.results.tracking(plan.units):
            for units in by_setup(plan.units):
                work_through(
                    units, self.results, job_environment(), _run_to_its_end, self.options.verbose
                )
