"""Runs a job's process. Ray's workers are sent this module by value, so it imports nothing of ours."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path
from typing import Any

# Kills the job's process group when its input closes, which happens however the worker ends. It leaves
# the worker's own process tree, so that Ray's clean-up does not kill it first.
_WATCHDOG = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$0") &'
_SECONDS_TO_END = 5


def run_watched(command: list[str], **options: Any) -> int:
    """Run a command and return its exit status. Neither it nor anything that it starts outlives this call."""
    job = subprocess.Popen(command, start_new_session=True, **options)
    with subprocess.Popen(
        ["sh", "-c", _WATCHDOG, str(job.pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        try:
            return job.wait()
        except KeyboardInterrupt:
            # It gets a moment to save, before the watchdog ends it.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(job.pid, signal.SIGTERM)
                job.wait(_SECONDS_TO_END)
            raise


def run_job(command: list[str], environment: dict[str, str], folder: str, log_path: str, num_gpus: int) -> int:
    """Run a command with its output in a log, and return its exit status."""
    # Ray leaves the variable alone for a task with no GPUs, which could then see all of them.
    environment = environment | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "") if num_gpus else ""}
    Path(log_path).parent.mkdir(parents=True, exist_ok=True)
    with open(log_path, "a") as log:
        return run_watched(command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
