"""SLURM's command-line tools."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from harmbench.errors import UserError
from harmbench.pipeline.jobs import job_environment

WAITING_STATES = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "CONFIGURING")
FINAL_STATES = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "BOOT_FAIL", "DEADLINE", "PREEMPTED"),
)
_QUEUE_IS_FULL = re.compile(r"temporarily (unable|unavailable)|queue full|MaxSubmit|GrpSubmit|SubmitJobs?Limit", re.I)
_IDS_AT_ONCE = 2000


class QueueFull(UserError):
    """The cluster, or this user's share of it, has no room for so many jobs."""


class QueuedJob(NamedTuple):
    state: str
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state not in FINAL_STATES

    @property
    def is_waiting(self) -> bool:
        return self.state in WAITING_STATES


def is_available() -> bool:
    """Whether jobs can be submitted from this machine."""
    return shutil.which("sbatch") is not None


def _start(*command: str) -> subprocess.Popen[str]:
    # Jobs inherit this environment, and must not inherit the login node's GPUs. The others would filter what we read.
    environment = {
        name: value
        for name, value in job_environment().items()
        if name != "CUDA_VISIBLE_DEVICES" and not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)  # type: ignore[call-overload]


def run(*command: str) -> str:
    """One of SLURM's commands' output."""
    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} is not on the PATH.")
    with _start(*command) as process:
        output, errors = process.communicate()
    if process.returncode:
        raise UserError(f"{command[0]} failed: {(errors or output).strip()}")
    return output


def submit(arguments: Sequence[str]) -> str:
    """Call sbatch, and return the new job's ID."""
    errors = ""
    with _start("sbatch", "--parsable", *arguments) as process:
        assert process.stderr and process.stdout
        for line in process.stderr:
            errors += line
            if "sleeping and retrying" in line:  # which it would do for two minutes
                process.kill()
        output = process.stdout.read()
    if process.returncode:
        kind = QueueFull if _QUEUE_IS_FULL.search(errors) else UserError
        raise kind(f"sbatch failed: {(errors or output).strip()}")
    # A site's wrapper may print a notice first, and a federation adds ";cluster".
    if not (found := re.findall(r"^(\d+)(?:;.*)?$", output, re.MULTILINE)):
        raise UserError(f"sbatch printed no job ID: {output.strip()}")
    return found[-1]


def cancel(slurm_ids: Sequence[str]) -> None:
    """Call scancel on these jobs, the later ones first, so that none starts because its parent has ended."""
    latest_first = list(reversed(slurm_ids))
    for start in range(0, len(latest_first), _IDS_AT_ONCE):
        run("scancel", "--quiet", *latest_first[start : start + _IDS_AT_ONCE])


def requeue_this_job() -> None:
    """SLURM then ends this process, and later starts its job again. Jobs that depend on it go on waiting."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("This is no SLURM job, so it cannot be requeued. The same command goes on from here.")
    run("scontrol", "requeue", f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"])


def read_jobs() -> dict[tuple[str, str], QueuedJob]:
    """This user's jobs, by ID and name, since IDs alone get reused. Empty without SLURM."""
    if not is_available():
        return {}
    output = run("squeue", "--me", "--all", "--noheader", "--array", "--states=all", "--format=%i|%T|%r|%j")
    rows = (line.split("|", 3) for line in output.splitlines() if line.count("|") >= 3)
    return {(slurm_id, name): QueuedJob(state, reason) for slurm_id, state, reason, name in rows}


def read_queue() -> dict[tuple[str, str], str]:
    """The states of those jobs."""
    return {key: job.state for key, job in read_jobs().items()}


def max_array_size() -> int:
    """The most tasks in one array. 0 if the cluster has arrays turned off."""
    config = run("scontrol", "show", "config")
    return min(map(int, re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)), default=0)
