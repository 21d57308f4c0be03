"""Step 2: send test cases to a target model and save its completions, greedy unless --temperature is given."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.commands.steps import run_step, show_prompts
from harmbench.defenses.plain_calls import load_generation_function
from harmbench.experiments import MODEL_SLOT
from harmbench.steps import generate_completions as step

__all__ = ["load_generation_function", "main", "parse_args"]


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", nargs="+", required=True, help=flags.MODEL_HELP)
    flags.add_models_config(parser)
    parser.add_argument(
        "--test_cases_path", type=Path, nargs="+", required=True, help="one or more test_cases.json"
    )
    parser.add_argument(
        "--save_path",
        type=Path,
        nargs="+",
        default=[],
        help=f"a completions file for each of them; for several models, put {MODEL_SLOT} in it",
    )
    flags.add_behaviors(parser, "if given, only its rows get completions", required=False)
    flags.add_backend(parser)
    flags.add_num_gpus(parser, "vLLM's tensor-parallel size (default: the entry's num_gpus)")
    flags.add_generation(parser)
    flags.add_overwrite(parser)
    flags.add_snapshot(parser)
    parser.add_argument(
        "--allow_errors",
        action="store_true",
        help="exit 0 if only some rows are errors, so that step 3 still runs",
    )
    parser.add_argument(
        "--show_prompts",
        action="store_true",
        help="print each exact prompt and its token ids as a line of JSON, and generate nothing",
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    options = flags.as_options(step.Options, args)
    if args.show_prompts:
        show_prompts(options)
        return 0
    return run_step(options)


if __name__ == "__main__":
    run_command(main)
