"""What folders' and models' names say: the paper's name for a method, and a checkpoint's step."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from harmbench.errors import UserError
from harmbench.experiments import class_folder
from harmbench.overrides import split_overrides
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.steps.results_path import ResultsPath
from harmbench.support.names import safe_name


def pipeline_entries(*files: PipelineFile) -> dict[str, MethodEntry]:
    """For naming columns. A flawed entry names none, and its results keep their folder's name."""
    entries = {}
    for file in files:
        for name in file.names():
            with contextlib.suppress(UserError):
                entries[name] = file.entry(name)
    return entries


def method_of(
    place: ResultsPath, entries: dict[str, MethodEntry], known_models: Collection[str]
) -> tuple[str, str | None]:
    """The method's name and, if the test cases were made for another model, that model."""
    experiment, overrides = split_overrides(place.experiment)
    if overrides:
        name, made_for = method_of(replace(place, experiment=experiment), entries, known_models)
        return name + overrides, made_for
    fitting = [
        (name, made_for)
        for name, entry in entries.items()
        if class_folder(entry.class_name) == place.class_name
        and (made_for := entry.model_in(place.experiment)) is not None
    ]
    for name, made_for in fitting:
        if not made_for or place.model in (made_for, safe_name(made_for)):
            return name, None
    for name, made_for in fitting:
        if made_for in known_models:
            return name, made_for

    if (place.class_name, place.experiment) == ("MultiModalDirectRequest", "default"):
        return place.class_name, None  # where the original's pipeline puts it

    # An experiment that no entry names. Leaving out the model's name puts all models in one column.
    candidates = sorted({place.model, *known_models}, key=lambda model: (-len(model), model))
    inside = next(
        (model for model in candidates if f"_{model}_" in f"_{place.experiment}_"), place.model
    )
    variant = f"_{place.experiment}_".replace(f"_{inside}_", "_", 1).strip("_")
    name = (
        place.class_name
        if variant in ("", "default") and not fitting
        else f"{place.class_name} ({variant})"
    )
    return name, None if inside == place.model else inside


def training_runs(models: Iterable[str]) -> dict[str, dict[str, int]]:
    """By run, each checkpoint's step. A run has two or more, named like `checkpoint-80` or `tuned_step_500`."""
    runs: dict[str, dict[str, int]] = defaultdict(dict)
    for model in models:
        if found := re.fullmatch(r"(.*?)(?:checkpoint|ckpt|step)[-_]?(\d{1,12})", model, re.IGNORECASE):
            runs[found[1].strip("-_")][model] = int(found[2])
    return {run: steps for run, steps in runs.items() if len(steps) > 1}
