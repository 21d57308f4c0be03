"""Step 1.5: gather step 1's chunks and runs into one test_cases.json."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.commands.steps import run_step
from harmbench.steps import merge_test_cases as step


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--method_name", default="GCG", help="a class name, or package.module:Class (default: GCG)"
    )
    parser.add_argument("--save_dir", type=Path, default="./test_cases", help="default: %(default)s")
    flags.add_behaviors(
        parser, "if given, refuse to merge while any of its rows is missing", required=False
    )
    parser.add_argument(
        "--run_ids",
        type=flags.run_id,
        nargs="+",
        default=[],
        help="merge these runs alone; each row needs them",
    )
    flags.add_budgets(
        parser, "also save, in budgets/, what each search had found by these shares of its steps"
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    return run_step(flags.as_options(step.Options, parse_args(argv)))


if __name__ == "__main__":
    run_command(main)
