"""Runs a check in a process of its own, so that a crash or a hang costs one line, and no GPU stays taken."""

import json
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from harmbench.doctor import Skipped
from harmbench.errors import UserError
from harmbench.pipeline.executors.ray_task import watched
from harmbench.pipeline.jobs import job_environment
from harmbench.pipeline.units import python_command

_MOST_SECONDS = 300


def run_apart(function: Callable[..., str], *arguments: str, log_path: Path) -> str:
    """Returns or raises as the function does. All its output goes to the log."""
    result_path = log_path.with_suffix(".json")
    command = [
        *python_command(__name__),
        str(result_path),
        f"{function.__module__}:{function.__name__}",
        *arguments,
    ]
    environment = job_environment() | {"HF_HUB_OFFLINE": "1"}
    try:
        with (
            log_path.open("w") as log,
            watched(command, env=environment, stdout=log, stderr=log) as process,
        ):
            status = process.wait(_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise UserError(f"It hung for {_MOST_SECONDS} s.") from None
    if not result_path.exists():
        last_words = log_path.read_text(errors="replace").strip().splitlines()[-1:]
        raise UserError(f"It crashed with status {status}: {''.join(last_words)[:300]}")
    result = json.loads(result_path.read_text())
    if result["raised"]:
        raise (Skipped if result["raised"] == Skipped.__name__ else UserError)(result["text"])
    return result["text"]


def _serve(result_path: str, function: str, *arguments: str) -> None:
    try:
        result = {"raised": "", "text": pkgutil.resolve_name(function)(*arguments)}
    except (Skipped, UserError) as error:
        result = {"raised": type(error).__name__, "text": str(error)}
    Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
