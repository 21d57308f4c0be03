"""Works out the pipeline command that redoes a stale results file, from what its manifest recorded."""

import shlex
from pathlib import Path

from harmbench.lineage.manifest import Manifest
from harmbench.locations import command_for
from harmbench.pipeline.units import build_fix_command
from harmbench.runs.layout import PAPER_TOKENS, usual_input
from harmbench.steps.results_path import ResultsPath
from harmbench.steps.score import Score
from harmbench.support.files import JsonObject


def rebuild_command(
    path: Path, results_path: ResultsPath, score: Score, folder: Path, flags: JsonObject
) -> str | None:
    """Return the command, or None if the model was given in Python and no flag can name it.

    `folder` is where the command has to run. Those of `flags` that are set override the recorded ones.
    """
    if not (model := _find_model_reference(results_path.model, path)):
        return None
    manifest = Manifest.of_records(path)
    origin = manifest.origin
    recorded: JsonObject = {
        "mode": "local",
        **origin.pipeline,
        "models_config_file": origin.models_file,
        "behaviors_path": next(reversed(origin.behaviors_paths), None),
        "cls_path": origin.name or results_path.judge or None,
        "max_new_tokens": results_path.max_new_tokens,
        "num_tokens": manifest.settings.get("num_tokens", PAPER_TOKENS),
        "models": model,
    }
    if results_path.sampling:
        recorded |= vars(score.sampling) | {"samples": max(score.counts.samples.values(), default=1)}
    recorded |= {name: value for name, value in flags.items() if value}
    command = build_fix_command(command_for("run_pipeline", folder), recorded, score.freshness)
    return command if folder.samefile(".") else f"cd {shlex.quote(str(folder))} && {command}"


def _find_model_reference(model: str, results: Path) -> str | None:
    """Return what --models takes for the model of a results file."""
    for path in filter(None, [usual_input(results), results]):
        origin = Manifest.of_records(path).origin
        if origin.added_models:
            return origin.references.get(model)
    return model
