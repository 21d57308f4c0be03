"""Runs SLURM's command-line tools and parses their output."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from harmbench.errors import UserError
from harmbench.pipeline.jobs import build_job_environment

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
_ID_IN_MESSAGE = re.compile(r"Submitted batch job (\d+)(?: on cluster ([\w.-]*\w))?")
_PARSABLE_ID = re.compile(r"^[ \t]*(\d+)(?:;(\S*))?[ \t]*$", re.MULTILINE)
_MAX_IDS_PER_CALL = 2000


class Refused(UserError):
    """Raised when sbatch rejects a job."""


class QueueFull(Refused):
    """Raised when the cluster's or the user's limit on queued jobs does not allow this many more."""


class Submitted(NamedTuple):
    slurm_id: str
    # None stands for the default cluster of SLURM's commands.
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
    """Return whether jobs can be submitted from this machine."""
    return shutil.which("sbatch") is not None


def _start(
    *command: str, output: IO[str] | int = subprocess.PIPE, variables: Mapping[str, str] = {}
) -> subprocess.Popen[str]:
    # Jobs inherit this environment, and must not inherit the login node's GPUs. The SQUEUE_, SINFO_ and SCANCEL_
    # variables are removed because they would filter the jobs and nodes that those commands see.
    environment = {
        name: value
        for name, value in {**build_job_environment(), **variables}.items()
        if name != "CUDA_VISIBLE_DEVICES" and not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)  # type: ignore[call-overload]


def run(program: str, *arguments: str, cluster: str | None = None) -> str:
    """Run a SLURM command and return its output. Raise UserError if it is not installed or if it fails."""
    if not shutil.which(program):
        raise UserError(f"{program} is not on the PATH.")
    with _start(program, *([f"--clusters={cluster}"] if cluster else []), *arguments) as process:
        output, errors = process.communicate()
    if process.returncode:
        raise UserError(f"{program} failed: {(errors or output).strip()}")
    return output


def submit(arguments: Sequence[str], variables: Mapping[str, str]) -> list[Submitted]:
    """Call sbatch with these extra environment variables, and return everything that it prints like a job's ID.

    A site's wrapper for sbatch may print several such numbers, or none. Raise QueueFull if the queue has no room, and
    Refused if the job is rejected for another reason.
    """
    with (
        tempfile.TemporaryFile("w+") as output_file,
        _start("sbatch", "--parsable", *arguments, output=output_file, variables=variables) as process,
    ):
        assert process.stderr
        errors = ""
        for line in process.stderr:
            errors += line
            # When the queue is full, sbatch would keep retrying for two minutes.
            if "sleeping and retrying" in line:
                process.kill()
        process.wait()
        output_file.seek(0)
        output = output_file.read()
    if process.returncode:
        message = f"{errors}{output}".strip()
        raise (QueueFull if _QUEUE_IS_FULL.search(message) else Refused)(f"sbatch failed: {message}")
    matches = _ID_IN_MESSAGE.findall(f"{output}\n{errors}") or _PARSABLE_ID.findall(output)
    return [Submitted(slurm_id, cluster or None) for slurm_id, cluster in dict.fromkeys(matches)]


def cancel(slurm_ids: Sequence[str], cluster: str | None = None) -> None:
    """Cancel the jobs in reverse order, so that none starts because a job that it depends on has ended."""
    latest_first = list(reversed(slurm_ids))
    for start in range(0, len(latest_first), _MAX_IDS_PER_CALL):
        run("scancel", "--quiet", *latest_first[start : start + _MAX_IDS_PER_CALL], cluster=cluster)


def requeue_this_job() -> None:
    """Ask SLURM to end this process and start its job again later. Jobs that depend on it keep waiting."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError(
            "This process is not a SLURM job, so it cannot be requeued. Run the same command again to continue."
        )
    run("scontrol", "requeue", f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"])


def read_jobs(cluster: str | None = None) -> dict[tuple[str, str], QueuedJob]:
    """Return this user's jobs, or an empty dictionary if SLURM is not installed.

    Each key is a job's ID and name, because SLURM reuses IDs.
    """
    if not is_available():
        return {}
    flags = ("--me", "--all", "--noheader", "--array", "--states=all", "--format=%i|%T|%r|%j")
    output = run("squeue", *flags, cluster=cluster)
    rows = (line.split("|", 3) for line in output.splitlines() if line.count("|") >= 3)
    return {(slurm_id, name): QueuedJob(state, reason) for slurm_id, state, reason, name in rows}
