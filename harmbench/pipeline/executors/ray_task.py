"""What a Ray worker does with a job. It is sent by value, so it imports nothing of ours."""

import os
import subprocess
from pathlib import Path

# Kills the job's process group when its input closes, which happens however the worker ends. It leaves
# the worker's own process tree, so that Ray's clean-up does not kill it first.
_WATCHDOG = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$0") &'


def run_job(command: list[str], environment: dict[str, str], folder: str, log_path: str, num_gpus: int) -> int:
    """Run a command with its output in a log, and return its exit status."""
    # Ray leaves the variable alone for a task with no GPUs, which could then see all of them.
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "") if num_gpus else ""
    Path(log_path).parent.mkdir(parents=True, exist_ok=True)
    with open(log_path, "a") as log:
        job = subprocess.Popen(
            command,
            env=environment | {"CUDA_VISIBLE_DEVICES": devices},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    with subprocess.Popen(
        ["sh", "-c", _WATCHDOG, str(job.pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        return job.wait()
