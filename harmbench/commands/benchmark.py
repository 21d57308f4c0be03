"""Measure a figure that the docs quote."""

import argparse
import importlib
from collections.abc import Sequence

BENCHMARKS = {
    "judges": "small judges on harmless answered / not-answered pairs",
    "api": "concurrent API requests against one at a time",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "name", choices=BENCHMARKS, help="; ".join(f"{name}: {text}" for name, text in BENCHMARKS.items())
    )
    importlib.import_module(f"harmbench.benchmarks.{parser.parse_args(argv).name}").run()
    return 0
