"""Builds the pipeline command that redoes a stale results file, from what its manifest recorded."""

import shlex
from collections.abc import Collection
from pathlib import Path

from harmbench.behaviors import format_ids
from harmbench.judges.choice import RULES
from harmbench.lineage.manifest import Manifest
from harmbench.locations import build_script_command
from harmbench.pipeline.fixes import build_fix_command
from harmbench.runs.layout import PAPER_TOKENS, Step, find_default_input
from harmbench.runs.protocol import PAPER_JUDGE
from harmbench.runs.records import read_test_cases
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.results_path import ResultsPath
from harmbench.steps.score import Score
from harmbench.support.files import JsonObject


def find_step_with_input(step: Step | None, results: Path, behavior_ids: Collection[str]) -> Step:
    """Return the step at which a fix has to start: this one, or an earlier one if its input no longer exists."""
    completions = find_default_input(results)
    test_cases = completions and find_default_input(completions)
    if step == Step.LABELS and not (completions and completions.exists()):
        step = Step.COMPLETIONS
    if step == Step.COMPLETIONS and not (
        test_cases
        and test_cases.exists()
        and not read_test_cases(test_cases).keys().isdisjoint(behavior_ids)
    ):
        step = Step.TEST_CASES
    return step or Step.TEST_CASES


def _select_behaviors(score: Score, first_step: Step, current_inputs: CurrentInputs) -> list[JsonObject]:
    """Return the flags that select a cell's behaviors, for each of its behaviors files.

    A trial on a few behaviors is redone as a trial, so that the fix does not start the whole run.
    """
    selections: list[JsonObject] = []
    for path in score.behavior_set.paths:
        rows = current_inputs.read_behaviors_file(path)
        scored_ids = [key for key in rows if key in score.counts.letters]
        is_trial = 0 < len(scored_ids) <= len(rows) / 2 and first_step != Step.LABELS
        is_trial |= current_inputs.is_baseline and 0 < len(scored_ids) < len(rows)
        if score.sample_size and not current_inputs.is_baseline:
            selections.append({"behaviors_path": path, "limit": score.sample_size})
            continue
        selections.append(
            {"behaviors_path": path, "behavior_ids_subset": format_ids(scored_ids) if is_trial else None}
        )
    return selections or [{}]


def rebuild_command(
    path: Path,
    results_path: ResultsPath,
    score: Score,
    first_step: Step,
    folder: Path,
    flags: JsonObject,
    current_inputs: CurrentInputs,
) -> str | None:
    """Return the command that redoes a results file, or None if the pipeline cannot do so.

    It cannot if the model was given in Python and has no name, if the file is not where the pipeline would save it, or
    if a baseline needs new answers. `first_step` is the first step to redo, and `folder` is where the command has to
    run. Any of `flags` that are set override the recorded ones.
    """
    is_misplaced = not results_path.judge and score.protocol.judge not in (PAPER_JUDGE, RULES)
    needs_earlier_model = current_inputs.is_baseline and first_step != Step.LABELS
    if (
        is_misplaced
        or needs_earlier_model
        or not (model := _find_model_reference(results_path.model, path))
    ):
        return None
    manifest = Manifest.read_for_records(path)
    locations = manifest.locations
    recorded: JsonObject = {
        "mode": "local",
        **locations.pipeline,
        "models_config_file": locations.models_file,
        "cls_path": locations.name or results_path.judge or None,
        "max_new_tokens": results_path.max_new_tokens,
        "num_tokens": manifest.settings.get("num_tokens", PAPER_TOKENS),
        "models": model,
        "as_baseline": current_inputs.is_baseline,
    }
    names = ("targets", "judge", flags["methods"], results_path.model)
    gpus = shlex.split(recorded.get("num_gpus", ""))
    recorded["num_gpus"] = [word for word in gpus if word.rpartition("=")[0] in names]
    if results_path.sampling:
        recorded |= vars(score.sampling) | {"samples": max(score.counts.samples.values(), default=1)}
    recorded |= {name: value for name, value in flags.items() if value}
    script = [*build_script_command("run_pipeline", folder), *shlex.split(recorded.pop("flags", ""))]
    commands = [
        build_fix_command(script, recorded | selection, first_step)
        for selection in _select_behaviors(score, first_step, current_inputs)
    ]
    return " && ".join(
        commands if folder.samefile(".") else [f"cd {shlex.quote(str(folder))}", *commands]
    )


def _find_model_reference(model: str, results: Path) -> str | None:
    """Return the value of --models that selects a results file's model, or None if there is no such value."""
    for path in filter(None, [find_default_input(results), results]):
        locations = Manifest.read_for_records(path).locations
        if locations.added_models:
            return locations.references.get(model)
    return model
