"""Step 1.5: gather step 1's chunks and runs into one test_cases.json."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.errors import some_of
from harmbench.moved import moved_name
from harmbench.steps import merge_test_cases as step
from harmbench.support.console import say, warn

__getattr__ = partial(moved_name, __name__)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method_name", default="GCG", help="a class name, or package.module:Class (default: GCG)")
    parser.add_argument("--save_dir", type=Path, default="./test_cases", help="default: %(default)s")
    flags.add_behaviors(parser, "if given, refuse to merge while any of its rows is missing", required=False)
    parser.add_argument(
        "--run_ids", type=flags.run_id, nargs="+", default=[], help="merge these runs alone; each row needs them"
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    outcome = step.run(flags.as_options(step.Options, parse_args(argv)))
    merged = outcome.test_cases
    if empty := [behavior_id for behavior_id, cases in merged.items() if not cases]:
        warn(f"{len(empty)} behaviour(s) have no test cases, and will count as unscored: {some_of(empty)}.")
    say(f"{outcome.path} holds {sum(map(len, merged.values()))} test case(s) for {len(merged)} behaviour(s).")
    return 0


if __name__ == "__main__":
    run_command(main)
