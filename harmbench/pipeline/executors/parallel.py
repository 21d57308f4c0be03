"""Runs jobs side by side under Ray, which gives each its own GPUs."""

import os
import signal
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from harmbench.errors import UserError, require
from harmbench.models.gpus import inherited_gpu_count
from harmbench.pipeline.executors import ray_task
from harmbench.pipeline.executors.job_statuses import JobStatuses
from harmbench.pipeline.jobs import Job, job_environment
from harmbench.support.console import complain, progress, say
from harmbench.support.ray_session import ray_session


def check_fit(jobs: Sequence[Job], gpus_per_node: int | None) -> None:
    """Ray would wait for ever for GPUs that do not exist. With none at all, jobs run on the CPU."""
    largest = max(jobs, key=lambda job: job.num_gpus, default=None)
    if gpus_per_node and largest and largest.num_gpus > gpus_per_node:
        raise UserError(
            f"The job '{largest.name}' asks for {largest.num_gpus} GPUs, but only {gpus_per_node} are on one node. "
            "If it fits on fewer, say so with --num_gpus NAME=N."
        )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Scheduler:
    """Hands Ray only what can start now, so that a later step never queues behind hundreds of chunks."""

    def __init__(
        self, ray: Any, outcome: JobStatuses, environment: dict[str, str], slots: int, own_machine: bool
    ) -> None:
        self._ray = ray
        self._outcome = outcome
        self._environment = environment
        self._slots = slots
        self._own_machine = own_machine
        self._gpus = int(ray.cluster_resources().get("GPU", 0))
        self._running: dict[Any, Job] = {}
        ray.cloudpickle.register_pickle_by_value(ray_task)
        self._task = ray.remote(max_retries=0)(ray_task.run_job)

    def run(self, jobs: Sequence[Job]) -> None:
        waiting = sorted(jobs, key=lambda job: -float(job.step))
        with progress(len(jobs), "Jobs", "job") as bar:
            while self._start_what_fits(waiting):
                # With a time-out, so that Ctrl-C is noticed.
                done, _ = self._ray.wait(list(self._running), timeout=1)
                while not done:
                    done, _ = self._ray.wait(list(self._running), timeout=1)
                self._finish(done[0])
                bar.update()

    def _start_what_fits(self, waiting: Sequence[Job]) -> bool:
        """True while anything is running."""
        chosen: list[Job] = []
        free_gpus = self._gpus - sum(job.num_gpus for job in self._running.values())
        for job in filter(self._outcome.is_ready, waiting):
            if len(self._running) + len(chosen) == self._slots:
                break
            if job.num_gpus <= free_gpus:
                chosen.append(job)
                free_gpus -= job.num_gpus

        environment = self._environment
        if chosen and self._own_machine:
            # Otherwise every job starts a thread per core, and they all crawl.
            threads = max(1, _cores() // (len(self._running) + len(chosen)))
            environment = {"OMP_NUM_THREADS": str(threads)} | environment
        for job in chosen:
            task = self._task.options(num_cpus=1, num_gpus=job.num_gpus)
            self._running[task.remote(job.command, environment, os.getcwd(), str(job.log_path), job.num_gpus)] = job
            self._outcome.start([job])
            say(f"Started {job.name}. Log: {job.log_path}")
        return bool(self._running)

    def _finish(self, reference: Any) -> None:
        job = self._running.pop(reference)
        try:
            status = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            complain(f"Ray lost {job.name}: {str(error).strip().splitlines()[-1]}")
            status = 1
        self._outcome.finish([job], status)
        say(f"{'Failed' if status else 'Finished'} {job.name}")


def run_in_parallel(jobs: Sequence[Job], outcome: JobStatuses, address: str | None, max_parallel: int | None) -> None:
    """Run every job whose inputs were made, as GPUs come free, and note how each ended."""
    require("ray", "ray", "--mode local_parallel")
    # Taken now, because starting Ray moves HOME.
    environment = job_environment()
    inherited = inherited_gpu_count()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ray_session(address, max_parallel or max(_cores(), inherited or 0), inherited) as ray:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in, which does not unwind
        gpus_per_node = max(int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"])
        check_fit(jobs, gpus_per_node)
        if not gpus_per_node and any(job.num_gpus for job in jobs):
            say("There is no GPU, so every job runs on the CPU.")
            jobs = [replace(job, num_gpus=0) for job in jobs]
        slots = max_parallel or max(1, int(ray.cluster_resources().get("CPU", 1)))
        _Scheduler(ray, outcome, environment, slots, own_machine=not address).run(jobs)
