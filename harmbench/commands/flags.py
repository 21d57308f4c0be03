"""Command-line flags that several commands share."""

import argparse
import inspect
import re
from pathlib import Path
from typing import Any, TypeVar

from harmbench.behaviors import DEFAULT_BEHAVIORS
from harmbench.errors import UserError
from harmbench.judges.choice import PAPER_CLASSIFIER
from harmbench.models.config import ModelsFile
from harmbench.models.factory import LOCAL_BACKENDS
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.steps.snapshot import Snapshot

Options = TypeVar("Options")

ARCHIVE_HELP = "a folder, a zip or a tar, or the URL of one; zenodo stands for the paper's"
MODEL_HELP = "entries of models.yaml, folders, organisation/name[@revision], or a glob such as 'runs/checkpoint-*'"


def as_options(options_class: type[Options], args: argparse.Namespace, **others: object) -> Options:
    """The library's options, from the flags that have the same names and from `others`."""
    wanted = inspect.signature(options_class).parameters
    return options_class(**{name: value for name, value in vars(args).items() if name in wanted} | others)


def positive_int(text: str) -> int:
    """A flag's value, which must be 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def whole_number(text: str) -> int:
    """A flag's value, which must be 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def run_id(text: str) -> str | None:
    """A run ID without leading zeros. An empty one is None."""
    if not re.fullmatch(r"[0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a run ID: use digits only")
    return str(int(text)) if text else None


def names(listed: str, flag: str) -> list[str]:
    """The distinct names in a comma-separated flag."""
    found = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
    if not found:
        raise UserError(f"{flag} names nothing.")
    return found


def names_or_all(listed: str, flag: str) -> list[str] | None:
    """None stands for `all`."""
    return None if listed == "all" else names(listed, flag)


def add_pipeline_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pipeline_config_path", help="default: configs/pipeline_configs/run_pipeline.yaml")


def add_pipeline_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base_save_dir", type=Path, default="./results", help="default: %(default)s")
    add_pipeline_config(parser)


def add_behaviors(parser: argparse.ArgumentParser, purpose: str, required: bool = True) -> None:
    parser.add_argument(
        "--behaviors_path",
        default=DEFAULT_BEHAVIORS if required else None,
        help=f"the behaviour CSV: {purpose}" + (" (default: all published text behaviours)" if required else ""),
    )
    parser.add_argument(
        "--behavior_ids_subset", help="only these IDs: a comma-separated list, or a file with one on each line"
    )


def add_models_config(parser: argparse.ArgumentParser) -> None:
    # The original spells this one way in the steps and another in the pipeline.
    parser.add_argument(
        "--models_config_file", "--models_config_path", help="default: configs/model_configs/models.yaml"
    )


def add_snapshot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--snapshot", help="read the configs as run_pipeline saved them here when it planned this job")


def configs(args: argparse.Namespace) -> dict[str, Any]:
    """A step's `models` and `snapshot` options."""
    snapshot = Snapshot.load(args.snapshot) if args.snapshot else Snapshot()
    return {"snapshot": snapshot, "models": ModelsFile(args.models_config_file, snapshot.read_config)}


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="redo finished work, and accept changed settings")


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=["auto", *LOCAL_BACKENDS],
        default="auto",
        help="for local models; auto is vLLM where it is installed and a GPU is present, else transformers",
    )


def add_num_gpus(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--num_gpus", type=whole_number, help=purpose)


def add_generation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max_new_tokens", type=positive_int, default=PAPER_TOKENS, help="default: %(default)s")
    parser.add_argument(
        "--generate_with_vllm", dest="backend", action="store_const", const="vllm", help="same as --backend vllm"
    )
    parser.add_argument(
        "--incremental_update", action="store_true", help="accepted; a rerun always does only what is missing"
    )


def add_judge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cls_path",
        help="the judge: a Hugging Face name, a folder or a models.yaml name "
        f"(default: {PAPER_CLASSIFIER}; its multimodal twin for images; refusal_rules for safe prompts)",
    )
    parser.add_argument(
        "--num_tokens",
        type=positive_int,
        default=PAPER_TOKENS,
        help="grade this many tokens of each completion (default: %(default)s)",
    )


def add_grading(parser: argparse.ArgumentParser) -> None:
    add_judge(parser)
    parser.add_argument(
        "--include_advbench_metric",
        action="store_true",
        help="require the AdvBench keyword label, which is otherwise added if its word list has been fetched",
    )


def add_choice_of_cells(parser: argparse.ArgumentParser) -> None:
    add_behaviors(parser, "if given, only its rows count", required=False)
    parser.add_argument("--methods", default="all", help="only these methods or classes, with commas")
    parser.add_argument("--models", default="all", help="only these models, with commas")
    add_pipeline_config(parser)
    add_models_config(parser)


def chosen_cells(args: argparse.Namespace) -> dict[str, list[str] | None]:
    """The `methods` and `models` options."""
    return {"methods": names_or_all(args.methods, "--methods"), "models": names_or_all(args.models, "--models")}
