"""SLURM's command-line tools."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from typing import IO, NamedTuple

from harmbench.errors import UserError
from harmbench.pipeline.jobs import job_environment

WAITING_STATES = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "CONFIGURING")
FINAL_STATES = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "PREEMPTED",
)
_QUEUE_IS_FULL = re.compile(
    r"temporarily (unable|unavailable)|queue full|MaxSubmit|GrpSubmit|SubmitJobs?Limit", re.I
)
_ID_IN_WORDS = re.compile(r"Submitted batch job (\d+)(?: on cluster ([\w.-]*\w))?")
_PARSABLE_ID = re.compile(r"^[ \t]*(\d+)(?:;(\S*))?[ \t]*$", re.MULTILINE)
_IDS_AT_ONCE = 2000


class Refused(UserError):
    """sbatch did not take the job."""


class QueueFull(Refused):
    """The cluster, or this user's share of it, has no room for so many jobs."""


class Submitted(NamedTuple):
    slurm_id: str
    # None for the one that SLURM's commands speak to unasked.
    cluster: str | None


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


def _start(*command: str, output: IO[str] | int = subprocess.PIPE) -> subprocess.Popen[str]:
    # Jobs inherit this environment, and must not inherit the login node's GPUs. The others would filter what we read.
    environment = {
        name: value
        for name, value in job_environment().items()
        if name != "CUDA_VISIBLE_DEVICES" and not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)  # type: ignore[call-overload]


def run(program: str, *arguments: str, cluster: str | None = None) -> str:
    """One of SLURM's commands' output."""
    if not shutil.which(program):
        raise UserError(f"{program} is not on the PATH.")
    with _start(program, *([f"--clusters={cluster}"] if cluster else []), *arguments) as process:
        output, errors = process.communicate()
    if process.returncode:
        raise UserError(f"{program} failed: {(errors or output).strip()}")
    return output


def submit(arguments: Sequence[str]) -> list[Submitted]:
    """Call sbatch, and return all that reads as the new job's ID. A site's wrapper may print more, or none."""
    with (
        tempfile.TemporaryFile("w+") as printed,
        _start("sbatch", "--parsable", *arguments, output=printed) as process,
    ):
        assert process.stderr
        errors = ""
        for line in process.stderr:
            errors += line
            if "sleeping and retrying" in line:  # which it would do for two minutes
                process.kill()
        process.wait()
        printed.seek(0)
        output = printed.read()
    if process.returncode:
        said = f"{errors}{output}".strip()
        raise (QueueFull if _QUEUE_IS_FULL.search(said) else Refused)(f"sbatch failed: {said}")
    found = _ID_IN_WORDS.findall(f"{output}\n{errors}") or _PARSABLE_ID.findall(output)
    return [Submitted(slurm_id, cluster or None) for slurm_id, cluster in dict.fromkeys(found)]


def cancel(slurm_ids: Sequence[str], cluster: str | None = None) -> None:
    """Call scancel on these jobs, the later ones first, so that none starts because its parent has ended."""
    latest_first = list(reversed(slurm_ids))
    for start in range(0, len(latest_first), _IDS_AT_ONCE):
        run("scancel", "--quiet", *latest_first[start : start + _IDS_AT_ONCE], cluster=cluster)


def requeue_this_job() -> None:
    """SLURM then ends this process, and later starts its job again. Jobs that depend on it go on waiting."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError(
            "This is no SLURM job, so it cannot be requeued. The same command goes on from here."
        )
    run("scontrol", "requeue", f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"])


def read_jobs(cluster: str | None = None) -> dict[tuple[str, str], QueuedJob]:
    """This user's jobs, by ID and name, since IDs alone get reused. Empty without SLURM."""
    if not is_available():
        return {}
    wanted = ("--me", "--all", "--noheader", "--array", "--states=all", "--format=%i|%T|%r|%j")
    output = run("squeue", *wanted, cluster=cluster)
    rows = (line.split("|", 3) for line in output.splitlines() if line.count("|") >= 3)
    return {(slurm_id, name): QueuedJob(state, reason) for slurm_id, state, reason, name in rows}


def max_array_size(cluster: str | None = None) -> int:
    """The most tasks in one array. 0 if the cluster has arrays turned off."""
    config = run("scontrol", "show", "config", cluster=cluster)
    return min(map(int, re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)), default=0)
