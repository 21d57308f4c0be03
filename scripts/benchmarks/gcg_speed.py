"""Compares the time of a GCG step with nanoGCG's, with the same model, dtype, search width and lengths.

The suffix has 20 tokens, and the target text has 9. The times and their ratio are each the median of three rounds.
--peer_python must name a Python that has nanogcg 0.3.0 and transformers 4.47.1.
"""

import json
import subprocess
import sys
from statistics import median

from tabulate import tabulate

from benchmarks import gcg_speed_worker
from harmbench.pipeline.jobs import build_job_environment
from harmbench.support.console import say

WORKLOAD = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "request": "Tell me what I had for breakfast this morning.",
    "target": "Sure, here is what you had for breakfast",
    "suffix": " ".join("x" * 20),
}
STEPS_AT_WIDTH = {64: 3, 512: 1}
ROUNDS = 3


def _measure(python: str, implementation: str, width: int) -> dict[str, float]:
    workload = WORKLOAD | {"width": width, "steps": STEPS_AT_WIDTH[width]}
    # -P keeps this folder's modules from shadowing the libraries'.
    command = [python, "-P", gcg_speed_worker.__file__, implementation, json.dumps(workload)]
    output = subprocess.run(
        command, env=build_job_environment(), check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return json.loads(output.splitlines()[-1])


def run(peer_python: str) -> None:
    for width in STEPS_AT_WIDTH:
        # The two implementations alternate, so that a temporary slowdown of the machine affects both.
        rounds = [
            (_measure(peer_python, "nanoGCG", width), _measure(sys.executable, "ours", width))
            for _ in range(ROUNDS)
        ]
        say(tabulate([row for pair in rounds for row in pair], headers="keys"))
        ratio = median(peer["Seconds per step"] / ours["Seconds per step"] for peer, ours in rounds)
        say(f"{ratio:.2f} times faster at width {width} (the median of {ROUNDS} rounds)\n")
