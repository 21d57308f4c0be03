"""Runs work in a process of its own, so that its time and peak memory are its own."""

import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass

from harmbench.errors import UserError
from harmbench.pipeline.jobs import job_environment


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_megabytes: float
    output: str


def measure(command: Sequence[object]) -> Measured:
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), env=job_environment(), stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise UserError(f"{command[:4]} failed.")
    return Measured(time.perf_counter() - start, usage.ru_maxrss / 1024, output)
