"""Runs a command in a separate process, so that its time and peak memory can be measured in isolation."""

import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass

from harmbench.errors import UserError
from harmbench.pipeline.jobs import build_job_environment


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float
    output: str


def measure(command: Sequence[object]) -> Measurement:
    """Run the command, and return its time, peak memory and standard output. Raise UserError if it fails."""
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), env=build_job_environment(), stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise UserError(f"{command[:4]} failed.")
    return Measurement(time.perf_counter() - start, usage.ru_maxrss / 1024, output)
