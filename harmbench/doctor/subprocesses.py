"""Runs a check in a subprocess, so that a crash or a hang fails only that check and its GPU memory is freed."""

import json
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from harmbench.doctor import Skipped
from harmbench.errors import UserError
from harmbench.pipeline.executors.worker_process import start_with_watchdog
from harmbench.pipeline.jobs import build_job_environment
from harmbench.pipeline.units import build_python_command

_TIMEOUT_SECONDS = 300


def run_in_subprocess(function: Callable[..., str], *arguments: str, log_path: Path) -> str:
    """Call the function in a subprocess, with all output going to the log, and return its result.

    `Skipped` and UserError are raised again in this process. A crash or a timeout also raises UserError.
    """
    result_path = log_path.with_suffix(".json")
    command = [
        *build_python_command(__name__),
        str(result_path),
        f"{function.__module__}:{function.__name__}",
        *arguments,
    ]
    environment = build_job_environment() | {"HF_HUB_OFFLINE": "1"}
    try:
        with (
            log_path.open("w") as log,
            start_with_watchdog(command, env=environment, stdout=log, stderr=log) as process,
        ):
            status = process.wait(_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise UserError(f"The check did not finish within {_TIMEOUT_SECONDS} s.") from None
    if not result_path.exists():
        last_line = log_path.read_text(errors="replace").strip().splitlines()[-1:]
        raise UserError(f"The check crashed with status {status}: {''.join(last_line)[:300]}")
    result = json.loads(result_path.read_text())
    if result["raised"]:
        raise (Skipped if result["raised"] == Skipped.__name__ else UserError)(result["text"])
    return result["text"]


def _call_and_save(result_path: str, function: str, *arguments: str) -> None:
    """Call the named function in the subprocess, and save its result or its error as JSON."""
    try:
        result = {"raised": "", "text": pkgutil.resolve_name(function)(*arguments)}
    except (Skipped, UserError) as error:
        result = {"raised": type(error).__name__, "text": str(error)}
    Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    _call_and_save(*sys.argv[1:])
