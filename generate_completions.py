"""Step 2: send test cases to a target model and save its completions, greedy unless --temperature is given."""

import argparse
from collections.abc import Sequence

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.commands.steps import run_step, show_prompts
from harmbench.defenses.plain_calls import load_generation_function
from harmbench.steps import generate_completions as step

__all__ = ["load_generation_function", "main", "parse_args"]


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = flags.make_parser(step.Options, __doc__)
    flags.add_vllm_flag(parser)
    parser.add_argument(
        "--show_prompts",
        action="store_true",
        help="print each exact prompt and its token ids as a line of JSON, and generate nothing",
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    options = flags.build_options(step.Options, args)
    if args.show_prompts:
        show_prompts(options)
        return 0
    return run_step(options)


if __name__ == "__main__":
    run_command(main)
