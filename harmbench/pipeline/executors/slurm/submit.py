"""Submits units to SLURM: packed into as many jobs as it has room for, as arrays that wait for each other."""

import math
import shlex
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from harmbench.errors import UserError
from harmbench.pipeline.executors.job_log import ACTIVE, JobLog, SlurmTask, UnitAttempt
from harmbench.pipeline.executors.slurm import client
from harmbench.pipeline.executors.slurm.client import Submitted
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.executors.slurm.refusals import cure_for
from harmbench.pipeline.jobs import Job, project_variables
from harmbench.pipeline.packing import pack
from harmbench.pipeline.units import Unit, as_flags, describe
from harmbench.runs.layout import Step
from harmbench.support.console import say
from harmbench.support.locks import locked

# Keeps a batch script far below SLURM's size limit.
_MOST_TASKS_PER_ARRAY = 1000
# More jobs than this would only load the models more often.
_MOST_PACKED_JOBS = 1000


def job_limit(units: Sequence[Unit], config: SlurmConfig) -> int | None:
    """The most jobs to make: what was asked for, or fewer if the cluster has no room for that, which is then said."""
    wanted = min(len(units), config.max_jobs or len(units))
    num_gpus = max((unit.setup.num_gpus for unit in units), default=0)
    room = config.cluster(num_gpus).room(config.partition_for(num_gpus))
    if not (wanted and room) or wanted <= room.jobs:
        return config.max_jobs
    if room.jobs < 1:
        raise UserError(
            f"SLURM has no room for another job: {room.limit}. Try again when some have ended."
        )
    # Half, so that other work can still be queued.
    most = min(max(1, room.jobs // 2), _MOST_PACKED_JOBS)
    say(
        f"SLURM has room for {room.jobs} more job(s): {room.limit}. Packing {len(units)} units into at most {most}."
    )
    return most


def _batch_script(commands: list[list[str]], folder: Path, setup: list[str]) -> str:
    lines = [
        "#!/bin/bash",
        "set -e",
        "trap '' USR1",
        'task="${SLURM_ARRAY_TASK_ID:-0}"' if len(commands) > 1 else "task=0",
        f': > {shlex.quote(str(folder))}/"$task".started',
        'echo "== SLURM job $SLURM_JOB_ID started on $(hostname) at $(date)"',
        *setup,
        *(f"export {name}={shlex.quote(value)}" for name, value in project_variables().items()),
        'case "$task" in',
        # With exec, it is the job itself that gets SLURM's signals.
        *(f"{index}) exec {shlex.join(command)} ;;" for index, command in enumerate(commands)),
        "esac",
    ]
    return "\n".join(lines) + "\n"


def _cell_by_cell(arrays: list[list[Job]]) -> list[list[Job]]:
    """Each array straight after those that it needs, so that a queue that fills up still gives finished cells."""
    index_of = {job.name: index for index, array in enumerate(arrays) for job in array}
    needed = {index_of[need] for array in arrays for need in array[0].needs}
    ordered: dict[int, list[Job]] = {}

    def add(index: int) -> None:
        if index not in ordered:
            for need in arrays[index][0].needs:
                add(index_of[need])
            ordered[index] = arrays[index]

    for index in range(len(arrays)):
        if index not in needed:
            add(index)
    return list(ordered.values())


class Submission:
    def __init__(self, config: SlurmConfig, job_log: JobLog, base_log_dir: Path) -> None:
        self._config = config
        self._cluster_for = cache(config.cluster)
        # Jobs can wait only for those of their own cluster, so all follow the first.
        self._destination = config.clusters
        self._job_log = job_log
        self._name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self._folder = base_log_dir.absolute() / "submissions" / self._name
        # By unit name, for those that are in the queue.
        self._slurm_id: dict[str, str] = {}
        self._units_in: Counter[str | None] = Counter()
        self._submitted: dict[str, list[Job]] = {}
        self._queued_on: set[str | None] = set()
        self._attempts = 0
        self._said: set[str] = set()

    def submit(self, units: list[Unit]) -> None:
        """Pack and submit those of these units that are not in the queue already."""
        # Two runs at once would each find the other's jobs not yet queued.
        with locked(self._job_log.path.with_name("submission"), announce=True):
            new_units = self._not_yet_queued(units, self._job_log.attempts())
            if kept := len({self._slurm_id[unit.name] for unit in units if unit.name in self._slurm_id}):
                say(f"{kept} job(s) are already queued or running, and were not submitted again.")
            left = pack(new_units, job_limit(new_units, self._config))
            try:
                self._submit_all(left)
            except (UserError, OSError, KeyboardInterrupt) as error:
                raise UserError(f"{str(error) or 'Interrupted.'}\n{self._progress(len(left))}") from None
        if new_units:
            say(self._progress(0))

    def _submit_all(self, left: list[Job]) -> None:
        """`left` always holds what has not gone in."""
        while left:
            array: list[Job] = []
            try:
                for array, throttle in self._arrays(left):
                    self._submit_array(array, throttle)
            except client.QueueFull:
                # There is less room than this array needs, and all that is left has to fit in it.
                if not (most := len(array) // 2):
                    raise
                self._drop_submitted(left)
                say(
                    f"SLURM has no room for {len(array)} more jobs. Packing the other {len(left)} into {most}."
                )
                left[:] = pack([unit for job in left for unit in job.units], most)
            finally:
                self._drop_submitted(left)

    def _drop_submitted(self, jobs: list[Job]) -> None:
        jobs[:] = [job for job in jobs if job.units[0].name not in self._slurm_id]

    def _progress(self, left: int) -> str:
        count = sum(map(len, self._submitted.values()))
        if not count:
            return "Nothing was submitted."
        rest = " The same command submits the rest." if left else ""
        command = ["scancel", *self._destination_option(), *self._submitted]
        return (
            f"Submitted {count} of {count + left} job(s).{rest} To cancel them:\n{shlex.join(command)}"
        )

    def _destination_option(self) -> list[str]:
        return [f"--clusters={self._destination}"] if self._destination else []

    def _not_yet_queued(self, units: list[Unit], attempts: dict[str, UnitAttempt]) -> list[Unit]:
        self._units_in.update(attempt.slurm_id for attempt in attempts.values())
        failed = {key for key, attempt in attempts.items() if attempt.state not in (*ACTIVE, "ended")}
        new_units: dict[str, Unit] = {}
        doomed: Counter[tuple[str, str | None]] = Counter()
        for unit in units:
            attempt = attempts.get(unit.key)
            if attempt and attempt.slurm_id and attempt.state in ACTIVE:
                # A unit that waits for a failed one, or would not wait for a new one, has to be replaced.
                if failed.isdisjoint(attempt.parents) and not new_units.keys() & unit.needs:
                    self._slurm_id[unit.name] = attempt.slurm_id
                    self._destination = attempt.cluster or self._destination
                    self._queued_on.add(attempt.cluster)
                    continue
                if attempt.state == "queued":
                    doomed[attempt.slurm_id, attempt.cluster] += 1
            new_units[unit.name] = unit
        # A packed job that has other work stays, and passes over the units whose inputs are not there.
        if useless := [job for job, count in doomed.items() if count == self._units_in[job[0]]]:
            for cluster in {cluster for _, cluster in useless}:
                client.cancel([slurm_id for slurm_id, own in useless if own == cluster], cluster)
            say(f"Cancelled {len(useless)} waiting job(s) whose inputs are being made again.")
        return list(new_units.values())

    def _arrays(self, jobs: list[Job]) -> Iterator[tuple[list[Job], int]]:
        """Jobs that ask for the same things, with how many of each array may run at once."""
        size = max(1, min(self._cluster_for(1).max_array_size, _MOST_TASKS_PER_ARRAY))
        groups = defaultdict(list)
        for job in jobs:
            is_single = len(job.units) == 1
            steps = frozenset(setup.step for setup in job.setups)
            queued = frozenset(self._slurm_id.get(need) for unit in job.units for need in unit.needs)
            experiment = job.output if is_single and job.step == Step.TEST_CASES else None
            groups[steps, job.num_gpus, job.needs, queued, is_single, experiment].append(job)
        for group in _cell_by_cell(list(groups.values())):
            pieces = math.ceil(len(group) / size)
            for start in range(0, len(group), size):
                yield group[start : start + size], max(1, self._config.max_parallel // pieces)

    def _dependency(self, job: Job) -> list[str]:
        needs = (need for unit in job.units for need in unit.needs)
        parents = list(dict.fromkeys(self._slurm_id[need] for need in needs if need in self._slurm_id))
        by_array = defaultdict(list)
        for parent in parents:
            by_array[parent.partition("_")[0]].append(parent)
        # Name a whole array where all of it is needed, rather than its hundreds of tasks.
        names = [
            name
            for array_id, tasks in by_array.items()
            for name in ([array_id] if len(tasks) == len(self._submitted.get(array_id, ())) else tasks)
        ]
        # One bad unit must not cancel the rest of a packed job, which looks in the ledger for what it can do.
        is_packed = len(job.units) > 1 or any(self._units_in[parent] > 1 for parent in parents)
        kind = "afterany" if is_packed else "afterok"
        return [f"--dependency={kind}:{':'.join(names)}", "--kill-on-invalid-dep=yes"] if names else []

    def _resources(self, job: Job) -> tuple[list[str], int]:
        """The job's sbatch arguments, and how long before its limit it is warned."""
        partition = self._cluster_for(job.num_gpus).partition(self._config.partition_for(job.num_gpus))
        minutes = self._config.minutes(job, partition)
        notice = f"Jobs on {partition.name} can have {minutes} minute(s). One that needs more saves, and is requeued."
        if minutes != self._config.minutes_wanted(job) and notice not in self._said:
            self._said.add(notice)
            say(notice)
        return self._config.resources(job, partition), self._config.warning_seconds(job, partition)

    def _write_files(self, jobs: list[Job], folder: Path, warning_seconds: int) -> None:
        commands = []
        for index, job in enumerate(jobs):
            command = job.save(folder / f"{index}.job", self._job_log.path.parent)
            commands.append(
                [
                    *command,
                    *as_flags(task=self._task_name(folder, index), warning_seconds=warning_seconds),
                ]
            )
            # An array has one pattern for its logs. A link gives a unit that is alone SLURM's messages too.
            if len(job.units) == 1:
                job.log_path.parent.mkdir(parents=True, exist_ok=True)
                (folder / f"{index}.log").symlink_to(job.log_path)
        (folder / "job.sh").write_text(_batch_script(commands, folder, self._config.setup))

    def _task_name(self, folder: Path, index: int) -> str:
        return f"{self._name}/{folder.name}/{index}"

    def _call_sbatch(self, arguments: list[str], name: str, num_gpus: int) -> Submitted:
        try:
            printed = client.submit(arguments)
        except client.QueueFull:
            raise
        except client.Refused as refusal:
            raise UserError(f"{refusal}\n{cure_for(str(refusal), num_gpus)}") from None
        slurm_id, cluster = printed[0] if len(printed) == 1 else self._find_in_queue(name, printed)
        cluster = cluster or self._destination
        if elsewhere := self._queued_on - {cluster, None}:
            client.cancel([slurm_id], cluster)
            raise UserError(
                f"The site sent a job to the cluster {cluster}, where it cannot wait for those on {elsewhere.pop()}. "
                "Name one that takes them all, with --sbatch_arg=--clusters=NAME, or run one --step at a time."
            )
        self._destination = cluster
        self._queued_on.add(cluster)
        return Submitted(slurm_id, cluster)

    def _find_in_queue(self, name: str, printed: list[Submitted]) -> Submitted:
        """For a wrapper of sbatch that prints no job ID, or other numbers too."""
        cluster = next((one.cluster for one in printed if one.cluster), self._destination)
        queued = {
            key.partition("_")[0] for key, own_name in client.read_jobs(cluster) if own_name == name
        }
        if len(new := queued - self._submitted.keys()) != 1:
            raise UserError(
                f"sbatch printed no clear job ID. If a job did go in, end it with: scancel --name={name}"
            )
        return Submitted(new.pop(), cluster)

    def _submit_array(self, jobs: list[Job], throttle: int) -> None:
        first, is_array = jobs[0], len(jobs) > 1
        folder = self._folder / str(self._attempts)
        self._attempts += 1
        resources, warning_seconds = self._resources(first)
        self._write_files(jobs, folder, warning_seconds)
        name = f"harmbench-step{first.step}-{self._name}"
        arguments = [
            "--requeue",
            *resources,
            *self._destination_option(),
            f"--job-name={name}",
            f"--output={str(folder).replace('%', '%%')}/{'%a' if is_array else 0}.log",
            "--open-mode=append",
            *([f"--array=0-{len(jobs) - 1}%{throttle}"] if is_array else []),
            *self._dependency(first),
            str(folder / "job.sh"),
        ]
        slurm_id, cluster = self._call_sbatch(
            arguments, name, max(first.num_gpus, self._config.min_gpus)
        )
        self._submitted[slurm_id] = jobs
        tasks = [
            SlurmTask(
                name=self._task_name(folder, index),
                units=job.units,
                slurm_id=f"{slurm_id}_{index}" if is_array else slurm_id,
                start_file=folder / f"{index}.started",
                log_path=job.log_path if len(job.units) == 1 else folder / f"{index}.log",
            )
            for index, job in enumerate(jobs)
        ]
        for task in tasks:
            self._slurm_id |= dict.fromkeys((unit.name for unit in task.units), task.slurm_id)
            self._units_in[task.slurm_id] = len(task.units)
        self._job_log.note_submitted(tasks, name, cluster)
        say(f"SLURM job {slurm_id}: {describe([unit for job in jobs for unit in job.units])}")
