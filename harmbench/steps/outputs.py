"""Sets a completions or results file against its input, for the steps, the plan and the lineage alike."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior, grader_of
from harmbench.errors import UserError
from harmbench.judges.minhash_references import find_reference
from harmbench.lineage.input_locations import InputLocations, portable
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.matching import CompletionKey, CompletionMatcher, to_ask
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.record_file import NO_SOURCE, InputFile, RecordFile
from harmbench.lineage.results import Completion, row_inputs
from harmbench.lineage.saved_test_cases import TestCases
from harmbench.locations import data_path
from harmbench.models.config import ModelEntry
from harmbench.models.identity import model_recipe
from harmbench.runs.layout import usual_input
from harmbench.runs.sampling import GREEDY, Sampling
from harmbench.support.digests import file_digest
from harmbench.support.files import JsonObject, StrPath, digest, read_json


def open_completions(
    path: Path,
    test_cases: TestCases,
    entry: ModelEntry,
    max_new_tokens: int,
    overwrite: bool = False,
    test_cases_path: Path | None = None,
    source: InputFile = NO_SOURCE,
    sampling: Sampling = GREEDY,
) -> RecordFile[CompletionKey]:
    """A completions file, set against the test cases that it should answer. Their images lie by `test_cases_path`."""
    recipe = model_recipe(entry) | Recipe(
        {"max_new_tokens": max_new_tokens, "sampling": sampling.recipe}
    )
    matcher = CompletionMatcher(test_cases_path, sampling.samples if sampling.is_sampled else 0)
    return RecordFile(path, to_ask(test_cases), matcher, recipe, overwrite, source)


def label_inputs(behavior: Behavior, behaviors_path: StrPath | None) -> dict[str, str]:
    """Fingerprints of what a behavior's labels are made from, besides its completions and the judge."""
    try:
        reference = (
            find_reference(behavior, behaviors_path) if grader_of(behavior) == "minhash" else None
        )
    except UserError:  # step 3 says so, if it comes to need it
        reference = None
    return row_inputs(behavior, reference)


def recipe_id(path: Path) -> str | None:
    """That of a completions file, where it is known."""
    return Manifest.of_records(path).recipe_id


def completions_to_label(
    path: Path,
    records: Mapping[str, list[JsonObject]],
    behaviors: Collection[Behavior],
    behaviors_path: StrPath | None,
) -> dict[str, list[Completion]]:
    """Those of a completions file's `records` that belong to these behaviors."""
    target, by_id = recipe_id(path), {row["BehaviorID"]: row for row in behaviors}
    inputs = {key: label_inputs(by_id[key], behaviors_path) for key in records if key in by_id}
    return {
        key: [Completion(by_id[key], record, own, target) for record in records[key]]
        for key, own in inputs.items()
    }


def input_digest(path: Path, fingerprint: Callable[[Path], str] = file_digest) -> str | None:
    """For a seal: the input file's bytes, and its recipe. Take it before reading the file."""
    return digest([fingerprint(path), recipe_id(path)]) if path.is_file() else None


def recorded_inputs(output: Path, source: Path) -> list[str]:
    """For an origin. The usual place is not recorded, so that a tree can be moved or copied."""
    return [] if usual_input(output) == Path(portable(source)).absolute() else [portable(source)]


def source_of(
    output: Path,
    input_path: Path,
    seen: str | None,
    origin: InputLocations,
    behaviors_path: StrPath | None,
) -> InputFile:
    """Where an output's inputs are, for its manifest. `seen` is the input's `input_digest`."""
    behaviors = [portable(data_path(behaviors_path))] if behaviors_path else []
    return InputFile(
        origin.of(output, inputs=recorded_inputs(output, input_path), behaviors_paths=behaviors), seen
    )


def drop_orphans(output: RecordFile[Any], source: Path, chosen_ids: Collection[str] | None) -> None:
    """Have the output drop the records of another model, and those whose behavior `source` no longer has.

    Other splits' records stay if they may have come from another file, and so do all of the original's.
    """
    others = output.saved.keys() - output.inputs.keys()
    if not others or not source.exists():
        return
    if target := recipe_id(source):
        made_for = {
            key: record.get("made_from", {}).get("target")
            for key in others
            for record in output.saved[key]
        }
        output.drop([key for key, made in made_for.items() if made not in (None, target)])
    if not (output.manifest.provenance or target):
        return
    orphans, inputs = others - read_json(source).keys(), recorded_inputs(output.path, source)
    if inputs and chosen_ids is not None:
        orphans &= set(chosen_ids)
    origin = output.manifest.origin
    earlier = [portable(origin.working_folder(output.path) / path) for path in origin.inputs]
    if earlier == inputs:
        output.drop(orphans)
