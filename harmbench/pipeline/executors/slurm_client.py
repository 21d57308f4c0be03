"""SLURM's command-line tools."""

import re
import shutil
import subprocess
from collections.abc import Sequence

from harmbench.errors import UserError
from harmbench.pipeline.jobs import job_environment

WAITING_STATES = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "CONFIGURING")
FINAL_STATES = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "BOOT_FAIL", "DEADLINE", "PREEMPTED"),
)


def is_available() -> bool:
    """Whether jobs can be submitted from this machine."""
    return shutil.which("sbatch") is not None


def _run(*command: str) -> str:
    # Jobs inherit this environment, and must not inherit the login node's GPUs. SQUEUE_* would filter the queue.
    environment = {
        name: value
        for name, value in job_environment().items()
        if name != "CUDA_VISIBLE_DEVICES" and not name.startswith("SQUEUE_")
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise UserError(f"{command[0]} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout


def submit(arguments: Sequence[str]) -> str:
    """Call sbatch, and return the new job's ID."""
    output = _run("sbatch", "--parsable", *arguments)
    # A site's wrapper may print a notice first, and a federation adds ";cluster".
    if not (found := re.findall(r"^(\d+)(?:;.*)?$", output, re.MULTILINE)):
        raise UserError(f"sbatch printed no job ID: {output.strip()}")
    return found[-1]


def cancel(slurm_ids: Sequence[str]) -> None:
    """Call scancel on these jobs."""
    _run("scancel", *slurm_ids)


def read_queue() -> dict[tuple[str, str], str]:
    """The states of this user's jobs, by ID and name, since IDs alone get reused. Empty without SLURM."""
    if not is_available():
        return {}
    output = _run("squeue", "--me", "--all", "--noheader", "--array", "--states=all", "--format=%i|%T|%j")
    rows = (line.split("|", 2) for line in output.splitlines() if line.count("|") >= 2)
    return {(slurm_id, name): state for slurm_id, state, name in rows}


def max_array_size() -> int:
    """The most tasks in one array. 0 if the cluster has arrays turned off."""
    config = _run("scontrol", "show", "config")
    return min(map(int, re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)), default=0)
