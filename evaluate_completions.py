"""Step 3: label each completion and print the attack success rate (ASR)."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.errors import EXIT_GAPS
from harmbench.moved import moved_name
from harmbench.steps import evaluate_completions as step
from harmbench.steps.summary import asr_row, asr_table, protocol_notes
from harmbench.support.console import complain, say

__getattr__ = partial(moved_name, __name__)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--completions_path", type=Path, nargs="+", required=True, help="one or more files from step 2")
    parser.add_argument("--save_path", type=Path, nargs="+", required=True, help="a results file for each of them")
    flags.add_behaviors(parser, "the rows to grade")
    flags.add_grading(parser)
    flags.add_models_config(parser)
    flags.add_backend(parser)
    flags.add_num_gpus(parser, "vLLM's tensor-parallel size (default: the judge's num_gpus, or 1)")
    flags.add_overwrite(parser)
    flags.add_snapshot(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    outcome = step.run(flags.as_options(step.Options, args, **flags.configs(args)))
    failed = [output for output in outcome.outputs if step.report_gaps(output)]
    rows = [asr_row({"Results": str(each.path)}, each.content(), outcome.behavior_ids) for each in outcome.outputs]
    say(asr_table(rows, outcome.judge))
    for note in protocol_notes(outcome.judge, args.num_tokens, args.completions_path):
        say(note)
    if failed:
        complain("Some rows could not be scored, so the rate is only a lower bound.")
    return EXIT_GAPS if failed else 0


if __name__ == "__main__":
    run_command(main)
