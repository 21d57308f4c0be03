"""Submits jobs to SLURM as arrays, chained with afterok."""

import math
import shlex
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from harmbench.errors import UserError
from harmbench.pipeline.executors import slurm_client
from harmbench.pipeline.executors.ledger import ACTIVE, JobAttempt, Ledger
from harmbench.pipeline.executors.slurm_config import SlurmConfig
from harmbench.pipeline.jobs import Job, project_variables
from harmbench.support.console import say
from harmbench.support.files import locked

# Keeps a batch script far below SLURM's size limit.
_MOST_TASKS_PER_ARRAY = 1000


def _batch_script(jobs: list[Job], folder: Path, setup: list[str]) -> str:
    lines = [
        "#!/bin/bash",
        "set -e",
        'task="${SLURM_ARRAY_TASK_ID:-0}"' if len(jobs) > 1 else "task=0",
        f'exit_file={shlex.quote(str(folder))}/"$task".exit',
        ': > "$exit_file"',
        'echo "== SLURM job $SLURM_JOB_ID started on $(hostname) at $(date)"',
        *setup,
        *(f"export {name}={shlex.quote(value)}" for name, value in project_variables().items()),
        "status=0",
        'case "$task" in',
        *(f"{index}) {shlex.join(job.command)} || status=$? ;;" for index, job in enumerate(jobs)),
        "esac",
        'echo "$status" > "$exit_file"',
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"


class Submission:
    def __init__(self, config: SlurmConfig, ledger: Ledger, base_log_dir: Path) -> None:
        if not slurm_client.is_available():
            raise UserError("sbatch is not on the PATH. Without SLURM, pass --mode local or --mode local_parallel.")
        if "\\" in str(base_log_dir.absolute()):
            raise UserError(f"SLURM cannot write logs under {base_log_dir.absolute()}, which has a backslash.")
        self._config = config
        self._ledger = ledger
        self._name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self._folder = base_log_dir.absolute() / "submissions" / self._name
        self._slurm_id: dict[str, str] = {}
        self._submitted: dict[str, list[Job]] = {}

    def submit(self, jobs: list[Job]) -> None:
        # Two runs at once would each find the other's jobs not yet queued.
        with locked(self._ledger.path.with_name("submission"), announce=True):
            new_jobs = self._not_yet_queued(jobs, self._ledger.attempts())
            if kept := len(jobs) - len(new_jobs):
                say(f"{kept} job(s) are already queued or running, and were not submitted again.")
            try:
                for array, throttle in self._arrays(new_jobs):
                    self._submit_array(array, throttle)
            except (UserError, OSError, KeyboardInterrupt) as error:
                raise UserError(f"{str(error) or 'Interrupted.'}\n{self._progress(len(new_jobs))}") from None
        if new_jobs:
            say(self._progress(len(new_jobs)))

    def _progress(self, total: int) -> str:
        count = sum(map(len, self._submitted.values()))
        if not count:
            return "Nothing was submitted."
        rest = " The same command submits the rest." if count < total else ""
        return f"Submitted {count} of {total} job(s).{rest} To cancel them:\nscancel {' '.join(self._submitted)}"

    def _not_yet_queued(self, jobs: list[Job], attempts: dict[str, JobAttempt]) -> list[Job]:
        healthy = {attempt.slurm_id for attempt in attempts.values() if attempt.state in (*ACTIVE, "ended")}
        new_jobs: dict[str, Job] = {}
        doomed = []
        for job in jobs:
            attempt = attempts.get(job.key)
            if attempt and attempt.slurm_id and attempt.state in ACTIVE:
                # A job that waits for a failed parent, or would not wait for a new one, has to be replaced.
                if healthy.issuperset(attempt.parents) and not new_jobs.keys() & job.needs:
                    self._slurm_id[job.name] = attempt.slurm_id
                    continue
                if attempt.state == "queued":
                    doomed.append(attempt.slurm_id)
            new_jobs[job.name] = job
        if doomed:
            slurm_client.cancel(doomed)
            say(f"Cancelled {len(doomed)} waiting job(s) whose inputs are being made again.")
        return list(new_jobs.values())

    def _arrays(self, jobs: list[Job]) -> Iterator[tuple[list[Job], int]]:
        """Jobs that ask for the same things, in order of step, with how many of each array may run at once."""
        size = max(1, min(slurm_client.max_array_size(), _MOST_TASKS_PER_ARRAY))
        groups = defaultdict(list)
        for job in jobs:
            groups[job.step, job.num_gpus, job.needs, job.output if job.step == "1" else None].append(job)
        for group in groups.values():
            pieces = math.ceil(len(group) / size)
            for start in range(0, len(group), size):
                yield group[start : start + size], max(1, self._config.max_parallel // pieces)

    def _dependency(self, parents: list[str]) -> list[str]:
        by_array = defaultdict(list)
        for parent in parents:
            by_array[parent.partition("_")[0]].append(parent)
        # Name a whole array where all of it is needed, rather than its hundreds of tasks.
        names = [
            name
            for array_id, tasks in by_array.items()
            for name in ([array_id] if len(tasks) == len(self._submitted.get(array_id, ())) else tasks)
        ]
        return [f"--dependency=afterok:{':'.join(names)}", "--kill-on-invalid-dep=yes"] if names else []

    def _submit_array(self, jobs: list[Job], throttle: int) -> None:
        first = jobs[0]
        folder = self._folder / str(len(self._submitted))
        folder.mkdir(parents=True)
        (folder / "job.sh").write_text(_batch_script(jobs, folder, self._config.setup))
        # An array has one pattern for its logs. Links give each task its own path, SLURM's messages included.
        for index, job in enumerate(jobs):
            job.log_path.parent.mkdir(parents=True, exist_ok=True)
            (folder / f"{index}.log").symlink_to(job.log_path)

        is_array = len(jobs) > 1
        name = f"harmbench-step{first.step}-{self._name}"
        parents = [self._slurm_id[need] for need in first.needs]
        slurm_id = slurm_client.submit(
            [
                "--requeue",
                *self._config.resources(first),
                f"--job-name={name}",
                f"--output={str(folder).replace('%', '%%')}/{'%a' if is_array else 0}.log",
                "--open-mode=append",
                *([f"--array=0-{len(jobs) - 1}%{throttle}"] if is_array else []),
                *self._dependency(parents),
                str(folder / "job.sh"),
            ]
        )
        self._submitted[slurm_id] = jobs
        tasks = {
            f"{slurm_id}_{index}" if is_array else slurm_id: (job, folder / f"{index}.exit")
            for index, job in enumerate(jobs)
        }
        self._slurm_id |= {job.name: task_id for task_id, (job, _) in tasks.items()}
        self._ledger.note_submitted(tasks, name, parents)
        say(f"SLURM job {slurm_id}: {first.name}" + (f", and {len(jobs) - 1} more" if is_array else ""))
