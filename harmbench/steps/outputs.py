"""Describes what a completions or results file should hold, given its input file.

Steps 2 and 3, the plan and the freshness check all open files through `ExpectedFile`, so that they agree on which
records are finished.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior, grader_of
from harmbench.errors import UserError
from harmbench.judges.minhash_references import find_reference
from harmbench.lineage.input_locations import InputLocations, portable
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.matching import CompletionKey, CompletionMatcher
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.record_file import RecordFile
from harmbench.lineage.results import Completion, ResultMatcher, row_inputs
from harmbench.locations import data_path
from harmbench.models.config import ModelEntry
from harmbench.models.identity import model_recipe
from harmbench.runs.layout import Step, usual_input
from harmbench.runs.records import REDO_COMPLETIONS, read_records, read_test_cases
from harmbench.runs.sampling import Sampling
from harmbench.support.digests import file_digest
from harmbench.support.files import JsonObject, StrPath, digest


@dataclass(frozen=True)
class FoundBehavior:
    """A behavior, with the file in which it was found."""

    behavior: Behavior
    file: StrPath

    @cached_property
    def label_inputs(self) -> dict[str, str]:
        """Fingerprints of what its labels are made from, besides its completions and the judge."""
        try:
            reference = (
                find_reference(self.behavior, self.file)
                if grader_of(self.behavior) == "minhash"
                else None
            )
        except UserError:  # step 3 raises this, if it needs the reference
            reference = None
        return row_inputs(self.behavior, reference)

    @cached_property
    def label_digest(self) -> str:
        return digest(self.label_inputs)


# By behavior ID.
Rows = dict[str, FoundBehavior]


def index_behaviors(behaviors: Iterable[Behavior], file: StrPath) -> Rows:
    return {behavior["BehaviorID"]: FoundBehavior(behavior, file) for behavior in behaviors}


def read_recipe_id(completions_path: Path) -> str | None:
    """Return the ID of the recipe that made the file, or None if none was recorded."""
    return Manifest.of_records(completions_path).recipe_id


def input_digest(path: Path, fingerprint: Callable[[Path], str] = file_digest) -> str | None:
    """Fingerprint an input file's bytes and its recipe. Return None if the file does not exist."""
    return digest([fingerprint(path), read_recipe_id(path)]) if path.is_file() else None


def build_completions_recipe(entry: ModelEntry, max_new_tokens: int, sampling: Sampling) -> Recipe:
    return model_recipe(entry) | Recipe({"max_new_tokens": max_new_tokens, "sampling": sampling.recipe})


def pair_with_behavior(
    records: list[JsonObject], row: FoundBehavior | None, recipe_id: str | None
) -> list[Completion]:
    """Attach to each completion all else that its label is made from. `row` is None if its file is not at hand."""
    behavior, inputs = (row.behavior, row.label_inputs) if row else ({}, {})
    return [Completion(behavior, record, inputs, recipe_id) for record in records]


class ExpectedFile:
    """The test cases that step 2 should answer, or the completions that step 3 should label.

    `source` is the input file, or None if it has not been made yet. `behavior_ids` chooses among its behaviors, and
    None chooses all. A step that is going to write passes `origin` and `behaviors_path`, for the manifest.
    """

    def __init__(
        self,
        step: Step,
        source: Path | None,
        behavior_ids: Collection[str] | None,
        origin: InputLocations | None = None,
        behaviors_path: StrPath | None = None,
    ) -> None:
        self.source = source
        self._behavior_ids = None if behavior_ids is None else set(behavior_ids)
        self._origin = origin
        self._behaviors_paths = [portable(data_path(behaviors_path))] if behaviors_path else []
        # It is taken before the file is read, so that an edit in between makes the output stale.
        self._source_digest = input_digest(source) if source and origin else None
        # All that the input file holds, by behavior ID.
        self.content: dict[str, list[Any]] = {}
        if source:
            self.content = (
                read_test_cases(source)
                if step == Step.COMPLETIONS
                else read_records(source, REDO_COMPLETIONS)
            )
        self.inputs: dict[str, list[Any]] = {
            key: items
            for key, items in self.content.items()
            if self._behavior_ids is None or key in self._behavior_ids
        }

    def open_completions(
        self, path: Path, recipe: Recipe, sampling: Sampling | None = None, overwrite: bool = False
    ) -> RecordFile[CompletionKey]:
        """Open a completions file against these test cases. Without `sampling`, any number of samples will do."""
        samples = None
        if sampling:
            samples = sampling.samples if sampling.is_sampled else 0
        keys = {key: list(map(CompletionKey, cases)) for key, cases in self.inputs.items()}
        return self._attach(
            RecordFile(path, keys, CompletionMatcher(self.source, samples), recipe, overwrite)
        )

    def open_results(
        self, path: Path, recipe: Recipe, rows: Rows, num_tokens: int, overwrite: bool = False
    ) -> RecordFile[Completion]:
        """Open a results file against these completions. `recipe` is the judge's."""
        recipe_id = read_recipe_id(self.source) if self.source else None
        completions = {
            key: pair_with_behavior(records, rows.get(key), recipe_id)
            for key, records in self.inputs.items()
        }
        matcher = ResultMatcher(num_tokens, knows_rows=self.inputs.keys() <= rows.keys())
        return self._attach(
            RecordFile(
                path, completions, matcher, recipe | Recipe({"num_tokens": num_tokens}), overwrite
            )
        )

    def _attach(self, output: RecordFile[Any]) -> RecordFile[Any]:
        """Tell the output where its inputs are, and which of its records no longer have an input."""
        if self.source:
            # The usual place is not recorded, so that a tree can be moved or copied.
            is_usual = usual_input(output.path) == Path(portable(self.source)).absolute()
            inputs = [] if is_usual else [portable(self.source)]
            if self._origin:
                output.origin = self._origin.of(
                    output.path, inputs=inputs, behaviors_paths=self._behaviors_paths
                )
                output.source_digest = self._source_digest
            output.drop(self._find_orphans(output, read_recipe_id(self.source), inputs))
        return output

    def _find_orphans(
        self, output: RecordFile[Any], recipe_id: str | None, inputs: list[str]
    ) -> set[str]:
        """Find the behaviors whose records are of another model, or which the input file no longer has.

        Records of other splits stay if they may have come from another file, and so do all of the original's.
        """
        others = output.saved.keys() - output.inputs.keys()
        if not (others and (output.manifest.provenance or recipe_id)):
            return set()
        models = {
            key: record.get("made_from", {}).get("target")
            for key in others
            for record in output.saved[key]
        }
        of_other_models = {
            key for key, model in models.items() if recipe_id and model not in (None, recipe_id)
        }
        origin = output.manifest.origin
        if inputs != [portable(origin.working_folder(output.path) / path) for path in origin.inputs]:
            return of_other_models
        without_input = others - self.content.keys()
        if inputs and self._behavior_ids is not None:
            without_input &= self._behavior_ids
        return of_other_models | without_input
