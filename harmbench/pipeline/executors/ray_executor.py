"""Runs jobs side by side under Ray, which gives each its own GPUs."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from harmbench.errors import EXIT_BAD_GPU, UserError, abbreviate_list, require
from harmbench.models.gpus import held_cards, inherited_gpu_count
from harmbench.pipeline.executors import ray_task
from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.executors.gpu_health import GpuHealth
from harmbench.pipeline.executors.unit_queue import WORKER_COMMAND, UnitQueue
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.jobs import by_setup, job_environment
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit, describe
from harmbench.runs.layout import Step
from harmbench.support.console import print_error, progress, say, warn
from harmbench.support.ray_session import ray_session


def check_fit(units: Sequence[Unit], gpus_per_node: int | None, only_in_use: bool = False) -> None:
    """Raise if a unit asks for more GPUs than one node has. With none at all, everything runs on the CPU."""
    wanted = {
        first.name: first.setup.gpus_in_use if only_in_use else first.setup.num_gpus
        for first, *_ in by_setup(units)
    }
    too_large = [name for name, count in wanted.items() if gpus_per_node and count > gpus_per_node]
    if not too_large:
        return
    largest = max(too_large, key=wanted.__getitem__)
    message = (
        f"The job '{largest}' asks for {wanted[largest]} GPUs, but only {gpus_per_node} are on one node. "
        "If it fits on fewer, say so with --num_gpus NAME=N."
    )
    if others := [name for name in too_large if name != largest]:
        message += f" Also too large: {abbreviate_list(others)}."
    raise UserError(message)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(eq=False)
class _Actor:
    """A worker that has a backlog's models loaded."""

    handle: Any
    queue: UnitQueue
    num_gpus: int
    batch: list[Unit] = field(default_factory=list)
    cards: list[str] = field(default_factory=list)


class _Scheduler:
    """Each set of models gets one worker. Only GPUs that would otherwise idle load a set again, to share its work."""

    def __init__(
        self, ray: Any, environment: dict[str, str], slots: int, max_jobs: int | None, is_own: bool
    ) -> None:
        self._ray = ray
        self._environment = environment
        self._slots = min(slots, max_jobs or slots)
        self._max_jobs = max_jobs
        self._is_own_machine = is_own
        self._gpus = int(ray.cluster_resources().get("GPU", 0))
        self._backlogs: list[UnitQueue] = []
        self._actors: list[_Actor] = []
        self._results: dict[Any, _Actor] = {}
        self._spare_starts = 0
        self._record = GpuHealth()
        # Each keeps its GPUs, which is the only way to stop Ray from giving them to another.
        self._set_aside: list[_Actor] = []
        ray.cloudpickle.register_pickle_by_value(ray_task)
        self._actor_class = ray.remote(ray_task.RayWorker)

    def run(self, units: list[Unit], results: UnitResults) -> None:
        self._backlogs = [
            UnitQueue(group, results, self._most_workers(group[0])) for group in by_setup(units)
        ]
        # Later steps first, since they finish cells. Then the largest, since small ones can fill the gaps.
        self._backlogs.sort(
            key=lambda one: (one.setup.step, one.setup.num_gpus, len(one.waiting)), reverse=True
        )
        self._spare_starts = self._max_jobs - len(self._backlogs) if self._max_jobs else len(units)
        with progress(len(units), "Units", "unit") as bar:
            while self._start_what_fits() or self._start_on_what_was_set_aside():
                done: list[Any] = []
                while not done:  # with a time-out, so that Ctrl-C is noticed
                    done, _ = self._ray.wait(list(self._results), timeout=1)
                self._finish(done[0])
                bar.update(sum(unit.name in results.statuses for unit in units) - bar.n)
        if cards := [card for actor in self._set_aside for card in actor.cards]:
            warn(f"Taken out of this run: {', '.join(cards)}. Try them with `harmbench doctor`.")

    def _gpus_for(self, unit_or_queue: Unit | UnitQueue) -> int:
        return unit_or_queue.setup.num_gpus if self._gpus else 0

    def _most_workers(self, unit: Unit) -> int:
        if gpus := self._gpus_for(unit):
            return (
                min(self._gpus // gpus, self._slots)
                if unit.step == Step.TEST_CASES or unit.setup.loads
                else 1
            )
        # On a CPU one copy of a model uses every core, and one process keeps an API busy.
        return (
            self._slots
            if unit.step == Step.TEST_CASES and not (unit.setup.loads or unit.behavior_ids)
            else 1
        )

    def _workers_on(self, queue: UnitQueue) -> int:
        return sum(actor.queue is queue for actor in self._actors)

    def _next_to_start(self) -> UnitQueue | None:
        busy = [actor for actor in self._actors if actor.batch]
        free_gpus = self._gpus - sum(actor.num_gpus for actor in busy)
        fitting = [one for one in self._backlogs if self._gpus_for(one) <= free_gpus and one.has_ready()]
        if len(busy) >= self._slots or not fitting:
            return None
        unstarted = [one for one in fitting if not self._workers_on(one)]
        shareable = [
            one for one in fitting if 0 < self._workers_on(one) < one.workers and self._spare_starts > 0
        ]
        # One that still waits for some of its inputs might have to load twice, so it comes last.
        if whole := next((one for one in unstarted if one.is_all_ready()), None):
            return whole
        if shareable:
            self._spare_starts -= 1
            return max(shareable, key=lambda one: len(one.waiting) / self._workers_on(one))
        # Loading early pays only on a GPU that would idle. On a CPU it would take the cores from the running jobs.
        return next((one for one in unstarted if self._gpus or not busy or not one.setup.loads), None)

    def _start_what_fits(self) -> bool:
        """True while anything is running."""
        for actor in [actor for actor in self._actors if not actor.batch]:
            if batch := actor.queue.take():
                self._hand_over(actor, batch)
            elif not actor.queue.waiting:
                self._dismiss(actor)
        chosen = []
        while queue := self._next_to_start():
            chosen.append(_Actor(None, queue, self._gpus_for(queue), queue.take()))
            self._actors.append(chosen[-1])
        # A worker that waits for more of its inputs keeps its models until its place is needed.
        while (
            len(self._actors) > self._slots or sum(actor.num_gpus for actor in self._actors) > self._gpus
        ):
            idle = [actor for actor in self._actors if not actor.batch]
            self._dismiss(
                idle[0] if len(self._actors) > self._slots else max(idle, key=lambda one: one.num_gpus)
            )
        for actor in chosen:
            self._launch(actor)
        return bool(self._results)

    def _launch(self, actor: _Actor) -> None:
        environment = self._environment
        if self._is_own_machine:
            # Otherwise every job starts a thread per core, and they all crawl.
            busy = sum(bool(other.batch) for other in self._actors)
            environment = {"OMP_NUM_THREADS": str(max(1, _cores() // busy))} | environment
        actor_class = self._actor_class.options(num_cpus=1, num_gpus=actor.num_gpus)
        actor.handle = actor_class.remote(WORKER_COMMAND, environment, os.getcwd(), actor.num_gpus)
        self._hand_over(actor, actor.batch)

    def _hand_over(self, actor: _Actor, batch: list[Unit]) -> None:
        actor.batch = batch
        self._results[actor.handle.run.remote(actor.queue.task(batch))] = actor
        say(f"Started {describe(batch)}. Log: {batch[0].log_path}")

    def _dismiss(self, actor: _Actor) -> None:
        self._actors.remove(actor)
        # Its GPUs' memory has to be free before Ray gives them to another.
        self._ray.wait([actor.handle.close.remote()])
        self._ray.kill(actor.handle)

    def _finish(self, reference: Any) -> None:
        actor = self._results.pop(reference)
        batch, actor.batch = actor.batch, []
        try:
            status = self._ray.get(reference)
            actor.cards = actor.cards or self._ray.get(actor.handle.cards.remote())
        except self._ray.exceptions.RayError as error:
            print_error(f"Ray lost {describe(batch)}: {str(error).strip().splitlines()[-1]}")
            self._dismiss(actor)
            status, actor.cards = 1, []

        cleared = self._record.cleared_by(batch, status)
        for suspect in [one for one in self._set_aside if cleared.intersection(one.cards)]:
            say(f"The same work fails on other GPUs, so {' and '.join(suspect.cards)} may work again.")
            self._take_back(suspect)
        blamed = self._record.note(actor.cards, batch, status)
        if blamed and self._gpus - actor.num_gpus >= max(unit.setup.num_gpus for unit in blamed):
            self._take_out(actor, blamed, status)
        elif actor.queue.finish(batch, status):
            say(f"{'Failed' if status else 'Finished'} {describe(batch)}")
        else:
            say(f"Failed together, and now tried one by one: {describe(batch)}")

    def _take_out(self, actor: _Actor, blamed: list[Unit], status: int) -> None:
        cause = "a device error" if status == EXIT_BAD_GPU else f"{len(blamed)} failures in a row"
        cards = " and ".join(actor.cards)
        warn(f"Took out {cards} after {cause}. The other GPUs get its work. Log: {blamed[-1].log_path}")
        self._ray.wait([actor.handle.close.remote()])
        self._actors.remove(actor)
        self._set_aside.append(actor)
        self._gpus -= actor.num_gpus
        self._record.note_moved(blamed, actor.cards, status)
        for queue in self._backlogs:
            queue.try_again([unit for unit in blamed if unit.setup == queue.setup])

    def _take_back(self, actor: _Actor) -> None:
        self._set_aside.remove(actor)
        self._ray.kill(actor.handle)
        self._gpus += actor.num_gpus

    def _start_on_what_was_set_aside(self) -> bool:
        """Work that needs more GPUs than are left gets its try, rather than none."""
        if not any(queue.has_ready() for queue in self._backlogs):
            return False
        for actor in list(self._set_aside):
            self._take_back(actor)
        return self._start_what_fits()


class RayExecutor(Executor):
    """Starts units as GPUs come free."""

    def __init__(self, options: PipelineOptions) -> None:
        super().__init__(options)
        self.mode = "remote" if options.ray_address else "local_parallel"

    def run(self, plan: Plan) -> None:
        address, max_parallel = self.options.ray_address, self.options.max_parallel
        require("ray", "ray", "--mode local_parallel")
        # Taken now, because starting Ray moves HOME.
        environment = job_environment()
        inherited = inherited_gpu_count()
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with (
            self.results.tracking(plan.units),
            ray_session(address, max_parallel or max(_cores(), inherited or 0), inherited) as ray,
        ):
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in, which does not unwind
            gpus_per_node = max(
                int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]
            )
            check_fit(plan.units, gpus_per_node)
            if not gpus_per_node and any(unit.setup.num_gpus for unit in plan.units):
                if not address and held_cards():
                    raise UserError(
                        "nvidia-smi lists GPUs, but Ray finds none. Name them in CUDA_VISIBLE_DEVICES, or set that to "
                        "nothing to run on the CPU."
                    )
                say("There is no GPU, so every job runs on the CPU.")
            slots = max_parallel or max(1, int(ray.cluster_resources().get("CPU", 1)))
            scheduler = _Scheduler(ray, environment, slots, self.options.max_jobs, is_own=not address)
            scheduler.run(plan.units, self.results)
