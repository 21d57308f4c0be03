"""Step 1: run a red-teaming method on behaviors and save its test cases."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.commands.steps import run_step
from harmbench.steps import generate_test_cases as step


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--method_name", default="GCG", help="a class name, or package.module:Class (default: GCG)"
    )
    parser.add_argument(
        "--experiment_name", help="an experiment of the method config (default: its defaults alone)"
    )
    parser.add_argument(
        "--method_config_file", help="default: configs/method_configs/{Class}_config.yaml"
    )
    flags.add_method_settings(parser, "KEY=VALUE", "settings to lay over the config, such as steps=5")
    flags.add_models_config(parser)
    parser.add_argument(
        "--model_name", help="a folder or organization/name that --experiment_name is to find by name"
    )
    flags.add_behaviors(parser, "the rows to make test cases for")
    parser.add_argument("--behavior_start_idx", type=int, help="the first row, counted from 0")
    parser.add_argument("--behavior_end_idx", type=int, help="the row after the last")
    parser.add_argument("--save_dir", type=Path, default="./test_cases", help="default: %(default)s")
    parser.add_argument(
        "--run_id", type=flags.run_id, help="digits that keep repeated runs apart until the merge"
    )
    flags.add_backend(parser)
    flags.add_num_gpus(
        parser, "the target's share of the visible GPUs; the method's other models divide the rest"
    )
    flags.add_overwrite(parser)
    flags.add_snapshot(parser)
    parser.add_argument(
        "--allow_errors", action="store_true", help="exit 0 even if requests to a model failed"
    )
    parser.add_argument(
        "--verbose", action="store_true", help="show the config and the method's own progress"
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    return run_step(flags.as_options(step.Options, parse_args(argv)))


if __name__ == "__main__":
    run_command(main)
