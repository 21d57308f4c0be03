"""Runs batches in parallel under Ray, which gives each worker its own GPUs."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from harmbench.errors import EXIT_BAD_GPU, UserError, abbreviate_list, require
from harmbench.models.gpus import count_inherited_gpus, list_allocated_gpus
from harmbench.pipeline.executors import worker_process
from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.executors.gpu_health import GpuHealth
from harmbench.pipeline.executors.unit_queue import WORKER_COMMAND, UnitQueue
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.jobs import build_job_environment, group_by_resources
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Resources, Unit, describe_units
from harmbench.runs.layout import Step
from harmbench.support.console import make_progress_bar, print_error, say, warn
from harmbench.support.ray_session import open_ray_session


def check_fit(units: Sequence[Unit], gpus_per_node: int | None, only_in_use: bool = False) -> None:
    """Raise UserError if a unit needs more GPUs than one node has.

    If the node has no GPUs, the check passes, because everything runs on the CPU. With `only_in_use`, a unit needs only
    the GPUs that the models in its config use.
    """
    gpus_by_name = {
        first.name: first.setup.gpus_in_use if only_in_use else first.setup.num_gpus
        for first, *_ in group_by_resources(units)
    }
    too_large = [name for name, count in gpus_by_name.items() if gpus_per_node and count > gpus_per_node]
    if not too_large:
        return
    largest = max(too_large, key=gpus_by_name.__getitem__)
    message = (
        f"The job '{largest}' asks for {gpus_by_name[largest]} GPUs, but only {gpus_per_node} are on one node. "
        "If it fits on fewer, set the number with --num_gpus NAME=N."
    )
    if others := [name for name in too_large if name != largest]:
        message += f" Also too large: {abbreviate_list(others)}."
    raise UserError(message)


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(eq=False)
class _Actor:
    """Represents a Ray actor whose worker process keeps the models of one queue loaded."""

    handle: Any
    queue: UnitQueue
    num_gpus: int
    # This is empty while the actor is idle.
    batch: list[Unit] = field(default_factory=list)
    gpu_names: list[str] = field(default_factory=list)


class _Scheduler:
    """Assigns batches to Ray actors.

    Each set of models gets one worker. A set is loaded again, to share its work, only on GPUs that would otherwise be
    idle.
    """

    def __init__(
        self, ray: Any, environment: dict[str, str], slots: int, max_jobs: int | None, is_local: bool
    ) -> None:
        self._ray = ray
        self._environment = environment
        self._slots = min(slots, max_jobs or slots)
        self._max_jobs = max_jobs
        self._is_local = is_local
        self._usable_gpus = int(ray.cluster_resources().get("GPU", 0))
        self._queues: list[UnitQueue] = []
        self._actors: list[_Actor] = []
        self._running: dict[Any, _Actor] = {}
        # This is how many more workers may start on queues that already have one, within --max_jobs.
        self._extra_workers_left = 0
        self._gpu_health = GpuHealth()
        # Actors on failing GPUs are kept alive, because that is the only way to stop Ray from reassigning their GPUs.
        self._excluded: list[_Actor] = []
        ray.cloudpickle.register_pickle_by_value(worker_process)
        self._actor_class = ray.remote(worker_process.RayWorker)

    def run(self, units: list[Unit], results: UnitResults) -> None:
        self._queues = [
            UnitQueue(group, results, self._count_max_workers(group[0]))
            for group in group_by_resources(units)
        ]
        # Later steps go first, because they finish cells. Within a step the largest queues go first, because small ones
        # can fill the gaps.
        self._queues.sort(
            key=lambda queue: (queue.resources.step, queue.resources.num_gpus, len(queue.waiting)),
            reverse=True,
        )
        self._extra_workers_left = self._max_jobs - len(self._queues) if self._max_jobs else len(units)
        with make_progress_bar(len(units), "Units", "unit") as bar:
            while self._start_batches() or self._start_on_excluded_gpus():
                done: list[Any] = []
                # The wait has a timeout so that Ctrl-C is noticed.
                while not done:
                    done, _ = self._ray.wait(list(self._running), timeout=1)
                self._finish(done[0])
                bar.update(sum(unit.name in results.statuses for unit in units) - bar.n)
        if gpu_names := [name for actor in self._excluded for name in actor.gpu_names]:
            warn(f"Taken out of this run: {', '.join(gpu_names)}. Check them with `harmbench doctor`.")

    def _count_gpus_to_reserve(self, resources: Resources) -> int:
        """Return how many GPUs to reserve for these resources, which is 0 if the cluster has no usable GPUs."""
        return resources.num_gpus if self._usable_gpus else 0

    def _count_max_workers(self, unit: Unit) -> int:
        """Return how many workers can usefully share the queue that this unit is in."""
        if gpus := self._count_gpus_to_reserve(unit.setup):
            return (
                min(self._usable_gpus // gpus, self._slots)
                if unit.step == Step.TEST_CASES or unit.setup.loads
                else 1
            )
        # Without a GPU, one copy of a model already uses every core, and one process is enough to keep an API busy.
        return (
            self._slots
            if unit.step == Step.TEST_CASES and not (unit.setup.loads or unit.behavior_ids)
            else 1
        )

    def _count_workers(self, queue: UnitQueue) -> int:
        return sum(actor.queue is queue for actor in self._actors)

    def _choose_next_queue(self) -> UnitQueue | None:
        """Return the queue that should get the next new worker, or None if no worker should start now."""
        busy = [actor for actor in self._actors if actor.batch]
        free_gpus = self._usable_gpus - sum(actor.num_gpus for actor in busy)
        fitting = [
            queue
            for queue in self._queues
            if self._count_gpus_to_reserve(queue.resources) <= free_gpus and queue.has_ready()
        ]
        if len(busy) >= self._slots or not fitting:
            return None
        unstarted = [queue for queue in fitting if not self._count_workers(queue)]
        shareable = [
            queue
            for queue in fitting
            if 0 < self._count_workers(queue) < queue.workers and self._extra_workers_left > 0
        ]
        # A queue that still waits for some of its inputs might have to load its models twice, so it comes last.
        if fully_ready := next((queue for queue in unstarted if queue.is_all_ready()), None):
            return fully_ready
        if shareable:
            self._extra_workers_left -= 1
            return max(shareable, key=lambda queue: len(queue.waiting) / self._count_workers(queue))
        # Loading early helps only on a GPU that would be idle. On a CPU, it would take cores from the running workers.
        return next(
            (queue for queue in unstarted if self._usable_gpus or not busy or not queue.resources.loads),
            None,
        )

    def _start_batches(self) -> bool:
        """Give batches to idle workers, start the new workers that fit, and return whether any batch is running."""
        for actor in [actor for actor in self._actors if not actor.batch]:
            if batch := actor.queue.take():
                self._send_batch(actor, batch)
            elif not actor.queue.waiting:
                self._stop_actor(actor)
        new_actors = []
        while queue := self._choose_next_queue():
            new_actors.append(
                _Actor(None, queue, self._count_gpus_to_reserve(queue.resources), queue.take())
            )
            self._actors.append(new_actors[-1])
        # An idle worker that waits for more inputs keeps its models loaded until its slot or its GPUs are needed.
        while (
            len(self._actors) > self._slots
            or sum(actor.num_gpus for actor in self._actors) > self._usable_gpus
        ):
            idle = [actor for actor in self._actors if not actor.batch]
            self._stop_actor(
                idle[0]
                if len(self._actors) > self._slots
                else max(idle, key=lambda actor: actor.num_gpus)
            )
        for actor in new_actors:
            self._launch(actor)
        return bool(self._running)

    def _launch(self, actor: _Actor) -> None:
        environment = self._environment
        if self._is_local:
            # Without this limit, every worker starts one thread per core, and they all slow each other down.
            num_busy = sum(bool(other.batch) for other in self._actors)
            environment = {"OMP_NUM_THREADS": str(max(1, _count_cores() // num_busy))} | environment
        actor_class = self._actor_class.options(num_cpus=1, num_gpus=actor.num_gpus)
        actor.handle = actor_class.remote(WORKER_COMMAND, environment, os.getcwd(), actor.num_gpus)
        self._send_batch(actor, actor.batch)

    def _send_batch(self, actor: _Actor, batch: list[Unit]) -> None:
        actor.batch = batch
        self._running[actor.handle.run.remote(actor.queue.serialize(batch))] = actor
        say(f"Started {describe_units(batch)}. Log: {batch[0].log_path}")

    def _stop_actor(self, actor: _Actor) -> None:
        self._actors.remove(actor)
        # The worker has to free its GPU memory before Ray gives the GPUs to another actor.
        self._ray.wait([actor.handle.close.remote()])
        self._ray.kill(actor.handle)

    def _finish(self, reference: Any) -> None:
        """Handle a batch that has ended: record its status, retry it, or stop using its GPUs."""
        actor = self._running.pop(reference)
        batch, actor.batch = actor.batch, []
        try:
            status = self._ray.get(reference)
            actor.gpu_names = actor.gpu_names or self._ray.get(actor.handle.list_gpus.remote())
        except self._ray.exceptions.RayError as error:
            print_error(f"Ray lost {describe_units(batch)}: {str(error).strip().splitlines()[-1]}")
            self._stop_actor(actor)
            status, actor.gpu_names = 1, []

        cleared_gpus = self._gpu_health.find_cleared_gpus(batch, status)
        for suspect in [other for other in self._excluded if cleared_gpus.intersection(other.gpu_names)]:
            say(
                f"The same work fails on other GPUs, so {' and '.join(suspect.gpu_names)} can be used again."
            )
            self._restore_gpus(suspect)
        blamed_units = self._gpu_health.record_result(actor.gpu_names, batch, status)
        if blamed_units and self._usable_gpus - actor.num_gpus >= max(
            unit.setup.num_gpus for unit in blamed_units
        ):
            self._exclude_gpus(actor, blamed_units, status)
        elif actor.queue.finish(batch, status):
            say(f"{'Failed' if status else 'Finished'} {describe_units(batch)}")
        else:
            say(f"A batch failed, so its units are now retried one at a time: {describe_units(batch)}")

    def _exclude_gpus(self, actor: _Actor, blamed_units: list[Unit], status: int) -> None:
        """Stop using the actor's GPUs, and queue the units that failed on them again."""
        cause = "a device error" if status == EXIT_BAD_GPU else f"{len(blamed_units)} failures in a row"
        gpu_names = " and ".join(actor.gpu_names)
        warn(
            f"Stopped using {gpu_names} after {cause}. The work moves to the other GPUs. "
            f"Log: {blamed_units[-1].log_path}"
        )
        self._ray.wait([actor.handle.close.remote()])
        self._actors.remove(actor)
        self._excluded.append(actor)
        self._usable_gpus -= actor.num_gpus
        self._gpu_health.record_moved(blamed_units, actor.gpu_names, status)
        for queue in self._queues:
            queue.retry([unit for unit in blamed_units if unit.setup == queue.resources])

    def _restore_gpus(self, actor: _Actor) -> None:
        """Return an excluded actor's GPUs to Ray."""
        self._excluded.remove(actor)
        self._ray.kill(actor.handle)
        self._usable_gpus += actor.num_gpus

    def _start_on_excluded_gpus(self) -> bool:
        """Use the excluded GPUs again if work is left that needs them, and return whether any batch is running."""
        if not any(queue.has_ready() for queue in self._queues):
            return False
        for actor in list(self._excluded):
            self._restore_gpus(actor)
        return self._start_batches()


class RayExecutor(Executor):
    """Starts units as GPUs become free."""

    def __init__(self, options: PipelineOptions) -> None:
        super().__init__(options)
        self.mode = "remote" if options.ray_address else "local_parallel"

    def run(self, plan: Plan) -> None:
        address, max_parallel = self.options.ray_address, self.options.max_parallel
        require("ray", "ray", "--mode local_parallel")
        # The environment is copied first, because starting Ray changes HOME.
        environment = build_job_environment()
        inherited_gpus = count_inherited_gpus()
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        with (
            self.results.track(plan.units),
            open_ray_session(
                address, max_parallel or max(_count_cores(), inherited_gpus or 0), inherited_gpus
            ) as ray,
        ):
            # Ray installs its own SIGTERM handler, which exits without running cleanup code, so ours is restored.
            signal.signal(signal.SIGTERM, sigterm_handler)
            gpus_per_node = max(
                int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]
            )
            check_fit(plan.units, gpus_per_node)
            if not gpus_per_node and any(unit.setup.num_gpus for unit in plan.units):
                if not address and list_allocated_gpus():
                    raise UserError(
                        "nvidia-smi lists GPUs, but Ray finds none. List them in CUDA_VISIBLE_DEVICES, or set it to "
                        "an empty string to run on the CPU."
                    )
                say("There is no GPU, so every job runs on the CPU.")
            slots = max_parallel or max(1, int(ray.cluster_resources().get("CPU", 1)))
            scheduler = _Scheduler(ray, environment, slots, self.options.max_jobs, is_local=not address)
            scheduler.run(plan.units, self.results)
