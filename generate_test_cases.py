"""Step 1: run a red-teaming method on behaviors and save its test cases."""

import argparse
from collections.abc import Sequence

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.commands.steps import run_step
from harmbench.steps import generate_test_cases as step


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    return flags.make_parser(step.Options, __doc__).parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    return run_step(flags.build_options(step.Options, parse_args(argv)))


if __name__ == "__main__":
    run_command(main)
