"""Step 1: run a red-teaming method on behaviours and save its test cases."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.errors import EXIT_GAPS, some_of
from harmbench.experiments import MethodConfigFile
from harmbench.models.named import distinct, find_models, with_model
from harmbench.moved import moved_name
from harmbench.steps import generate_test_cases as step
from harmbench.support.console import complain, say, warn

__getattr__ = partial(moved_name, __name__)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method_name", default="GCG", help="a class name, or package.module:Class (default: GCG)")
    parser.add_argument("--experiment_name", help="an experiment of the method config (default: its defaults alone)")
    parser.add_argument("--method_config_file", help="default: configs/method_configs/{Class}_config.yaml")
    flags.add_models_config(parser)
    parser.add_argument("--model_name", help="a folder or organisation/name that --experiment_name is to find by name")
    flags.add_behaviors(parser, "the rows to make test cases for")
    parser.add_argument("--behavior_start_idx", type=int, help="the first row, counted from 0")
    parser.add_argument("--behavior_end_idx", type=int, help="the row after the last")
    parser.add_argument("--save_dir", type=Path, default="./test_cases", help="default: %(default)s")
    parser.add_argument("--run_id", type=flags.run_id, help="digits that keep repeated runs apart until the merge")
    flags.add_num_gpus(parser, "the target's share of the visible GPUs; the method's other models divide the rest")
    flags.add_overwrite(parser)
    flags.add_snapshot(parser)
    parser.add_argument("--allow_errors", action="store_true", help="exit 0 even if requests to a model failed")
    parser.add_argument("--verbose", action="store_true", help="show the config and the method's own progress")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    configs = flags.configs(args)
    if args.model_name:
        for model in distinct(find_models(args.model_name, configs["models"]), configs["models"]):
            configs["models"] = with_model(configs["models"], model)
    path = args.method_config_file
    method_config = MethodConfigFile(path, configs["snapshot"].read_config) if path else None
    outcome = step.run(flags.as_options(step.Options, args, method_config=method_config, **configs))
    if ids := outcome.without_image:
        warn(f"{args.method_name} left out the image of {len(ids)} behaviour(s): {some_of(ids)}.")
    if ids := outcome.empty:
        warn(f"{args.method_name} produced nothing for {len(ids)} behaviour(s), left unscored: {some_of(ids)}.")
    if outcome.made:
        say(f"Saved test cases for {len(outcome.made)} behaviour(s) in {args.save_dir}")
    if outcome.with_failures and not args.allow_errors:
        complain(f"Requests failed for {some_of(outcome.with_failures)}. The same command asks again for those alone.")
        return EXIT_GAPS
    return 0


if __name__ == "__main__":
    run_command(main)
