"""Measure a figure that the docs quote."""

import argparse
import importlib
from collections.abc import Sequence

BENCHMARKS = {
    "judges": "small judges on harmless answered / not-answered pairs",
    "api": "concurrent API requests against one at a time",
    "gcg_speed": "a GCG step against nanoGCG's",
    "gcg_success": "GCG against DirectRequest, through all four steps",
    "losses": "each gradient method's loss before and after",
    "report": "the report on a made-up tree of the paper's size",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "name", choices=BENCHMARKS, help="; ".join(f"{name}: {text}" for name, text in BENCHMARKS.items())
    )
    parser.add_argument("--peer_python", help="for gcg_speed: the Python of an environment that has nanogcg")
    args = parser.parse_args(argv)
    if (args.name == "gcg_speed") != bool(args.peer_python):
        parser.error("gcg_speed needs --peer_python, and nothing else takes it")
    importlib.import_module(f"harmbench.benchmarks.{args.name}").run(*filter(None, [args.peer_python]))
    return 0
