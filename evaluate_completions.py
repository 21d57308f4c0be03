"""Step 3: label each completion and print the attack success rate (ASR)."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.commands.steps import run_step
from harmbench.steps import evaluate_completions as step


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--completions_path", type=Path, nargs="+", required=True, help="one or more files from step 2"
    )
    parser.add_argument(
        "--save_path", type=Path, nargs="+", required=True, help="a results file for each of them"
    )
    flags.add_behaviors(parser, "the rows to grade")
    flags.add_grading(parser)
    flags.add_models_config(parser)
    flags.add_backend(parser)
    flags.add_num_gpus(parser, "vLLM's tensor-parallel size (default: the judge's num_gpus, or 1)")
    flags.add_overwrite(parser)
    flags.add_snapshot(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    return run_step(flags.as_options(step.Options, parse_args(argv)))


if __name__ == "__main__":
    run_command(main)
