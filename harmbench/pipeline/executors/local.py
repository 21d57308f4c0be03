"""Runs units on this machine. Those that load models run one at a time, and different APIs are asked side by side."""

import os
import shlex
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from typing import TextIO

from tqdm import tqdm

from harmbench.models.api.providers import THIS_MACHINE
from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.executors.claims import Claims, find_claims
from harmbench.pipeline.executors.unit_queue import WORKER_COMMAND, UnitQueue
from harmbench.pipeline.executors.worker_process import Worker
from harmbench.pipeline.jobs import build_job_environment
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit, build_batch_command, describe_units
from harmbench.support.console import say

# Each worker is a Python process with its own SDK and files in memory.
_MAX_WORKERS = 8
# A process that a worker left behind could keep its pipes open.
_RELAY_TIMEOUT_SECONDS = 5


def announce_batch(batch: list[Unit], verbose: bool) -> None:
    """Print the heading of a batch, and also its command if `verbose` is true."""
    say(f"\n== Step {batch[0].step}: {describe_units(batch)}")
    if verbose:
        say(shlex.join(build_batch_command(batch)))


def finish_batch(queue: UnitQueue, batch: list[Unit], status: int) -> None:
    """Record the exit status of a batch, and tell the user if its units will be retried."""
    if not queue.finish(batch, status):
        say("The batch failed, so its units are now retried one at a time.")


@contextmanager
def _relay_lines(label: str, stream: TextIO) -> Iterator[int]:
    """Yield the file descriptor of a pipe. Each line that is written to it goes to `stream`, after the label."""
    read_end, write_end = os.pipe()

    def relay() -> None:
        with open(read_end, errors="replace") as lines:
            for line in filter(str.strip, lines):
                tqdm.write(f"[{label}] {line.rstrip()}", file=stream)
                stream.flush()

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield write_end
    finally:
        os.close(write_end)
        thread.join(_RELAY_TIMEOUT_SECONDS)


class _Group(ExitStack):
    """Holds the units that share a worker process. Closing the group ends that process."""

    def __init__(self, queue: UnitQueue, claims: Claims) -> None:
        super().__init__()
        self.queue = queue
        self.claims = claims
        self.worker: Worker | None = None
        # These units are running now.
        self.batch: list[Unit] = []

    @property
    def holds_claims(self) -> bool:
        """Whether the group is running, or keeps its models loaded between two batches."""
        return bool(self.batch or (self.worker and THIS_MACHINE in self.claims))

    def open_worker(self, is_alone: bool) -> Worker:
        """Return the group's worker. Unless it starts alone, its output is passed on in whole, labeled lines."""
        if not self.worker:
            label = self.queue.resources.family or f"step {self.queue.resources.step}"
            streams = {} if is_alone else {"stdout": sys.stdout, "stderr": sys.stderr}
            pipes = {
                name: self.enter_context(_relay_lines(label, stream)) for name, stream in streams.items()
            }
            self.worker = self.enter_context(
                closing(Worker(WORKER_COMMAND, build_job_environment(), None, **pipes))
            )
        return self.worker


def _close_finished(groups: list[_Group]) -> list[_Group]:
    """Close and remove the groups that will get no more work. Return the idle ones that have work now."""
    ready = []
    unfinished: set[str] = set()
    for group in list(groups):
        awaits_others = any(not unfinished.isdisjoint(unit.needs) for unit in group.queue.waiting)
        has_work = group.queue.has_ready()
        if group.batch or awaits_others or has_work:
            unfinished.update(unit.name for unit in (*group.queue.waiting, *group.batch))
        else:
            group.close()
            groups.remove(group)
        # A group that loads models waits until all its work is ready, so that it loads them only once.
        if has_work and not group.batch and not (awaits_others and THIS_MACHINE in group.claims):
            ready.append(group)
    return ready


class LocalExecutor(Executor):
    """Starts a worker process for each set of resources in the plan, as soon as no other worker has its claims."""

    def _group_units(self, plan: Plan) -> list[_Group]:
        """Return the groups in the order of the steps. Units that load the same models are always in one group."""
        claims = find_claims(plan)
        # Without an API nothing is gained by overlapping, and each worker can draw on the terminal.
        uses_api = any(unit_claims - {THIS_MACHINE} for unit_claims in claims.values())
        groups: dict[object, list[Unit]] = defaultdict(list)
        for unit in plan.units:
            if not uses_api:
                claims[unit.name] |= {THIS_MACHINE}
            models = THIS_MACHINE if THIS_MACHINE in claims[unit.name] else claims[unit.name]
            groups[unit.setup, models].append(unit)
        return [
            _Group(
                UnitQueue(units, self.results), frozenset().union(*(claims[unit.name] for unit in units))
            )
            for units in groups.values()
        ]

    def _take_batches(self, groups: list[_Group]) -> list[_Group]:
        """Give a batch to each group that can start one, and return those groups."""
        started = []
        for group in _close_finished(groups):
            busy = [other for other in groups if other.holds_claims and other is not group]
            has_room = len(busy) < (self.options.max_parallel or _MAX_WORKERS)
            if has_room and all(group.claims.isdisjoint(other.claims) for other in busy):
                group.batch = group.queue.take()
                started.append(group)
        return started

    def run(self, plan: Plan) -> None:
        groups = self._group_units(plan)
        running: dict[Future[int], _Group] = {}
        is_stopped = threading.Event()

        def check_not_stopped(_: Worker) -> None:
            if is_stopped.is_set():
                raise KeyboardInterrupt

        with self.results.track(plan.units), ExitStack() as stack:
            for group in groups:
                stack.enter_context(group)
            pool = stack.enter_context(ThreadPoolExecutor(len(groups) or 1))
            stack.callback(is_stopped.set)
            while groups:
                started = self._take_batches(groups)
                for group in started:
                    announce_batch(group.batch, self.options.verbose)
                    worker = group.open_worker(is_alone=len(running) + len(started) == 1)
                    batch_json = group.queue.serialize(group.batch)
                    running[pool.submit(worker.run, batch_json, check_not_stopped)] = group
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    group = running.pop(future)
                    finish_batch(group.queue, group.batch, future.result())
                    group.batch = []
