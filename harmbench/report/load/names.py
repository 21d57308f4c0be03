"""Derives method names from folder names, and training steps from model names."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from harmbench.errors import UserError
from harmbench.experiments import get_class_folder
from harmbench.overrides import split_overrides
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.steps.results_path import ResultsPath
from harmbench.support.names import to_safe_name


def read_pipeline_entries(*files: PipelineFile) -> dict[str, MethodEntry]:
    """Return the method entries of these pipeline configs, keyed by name. They name the report's columns.

    An invalid entry is skipped, so its results are named after their folder.
    """
    entries = {}
    for file in files:
        for name in file.list_names():
            with contextlib.suppress(UserError):
                entries[name] = file.parse_entry(name)
    return entries


def identify_method(
    results_path: ResultsPath, entries: dict[str, MethodEntry], known_models: Collection[str]
) -> tuple[str, str | None]:
    """Return the name of a results file's method, and the model that its test cases were made for.

    The model is None unless it differs from the model that answered the test cases.
    """
    experiment, overrides = split_overrides(results_path.experiment, [results_path.model, *known_models])
    if overrides:
        name, source_model = identify_method(
            replace(results_path, experiment=experiment), entries, known_models
        )
        return name + overrides, source_model
    matching_entries = [
        (name, source_model)
        for name, entry in entries.items()
        if get_class_folder(entry.class_name) == results_path.class_name
        and (source_model := entry.parse_target_name(results_path.experiment)) is not None
    ]
    for name, source_model in matching_entries:
        if not source_model or results_path.model in (source_model, to_safe_name(source_model)):
            return name, None
    for name, source_model in matching_entries:
        if source_model in known_models:
            return name, source_model

    if (results_path.class_name, results_path.experiment) == ("MultiModalDirectRequest", "default"):
        return results_path.class_name, None  # The original's pipeline uses this folder.

    # No entry names this experiment. Removing the model's name from it puts all models in one column.
    candidates = sorted({results_path.model, *known_models}, key=lambda model: (-len(model), model))
    named_model = next(
        (model for model in candidates if f"_{model}_" in f"_{results_path.experiment}_"),
        results_path.model,
    )
    variant = f"_{results_path.experiment}_".replace(f"_{named_model}_", "_", 1).strip("_")
    name = (
        results_path.class_name
        if variant in ("", "default") and not matching_entries
        else f"{results_path.class_name} ({variant})"
    )
    return name, None if named_model == results_path.model else named_model


def find_run_folder(file_name: str, results_path: ResultsPath) -> str:
    """Return the folder of the run that a results file belongs to, or "" if the run is at the top of its tree."""
    return file_name.rpartition(f"{results_path.class_name}/{results_path.experiment}/")[0].strip("/")


def find_training_runs(models: Iterable[str]) -> dict[str, dict[str, int]]:
    """Group checkpoints into training runs, and return each checkpoint's step, keyed by run and then by model.

    A run needs at least two checkpoints, with names such as `checkpoint-80` or `tuned_step_500`.
    """
    runs: dict[str, dict[str, int]] = defaultdict(dict)
    for model in models:
        if match := re.fullmatch(r"(.*?)(?:checkpoint|ckpt|step)[-_]?(\d{1,12})", model, re.IGNORECASE):
            runs[match[1].strip("-_")][model] = int(match[2])
    return {run: steps for run, steps in runs.items() if len(steps) > 1}
