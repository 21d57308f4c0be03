"""Command-line flags that several commands share."""

import argparse
import inspect
import re
from pathlib import Path
from typing import TypeVar, get_origin

from harmbench.assets.named_sets import SET_NAMES, behaviors_file
from harmbench.behaviors import DEFAULT_BEHAVIORS
from harmbench.errors import UserError
from harmbench.judges.choice import PAPER_CLASSIFIER
from harmbench.models.factory import LOCAL_BACKENDS
from harmbench.runs.layout import PAPER_TOKENS

Options = TypeVar("Options")

ARCHIVE_HELP = "a folder, a zip or a tar, or the URL of one; zenodo stands for the paper's"
BEHAVIORS_HELP = f"a CSV, JSONL or text file of behaviors, or one of {', '.join(SET_NAMES)}"
MODEL_HELP = "entries of models.yaml, folders, organization/name[@revision], or a glob such as 'runs/checkpoint-*'"


def as_options(options_class: type[Options], args: argparse.Namespace, **others: object) -> Options:
    """The library's options, from the flags that have the same names and from `others`."""
    wanted = inspect.signature(options_class).parameters
    given = {name: value for name, value in vars(args).items() if name in wanted}
    for name, value in given.items():
        if get_origin(wanted[name].annotation) is tuple:
            given[name] = tuple(value)
    return options_class(**given | others)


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
    parser.add_argument(
        "--pipeline_config_path", help="default: configs/pipeline_configs/run_pipeline.yaml"
    )


def add_pipeline_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base_save_dir", type=Path, default="./results", help="default: %(default)s")
    add_pipeline_config(parser)


def add_behaviors(parser: argparse.ArgumentParser, purpose: str, required: bool = True) -> None:
    parser.add_argument(
        "--behaviors_path",
        default=DEFAULT_BEHAVIORS if required else None,
        type=behaviors_file,
        help=f"{BEHAVIORS_HELP}: {purpose}"
        + (" (default: all published text behaviors)" if required else ""),
    )
    parser.add_argument(
        "--behavior_ids_subset",
        help="only these IDs: a comma-separated list, or a file with one on each line",
    )


def add_models_config(parser: argparse.ArgumentParser) -> None:
    # The original spells this one way in the steps and another in the pipeline.
    parser.add_argument(
        "--models_config_file", "--models_config_path", help="default: configs/model_configs/models.yaml"
    )


def add_method_settings(parser: argparse.ArgumentParser, form: str, purpose: str) -> None:
    parser.add_argument(
        "--method_settings", nargs="+", action="extend", default=[], metavar=form, help=purpose
    )


class _Shares(argparse.Action):
    """Takes them with commas or with spaces."""

    def __call__(
        self, _: object, namespace: argparse.Namespace, words: object, flag: str | None = None
    ) -> None:
        listed = ",".join(words if isinstance(words, list) else ())
        try:
            shares = {float(word) for word in listed.split(",")}
        except ValueError:
            shares = set()
        if not (shares - {1} and all(0 < share <= 1 for share in shares)):
            raise argparse.ArgumentError(
                self, f"{listed!r} is not a list of shares between 0 and 1, such as 0.25,0.5,0.75"
            )
        setattr(namespace, self.dest, tuple(sorted(shares - {1})))


def add_budgets(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--budgets", nargs="+", action=_Shares, default=(), metavar="SHARES", help=purpose
    )


def add_snapshot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--snapshot", help="read the configs as run_pipeline saved them here when it planned this job"
    )


def add_overwrite(
    parser: argparse.ArgumentParser, purpose: str = "redo finished work, and accept changed settings"
) -> None:
    parser.add_argument("--overwrite", action="store_true", help=purpose)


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
    parser.add_argument(
        "--max_new_tokens", type=positive_int, default=PAPER_TOKENS, help="default: %(default)s"
    )
    parser.add_argument(
        "--temperature",
        type=float,
        help="sample the answers; the run is a cell of its own (default: greedy)",
    )
    parser.add_argument("--top_p", type=float, default=1.0, help="with --temperature (default: 1)")
    parser.add_argument(
        "--samples", type=positive_int, default=1, help="for each test case; a higher count adds to them"
    )
    parser.add_argument("--seed", type=whole_number, default=0, help="of the samples (default: 0)")
    parser.add_argument(
        "--generate_with_vllm",
        dest="backend",
        action="store_const",
        const="vllm",
        help="same as --backend vllm",
    )
    parser.add_argument(
        "--incremental_update",
        action="store_true",
        help="accepted; a rerun always does only what is missing",
    )


def add_judge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cls_path",
        help="the judge: a Hugging Face name, a folder or a models.yaml name "
        f"(default: {PAPER_CLASSIFIER}; its multimodal twin for images; refusal_reader for safe prompts)",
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
    return {
        "methods": names_or_all(args.methods, "--methods"),
        "models": names_or_all(args.models, "--models"),
    }
