"""Packs units into as many jobs as SLURM has room for, and submits them as arrays that depend on each other."""

import math
import shlex
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from harmbench.errors import UserError
from harmbench.pipeline.estimates.job_time import JobTimes
from harmbench.pipeline.executors.job_log import ACTIVE, JobLog, SlurmTask, UnitAttempt
from harmbench.pipeline.executors.slurm import client
from harmbench.pipeline.executors.slurm.client import Submitted
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.executors.slurm.refusals import suggest_fix
from harmbench.pipeline.jobs import Job, get_project_variables
from harmbench.pipeline.packing import Units, bundle_units, pack
from harmbench.pipeline.units import Unit, describe_units, format_flags
from harmbench.pipeline.weights import advise_on_downloads
from harmbench.runs.layout import Step
from harmbench.steps.behavior_sets import BehaviorSet
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.support.console import say
from harmbench.support.locks import hold_lock

# This limit keeps the sbatch script far below SLURM's size limit.
_MAX_TASKS_PER_ARRAY = 1000
# More jobs than this would only load the models more often.
_MAX_PACKED_JOBS = 1000
# Setup lines that hold a key reach a job in this variable, because other users may be able to read its script.
_SETUP_VARIABLE = "HARMBENCH_SETUP"
_RUN_SETUP_VARIABLE = [
    f'eval "${{{_SETUP_VARIABLE}?the job did not inherit its setup lines}}"',
    f"unset {_SETUP_VARIABLE}",
]


def choose_job_limit(bundles: Sequence[Units], config: SlurmConfig) -> int | None:
    """Return the maximum number of jobs to submit, or None for no limit.

    This is `max_jobs`, unless the cluster has too little room. In that case, print a notice and return a lower number.
    Raise UserError if the cluster has no room at all.
    """
    num_jobs = min(len(bundles), config.max_jobs or len(bundles))
    num_gpus = max((bundle[0].setup.num_gpus for bundle in bundles), default=0)
    capacity = config.make_cluster(num_gpus).read_capacity(config.choose_partition(num_gpus))
    if not (num_jobs and capacity) or num_jobs <= capacity.jobs:
        return config.max_jobs
    if capacity.jobs < 1:
        raise UserError(
            f"SLURM has no room for another job: {capacity.limit}. Try again when some have ended."
        )
    # Only half of the room is used, so that other work can still be queued.
    max_jobs = min(max(1, capacity.jobs // 2), _MAX_PACKED_JOBS)
    say(
        f"SLURM has room for {capacity.jobs} more job(s): {capacity.limit}. "
        f"Packing {sum(map(len, bundles))} units into at most {max_jobs}."
    )
    return max_jobs


def _build_sbatch_script(commands: list[list[str]], folder: Path, setup_lines: list[str]) -> str:
    """Return the sbatch script in which each task of an array runs its entry in `commands`."""
    lines = [
        "#!/bin/bash",
        "set -e",
        "trap '' USR1",
        'task="${SLURM_ARRAY_TASK_ID:-0}"' if len(commands) > 1 else "task=0",
        f': > {shlex.quote(str(folder))}/"$task".started',
        'echo "== SLURM job $SLURM_JOB_ID started on $(hostname) at $(date)"',
        *setup_lines,
        *(f"export {name}={shlex.quote(value)}" for name, value in get_project_variables().items()),
        'case "$task" in',
        # `exec` replaces the shell, so that the job's own process receives SLURM's signals.
        *(f"{index}) exec {shlex.join(command)} ;;" for index, command in enumerate(commands)),
        "esac",
    ]
    return "\n".join(lines) + "\n"


def _order_by_cell(arrays: list[list[Job]]) -> list[list[Job]]:
    """Order the arrays so that each comes right after the arrays that it depends on.

    If the queue fills up partway, the jobs that were submitted then still finish whole cells.
    """
    index_by_job = {job.name: index for index, array in enumerate(arrays) for job in array}
    needed = {index_by_job[need] for array in arrays for need in array[0].needs}
    ordered: dict[int, list[Job]] = {}

    def add(index: int) -> None:
        if index not in ordered:
            for need in arrays[index][0].needs:
                add(index_by_job[need])
            ordered[index] = arrays[index]

    for index in range(len(arrays)):
        if index not in needed:
            add(index)
    return list(ordered.values())


def _check_prompt_sets(units: list[Unit], attempts: Iterable[UnitAttempt]) -> None:
    """Raise a UserError if a queued job will save test cases under the same IDs, for another behaviors file.

    The plan gives such a file a folder of its own, but it goes by the test cases that are already saved.
    """
    paths = {
        str(unit.output): str(unit.options.behaviors_path)
        for unit in units
        if unit.step == Step.TEST_CASES
    }
    pairs = {
        (paths[attempt.output], attempt.behaviors_path)
        for attempt in attempts
        if attempt.state in ACTIVE and attempt.output in paths and attempt.behaviors_path
    }
    for pair in pairs:
        planned, queued = (BehaviorSet.read(Path(path), CurrentInputs()) for path in pair)
        if planned.conflicts_with(queued):
            raise UserError(
                f"Jobs are queued for {pair[1]}, which has other behaviors under the same IDs.",
                "Submit this run once they have finished step 1, or give it another --base_save_dir.",
            )


class Submission:
    """Submits the units of one run, and records the jobs in the job log."""

    def __init__(
        self, config: SlurmConfig, job_log: JobLog, base_log_dir: Path, times: JobTimes | None
    ) -> None:
        """Prepare to submit. Units are bundled by their `times`, or not at all if that is None."""
        self._config = config
        self._times = times
        self._variables = {_SETUP_VARIABLE: "\n".join(config.setup)} if config.setup_holds_key else {}
        self._get_cluster = cache(config.make_cluster)
        # A job can depend only on jobs in the same cluster, so all jobs go to the cluster that took the first one.
        self._destination = config.clusters
        self._job_log = job_log
        self._name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self._folder = base_log_dir.absolute() / "submissions" / self._name
        # This maps the name of each unit that is in the queue to its job's SLURM ID.
        self._slurm_id_by_unit: dict[str, str] = {}
        self._unit_count_by_job: Counter[str | None] = Counter()
        self._submitted: dict[str, list[Job]] = {}
        self._clusters_in_use: set[str | None] = set()
        self._num_sbatch_calls = 0
        self._printed_notices: set[str] = set()

    def submit(self, units: list[Unit]) -> None:
        """Pack and submit the units that are not already in the queue."""
        # Without the lock, two simultaneous runs would both find the units missing from the queue, and submit them.
        with hold_lock(self._job_log.path.with_name("submission"), announce=True):
            attempts = self._job_log.read_attempts()
            _check_prompt_sets(units, attempts.values())
            new_units = self._select_new_units(units, attempts)
            if num_queued := len(
                {
                    self._slurm_id_by_unit[unit.name]
                    for unit in units
                    if unit.name in self._slurm_id_by_unit
                }
            ):
                say(f"{num_queued} job(s) are already queued or running, and were not submitted again.")
            bundles = bundle_units(new_units, self._times)
            remaining = pack(bundles, choose_job_limit(bundles, self._config))
            advise_on_downloads(remaining)
            try:
                self._submit_all(remaining)
            except (UserError, OSError, KeyboardInterrupt) as error:
                raise UserError(
                    f"{str(error) or 'Interrupted.'}\n{self._describe_progress(len(remaining))}"
                ) from None
        if new_units:
            say(self._describe_progress(0))

    def _submit_all(self, remaining: list[Job]) -> None:
        """Submit the jobs. `remaining` is updated in place, so it always holds the jobs that were not submitted."""
        while remaining:
            array: list[Job] = []
            try:
                for array, max_parallel in self._group_into_arrays(remaining):
                    self._submit_array(array, max_parallel)
            except client.QueueFull:
                # The queue has less room than this array needs, and all the remaining jobs have to fit into that room.
                if not (max_jobs := len(array) // 2):
                    raise
                self._drop_submitted(remaining)
                say(
                    f"SLURM has no room for {len(array)} more jobs. "
                    f"Packing the other {len(remaining)} into {max_jobs}."
                )
                units = [unit for job in remaining for unit in job.units]
                remaining[:] = pack(bundle_units(units, self._times), max_jobs)
            finally:
                self._drop_submitted(remaining)

    def _drop_submitted(self, jobs: list[Job]) -> None:
        jobs[:] = [job for job in jobs if job.units[0].name not in self._slurm_id_by_unit]

    def _describe_progress(self, num_remaining: int) -> str:
        """Return a message that says how many jobs were submitted, and how to cancel them."""
        count = sum(map(len, self._submitted.values()))
        if not count:
            return "Nothing was submitted."
        advice = " The same command submits the rest." if num_remaining else ""
        command = ["scancel", *self._build_cluster_arguments(), *self._submitted]
        return f"Submitted {count} of {count + num_remaining} job(s).{advice} To cancel them:\n{shlex.join(command)}"

    def _build_cluster_arguments(self) -> list[str]:
        return [f"--clusters={self._destination}"] if self._destination else []

    def _select_new_units(self, units: list[Unit], attempts: dict[str, UnitAttempt]) -> list[Unit]:
        """Return the units that have to be submitted, and remember the SLURM IDs of those that are already queued.

        Cancel any waiting job whose units all have to be submitted again.
        """
        self._unit_count_by_job.update(attempt.slurm_id for attempt in attempts.values())
        failed = {key for key, attempt in attempts.items() if attempt.state not in (*ACTIVE, "ended")}
        new_units: dict[str, Unit] = {}
        replaced_counts: Counter[tuple[str, str | None]] = Counter()
        for unit in units:
            attempt = attempts.get(unit.key)
            if attempt and attempt.slurm_id and attempt.state in ACTIVE:
                # A queued unit has to be replaced if it waits for a failed unit, or if it needs a unit that is only
                # being submitted now.
                if failed.isdisjoint(attempt.parents) and not new_units.keys() & unit.needs:
                    self._slurm_id_by_unit[unit.name] = attempt.slurm_id
                    self._destination = attempt.cluster or self._destination
                    self._clusters_in_use.add(attempt.cluster)
                    continue
                if attempt.state == "queued":
                    replaced_counts[attempt.slurm_id, attempt.cluster] += 1
            new_units[unit.name] = unit
        # A packed job that has other work stays in the queue, and skips the units whose inputs are missing.
        if obsolete := [
            job for job, count in replaced_counts.items() if count == self._unit_count_by_job[job[0]]
        ]:
            for cluster in {cluster for _, cluster in obsolete}:
                client.cancel(
                    [slurm_id for slurm_id, job_cluster in obsolete if job_cluster == cluster], cluster
                )
            say(f"Canceled {len(obsolete)} waiting job(s) whose inputs are being made again.")
        return list(new_units.values())

    def _group_into_arrays(self, jobs: list[Job]) -> Iterator[tuple[list[Job], int]]:
        """Group jobs with the same requirements into arrays. Yield each with how many of its jobs may run at once."""
        max_size = max(1, min(self._get_cluster(1).max_array_size, _MAX_TASKS_PER_ARRAY))
        groups = defaultdict(list)
        for job in jobs:
            is_single = len(job.units) == 1
            steps = frozenset(resources.step for resources in job.distinct_resources)
            parent_ids = frozenset(
                self._slurm_id_by_unit.get(need) for unit in job.units for need in unit.needs
            )
            experiment = job.output if is_single and job.step == Step.TEST_CASES else None
            groups[steps, job.num_gpus, job.needs, parent_ids, is_single, experiment].append(job)
        for group in _order_by_cell(list(groups.values())):
            num_arrays = math.ceil(len(group) / max_size)
            for start in range(0, len(group), max_size):
                yield group[start : start + max_size], max(1, self._config.max_parallel // num_arrays)

    def _build_dependency_arguments(self, job: Job) -> list[str]:
        """Return the sbatch arguments that make the job wait for the jobs that it depends on."""
        needs = (need for unit in job.units for need in unit.needs)
        parents = list(
            dict.fromkeys(
                self._slurm_id_by_unit[need] for need in needs if need in self._slurm_id_by_unit
            )
        )
        by_array = defaultdict(list)
        for parent in parents:
            by_array[parent.partition("_")[0]].append(parent)
        # If every task of an array is needed, the array's ID stands in for its hundreds of tasks.
        names = [
            name
            for array_id, tasks in by_array.items()
            for name in ([array_id] if len(tasks) == len(self._submitted.get(array_id, ())) else tasks)
        ]
        # One failed unit must not cancel the rest of a packed job, so `afterany` is used. The job then reads the job
        # log to find out which of its units can run.
        is_packed = len(job.units) > 1 or any(self._unit_count_by_job[parent] > 1 for parent in parents)
        kind = "afterany" if is_packed else "afterok"
        return [f"--dependency={kind}:{':'.join(names)}", "--kill-on-invalid-dep=yes"] if names else []

    def _choose_resources(self, job: Job) -> tuple[list[str], int]:
        """Return the job's sbatch arguments, and how many seconds before its time limit it is signaled."""
        partition = self._get_cluster(job.num_gpus).get_partition(
            self._config.choose_partition(job.num_gpus)
        )
        minutes = self._config.choose_time_limit(job, partition)
        notice = (
            f"Jobs on {partition.name} can have {minutes} minute(s). "
            "A job that needs longer saves its work and is requeued."
        )
        if minutes != self._config.get_requested_minutes(job) and notice not in self._printed_notices:
            self._printed_notices.add(notice)
            say(notice)
        return self._config.build_sbatch_arguments(job, partition), self._config.choose_warning_seconds(
            job, partition
        )

    def _write_files(self, jobs: list[Job], folder: Path, warning_seconds: int) -> None:
        """Write the array's job files and its sbatch script to `folder`."""
        commands = []
        for index, job in enumerate(jobs):
            command = job.save(folder / f"{index}.job", self._job_log.path.parent)
            commands.append(
                [
                    *command,
                    *format_flags(
                        task=self._format_task_name(folder, index), warning_seconds=warning_seconds
                    ),
                ]
            )
            # An array has a single pattern for its log paths. If a job has one unit, a symlink sends SLURM's messages
            # to that unit's log too.
            if len(job.units) == 1:
                job.log_path.parent.mkdir(parents=True, exist_ok=True)
                (folder / f"{index}.log").symlink_to(job.log_path)
        setup_lines = _RUN_SETUP_VARIABLE if self._variables else self._config.setup
        (folder / "job.sh").write_text(_build_sbatch_script(commands, folder, setup_lines))

    def _format_task_name(self, folder: Path, index: int) -> str:
        return f"{self._name}/{folder.name}/{index}"

    def _call_sbatch(self, arguments: list[str], name: str, num_gpus: int) -> Submitted:
        """Run sbatch, and return the new job's ID and cluster.

        Raise QueueFull if the queue has no room. Raise UserError if the job is rejected for another reason, or lands on
        a different cluster than the earlier jobs.
        """
        try:
            printed_ids = client.submit(arguments, self._variables)
        except client.QueueFull:
            raise
        except client.Refused as refusal:
            raise UserError(f"{refusal}\n{suggest_fix(str(refusal), num_gpus)}") from None
        slurm_id, cluster = (
            printed_ids[0] if len(printed_ids) == 1 else self._find_in_queue(name, printed_ids)
        )
        cluster = cluster or self._destination
        if other_clusters := self._clusters_in_use - {cluster, None}:
            client.cancel([slurm_id], cluster)
            raise UserError(
                f"The site sent a job to the cluster {cluster}, where it cannot wait for the jobs on "
                f"{other_clusters.pop()}. Name a cluster that accepts all the jobs with --sbatch_arg=--clusters=NAME, "
                "or run one --step at a time."
            )
        self._destination = cluster
        self._clusters_in_use.add(cluster)
        return Submitted(slurm_id, cluster)

    def _find_in_queue(self, name: str, printed_ids: list[Submitted]) -> Submitted:
        """Find the new job by its name, for an sbatch wrapper that prints no job ID or several numbers."""
        cluster = next(
            (candidate.cluster for candidate in printed_ids if candidate.cluster), self._destination
        )
        queued_ids = {
            slurm_id.partition("_")[0]
            for slurm_id, job_name in client.read_jobs(cluster)
            if job_name == name
        }
        if len(new_ids := queued_ids - self._submitted.keys()) != 1:
            raise UserError(
                f"sbatch printed no clear job ID. If a job was submitted, cancel it with: scancel --name={name}"
            )
        return Submitted(new_ids.pop(), cluster)

    def _submit_array(self, jobs: list[Job], max_parallel: int) -> None:
        first, is_array = jobs[0], len(jobs) > 1
        folder = self._folder / str(self._num_sbatch_calls)
        self._num_sbatch_calls += 1
        resource_arguments, warning_seconds = self._choose_resources(first)
        self._write_files(jobs, folder, warning_seconds)
        name = f"harmbench-step{first.step}-{self._name}"
        arguments = [
            "--requeue",
            *resource_arguments,
            *self._build_cluster_arguments(),
            f"--job-name={name}",
            f"--output={str(folder).replace('%', '%%')}/{'%a' if is_array else 0}.log",
            "--open-mode=append",
            *([f"--array=0-{len(jobs) - 1}%{max_parallel}"] if is_array else []),
            *self._build_dependency_arguments(first),
            str(folder / "job.sh"),
        ]
        slurm_id, cluster = self._call_sbatch(
            arguments, name, max(first.num_gpus, self._config.min_gpus)
        )
        self._submitted[slurm_id] = jobs
        tasks = [
            SlurmTask(
                name=self._format_task_name(folder, index),
                units=job.units,
                slurm_id=f"{slurm_id}_{index}" if is_array else slurm_id,
                start_file=folder / f"{index}.started",
                log_path=job.log_path if len(job.units) == 1 else folder / f"{index}.log",
            )
            for index, job in enumerate(jobs)
        ]
        for task in tasks:
            self._slurm_id_by_unit |= dict.fromkeys((unit.name for unit in task.units), task.slurm_id)
            self._unit_count_by_job[task.slurm_id] = len(task.units)
        self._job_log.record_submitted(tasks, name, cluster)
        say(f"SLURM job {slurm_id}: {describe_units([unit for job in jobs for unit in job.units])}")
