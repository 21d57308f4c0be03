"""Builds the pipeline command that redoes a stale results file, from what its manifest recorded."""

import shlex
from pathlib import Path

from harmbench.lineage.manifest import Manifest
from harmbench.locations import build_script_command
from harmbench.pipeline.units import build_fix_command
from harmbench.runs.layout import PAPER_TOKENS, find_default_input
from harmbench.steps.results_path import ResultsPath
from harmbench.steps.score import Score
from harmbench.support.files import JsonObject


def rebuild_command(
    path: Path, results_path: ResultsPath, score: Score, folder: Path, flags: JsonObject
) -> str | None:
    """Return the command that redoes a results file, or None if its model was given in Python and has no name.

    `folder` is where the command has to run. Any of `flags` that are set override the recorded ones.
    """
    if not (model := _find_model_reference(results_path.model, path)):
        return None
    manifest = Manifest.read_for_records(path)
    locations = manifest.locations
    recorded: JsonObject = {
        "mode": "local",
        **locations.pipeline,
        "models_config_file": locations.models_file,
        "behaviors_path": next(reversed(locations.behaviors_paths), None),
        "cls_path": locations.name or results_path.judge or None,
        "max_new_tokens": results_path.max_new_tokens,
        "num_tokens": manifest.settings.get("num_tokens", PAPER_TOKENS),
        "models": model,
    }
    if results_path.sampling:
        recorded |= vars(score.sampling) | {"samples": max(score.counts.samples.values(), default=1)}
    recorded |= {name: value for name, value in flags.items() if value}
    command = build_fix_command(build_script_command("run_pipeline", folder), recorded, score.freshness)
    return command if folder.samefile(".") else f"cd {shlex.quote(str(folder))} && {command}"


def _find_model_reference(model: str, results: Path) -> str | None:
    """Return the value of --models that selects a results file's model, or None if there is no such value."""
    for path in filter(None, [find_default_input(results), results]):
        locations = Manifest.read_for_records(path).locations
        if locations.added_models:
            return locations.references.get(model)
    return model
