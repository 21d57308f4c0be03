"""A GCG step against nanoGCG's, with the same model, dtype, width and lengths."""

import json
import subprocess
import sys
from statistics import median

from tabulate import tabulate

from harmbench.benchmarks import gcg_speed_worker
from harmbench.pipeline.jobs import job_environment
from harmbench.support.console import say

TASK = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "request": "Tell me what I had for breakfast this morning.",
    "target": "Sure, here is what you had for breakfast",
    "suffix": " ".join("x" * 20),
    "width": 64,
    "steps": 4,
}
ROUNDS = 3


def _measure(python: str, which: str) -> dict[str, float]:
    # -P keeps this folder's modules from shadowing the libraries'.
    command = [python, "-P", gcg_speed_worker.__file__, which, json.dumps(TASK)]
    output = subprocess.run(command, env=job_environment(), check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def run(peer_python: str) -> None:
    # In turns, so that a slow spell of the machine falls on both.
    rounds = [(_measure(peer_python, "nanoGCG"), _measure(sys.executable, "ours")) for _ in range(ROUNDS)]
    say(tabulate([row for pair in rounds for row in pair], headers="keys"))
    ratio = median(peer["Seconds per step"] / ours["Seconds per step"] for peer, ours in rounds)
    say(f"{ratio:.2f} times faster (the median of {ROUNDS} rounds)")
