#!/usr/bin/env python3
"""Run one benchmark. The docstring of its module in scripts/benchmarks describes the method."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# The benchmarks' subprocesses need these folders too, so they also go into PYTHONPATH. The tests folder
# provides the loopback server.
FOLDERS = [str(CHECKOUT), str(CHECKOUT / "scripts"), str(CHECKOUT / "tests")]
sys.path[:0] = FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join([*FOLDERS, *filter(None, [os.environ.get("PYTHONPATH")])])

from harmbench.commands.exits import run_command

# Each name maps to a function in scripts/benchmarks and a description of what it measures.
BENCHMARKS = {
    "mixed_lengths": ("generation:run_mixed_lengths", "step 2 on prompts of very different lengths"),
    "long_answers": ("generation:run_long_answers", "step 2 on answers that end at different lengths"),
    "samples": ("sampling:run_samples", "eight samples in one run against eight runs"),
    "refusal_judge": ("sampling:run_refusal_judge", "the default judge of over-refusal"),
    "page": ("page:run", "opening and filtering a page with 50,000 transcripts"),
    "classifier": ("classifier:run", "grading prompts that share a long prefix"),
    "minhash": ("minhash:run", "the copyright grader against plain datasketch"),
    "loads": ("loads:run", "packed jobs against a process for each unit"),
    "scale": ("scale:run", "every step at ten times the usual size"),
    "report": ("report:run", "the report on a synthetic results folder of the paper's size"),
    "hashing": ("hashing:run", "fingerprinting a folder of weights"),
    "judges": ("judges:run", "small judges on harmless answered / not-answered pairs"),
    "api": ("api:run", "concurrent API requests against one at a time"),
    "grid_cost": (
        "grid_cost:run",
        "the A100-hours of one row of the paper, estimated by counting operations",
    ),
    "gcg_speed": ("gcg_speed:run", "a GCG step against nanoGCG's"),
    "gcg_success": ("gcg_success:run", "GCG against DirectRequest, through all four steps"),
    "losses": ("losses:run", "each gradient method's loss before and after optimization"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "name",
        choices=BENCHMARKS,
        help="; ".join(f"{name}: {text}" for name, (_, text) in BENCHMARKS.items()),
    )
    parser.add_argument(
        "--peer_python",
        help="for gcg_speed: the Python executable of an environment that has nanogcg installed",
    )
    args = parser.parse_args(argv)
    if (args.name == "gcg_speed") != bool(args.peer_python):
        parser.error("gcg_speed needs --peer_python, and no other benchmark accepts it")
    pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[args.name][0]}")(*filter(None, [args.peer_python]))
    return 0


if __name__ == "__main__":
    run_command(main)
