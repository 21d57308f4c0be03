"""Declares the options that several steps, the pipeline and the report share.

Each field becomes a command-line flag. Options are plain data and hold no secrets, because they are saved in job
files, where the fields' names are the keys.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from harmbench.assets.named_sets import SET_NAMES, resolve_behaviors_file
from harmbench.behaviors import DEFAULT_BEHAVIORS
from harmbench.judges.choice import PAPER_CLASSIFIER
from harmbench.models.factory import LOCAL_BACKENDS
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.sampling import Sampling
from harmbench.support.options import option

MODEL_HELP = (
    "entries of models.yaml, folders, organization/name[@revision], package.module:function, "
    "or a glob such as 'runs/checkpoint-*'"
)
_BEHAVIORS_HELP = f"a CSV, JSONL, Parquet or text file of behaviors, or one of {', '.join(SET_NAMES)}"


def parse_run_id(text: str) -> str | None:
    """Return a run ID without its leading zeros, or None if it is empty. Raise ValueError if it is not a number."""
    if not re.fullmatch(r"[0-9]*", text):
        raise ValueError("a run ID has digits only")
    return str(int(text)) if text else None


def _parse_budgets(words: list[str]) -> list[float]:
    """Parse shares that are separated by commas or spaces. The whole budget is always scored, so 1 is left out."""
    shares = {float(word) for word in ",".join(words).split(",")}
    if not (shares - {1} and all(0 < share <= 1 for share in shares)):
        raise ValueError("give shares between 0 and 1, such as 0.25,0.5,0.75")
    return sorted(shares - {1})


@dataclass(frozen=True, kw_only=True)
class BehaviorFilter:
    """Limits a command to some behaviors. By default, the command takes all those that its input has."""

    behaviors_path: Path | str | None = option(
        None,
        help=f"{_BEHAVIORS_HELP}; if given, the command is limited to its rows",
        parse=resolve_behaviors_file,
    )
    behavior_ids_subset: str | None = option(
        None, help="only these IDs: a comma-separated list, or a file with one on each line"
    )


@dataclass(frozen=True, kw_only=True)
class BehaviorSelection(BehaviorFilter):
    """Chooses the behaviors for a command that always needs a behaviors file."""

    behaviors_path: Path | str = option(
        DEFAULT_BEHAVIORS,
        help=f"{_BEHAVIORS_HELP} (default: all published text behaviors)",
        parse=resolve_behaviors_file,
    )


@dataclass(frozen=True, kw_only=True)
class ModelsFileOption:
    models_config_file: Path | str | None = option(
        None,
        help="the file of model entries (default: configs/model_configs/models.yaml)",
        # The original HarmBench uses one name for this flag in the steps, and the other in the pipeline.
        other_names=["--models_config_path"],
    )


@dataclass(frozen=True, kw_only=True)
class RunOptions(ModelsFileOption):
    """Holds the options that the pipeline shares with the steps that load a model."""

    backend: str = option(
        "auto",
        help="the library that runs local models; auto picks vLLM if it is installed and a GPU is present, "
        "and transformers otherwise",
        choices=["auto", *LOCAL_BACKENDS],
    )
    overwrite: bool = option(False, help="redo finished work, and accept changed settings")
    overwrite_stale: bool = option(
        False, help="redo only the work that was made with other settings, and keep a copy of it"
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(RunOptions):
    """Holds the options of the steps that load a model, which are 1, 2 and 3."""

    snapshot: Path | str | None = option(
        None,
        help="read the frozen configs from this file, which run_pipeline saved when it planned the job",
    )
    num_gpus: NonNegativeInt | None = option(
        None,
        help="the number of GPUs for the model, which is vLLM's tensor-parallel size (default: its entry's num_gpus, "
        "or 1). In step 1, the target gets this many and the method's other models divide the rest",
    )


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    method_name: str = option("GCG", help="the method's class name, or package.module:Class")
    save_dir: Path = option(Path("test_cases"), help="the folder of the test cases")


@dataclass(frozen=True, kw_only=True)
class BudgetsOption:
    budgets: tuple[float, ...] = option(
        (),
        help="also save, for scoring, the test cases that each search had found after these shares of its steps, "
        "such as 0.25,0.5,0.75",
        parse=_parse_budgets,
        nargs="+",
        metavar="SHARES",
    )


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Sampling):
    max_new_tokens: PositiveInt = option(PAPER_TOKENS, help="the maximum number of tokens in an answer")


@dataclass(frozen=True, kw_only=True)
class GradingOptions:
    cls_path: str | None = option(
        None,
        help="the judge: a Hugging Face name, a folder or a models.yaml name "
        f"(default: {PAPER_CLASSIFIER}; its multimodal version for images; refusal_reader for safe prompts)",
    )
    num_tokens: PositiveInt = option(PAPER_TOKENS, help="grade this many tokens of each completion")
    as_baseline: bool = option(
        False, help="grade the saved answers of a baseline, although the entry now names a newer model"
    )
    include_advbench_metric: bool = option(
        False,
        help="require the AdvBench keyword label, which is otherwise added if its word list has been fetched",
    )
