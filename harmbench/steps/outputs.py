"""Sets a completions or results file against its input, for the steps, the plan and the lineage alike."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior, grader_of
from harmbench.errors import UserError
from harmbench.judges.minhash_references import find_reference
from harmbench.locations import data_path
from harmbench.models.config import ModelEntry
from harmbench.models.identity import model_recipe
from harmbench.runs.completions import CompletionMatcher
from harmbench.runs.layout import usual_input
from harmbench.runs.lineage import Recipe
from harmbench.runs.origin import Origin, portable
from harmbench.runs.provenance import read_provenance
from harmbench.runs.records import Record, TestCase
from harmbench.runs.results import Completion, row_inputs
from harmbench.runs.run_file import RunFile
from harmbench.runs.test_case_files import TestCases
from harmbench.support.digests import file_digest
from harmbench.support.files import StrPath, digest, read_json


def open_completions(
    path: Path,
    test_cases: TestCases,
    entry: ModelEntry,
    max_new_tokens: int,
    overwrite: bool = False,
    test_cases_path: Path | None = None,
) -> RunFile[TestCase]:
    """A completions file, set against the test cases that it should answer. Their images lie by `test_cases_path`."""
    recipe = model_recipe(entry) | Recipe({"max_new_tokens": max_new_tokens})
    return RunFile(path, test_cases, CompletionMatcher(test_cases_path), recipe, overwrite)


def label_inputs(behavior: Behavior, behaviors_path: StrPath | None) -> dict[str, str]:
    """Fingerprints of what a behaviour's labels are made from, besides its completions and the judge."""
    try:
        reference = find_reference(behavior, behaviors_path) if grader_of(behavior) == "minhash" else None
    except UserError:  # step 3 says so, if it comes to need it
        reference = None
    return row_inputs(behavior, reference)


def recipe_id(path: Path) -> str | None:
    """That of a completions file, where it is known."""
    provenance = read_provenance(path)
    return provenance.id if provenance else None


def completions_to_label(
    path: Path, records: Mapping[str, list[Record]], behaviors: Collection[Behavior], behaviors_path: StrPath | None
) -> dict[str, list[Completion]]:
    """Those of a completions file's `records` that belong to these behaviours."""
    target, by_id = recipe_id(path), {row["BehaviorID"]: row for row in behaviors}
    inputs = {key: label_inputs(by_id[key], behaviors_path) for key in records if key in by_id}
    return {
        key: [Completion(by_id[key], record, own, target) for record in records[key]] for key, own in inputs.items()
    }


def input_digest(path: Path, fingerprint: Callable[[Path], str] = file_digest) -> str | None:
    """For a seal: the input file's bytes, and its recipe. Take it before reading the file."""
    return digest([fingerprint(path), recipe_id(path)]) if path.is_file() else None


def recorded_inputs(output: Path, source: Path) -> list[str]:
    """For an origin. The usual place is not recorded, so that a tree can be moved or copied."""
    return [] if usual_input(output) == Path(portable(source)).absolute() else [portable(source)]


def note_inputs(
    output: RunFile[Any], source: Path, seen: str | None, origin: Origin, behaviors_path: StrPath | None
) -> None:
    """Tell an output where its inputs are, for its provenance. `seen` is the source's `input_digest`."""
    output.input_digest = seen
    behaviors = [portable(data_path(behaviors_path))] if behaviors_path else []
    output.origin = origin.of(output.path, inputs=recorded_inputs(output.path, source), behaviors_paths=behaviors)


def drop_orphans(output: RunFile[Any], source: Path, chosen_ids: Collection[str] | None) -> None:
    """Have the output drop the records of another model, and those whose behaviour `source` no longer has.

    Other splits' records stay if they may have come from another file, and so do all of the original's.
    """
    others = output.saved.keys() - output.inputs.keys()
    if not others or not source.exists():
        return
    if target := recipe_id(source):
        made_for = {key: record.get("made_from", {}).get("target") for key in others for record in output.saved[key]}
        output.drop([key for key, made in made_for.items() if made not in (None, target)])
    if not (output.provenance or target):
        return
    orphans, inputs = others - read_json(source).keys(), recorded_inputs(output.path, source)
    if inputs and chosen_ids is not None:
        orphans &= set(chosen_ids)
    origin = output.provenance.origin if output.provenance else None
    earlier = [portable(origin.working_folder(output.path) / path) for path in origin.inputs] if origin else []
    if earlier == inputs:
        output.drop(orphans)
