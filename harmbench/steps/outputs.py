"""Describes what a completions or results file should hold, given its input file.

Steps 2 and 3, the plan and the freshness check all open files through `ExpectedFile`, so that they agree on which
records are finished.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior, get_grader
from harmbench.errors import UserError
from harmbench.judges.minhash_references import find_reference
from harmbench.judges.trial import explain_trial_failure
from harmbench.lineage.input_locations import InputLocations, make_path_portable
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.matching import CompletionKey, CompletionMatcher
from harmbench.lineage.recipe import JUDGE_COLUMNS, Recipe
from harmbench.lineage.record_file import RecordFile
from harmbench.lineage.results import (
    Completion,
    ResultMatcher,
    fingerprint_columns,
    fingerprint_label_inputs,
    fingerprint_row,
)
from harmbench.locations import resolve_data_path
from harmbench.models.config import ModelEntry
from harmbench.models.identity import build_model_recipe
from harmbench.runs.layout import Step, find_default_input
from harmbench.runs.records import REDO_COMPLETIONS, read_records, read_test_cases
from harmbench.runs.sampling import Sampling
from harmbench.support.digests import digest_file
from harmbench.support.files import JsonObject, StrPath, digest


@dataclass(frozen=True)
class LocatedBehavior:
    """A behavior together with the file that it was read from, beside which its MinHash reference may be stored."""

    behavior: Behavior
    file: StrPath

    @cached_property
    def row_digest(self) -> str:
        """The checksum of the cells of the behavior's row that can affect its labels."""
        return fingerprint_row(self.behavior)

    @cached_property
    def _standard_inputs(self) -> dict[str, str]:
        try:
            reference = (
                find_reference(self.behavior, self.file)
                if get_grader(self.behavior) == "minhash"
                else None
            )
        except UserError:  # Step 3 reports a missing reference itself, if it needs it.
            reference = None
        return fingerprint_label_inputs(self.behavior, reference)

    def fingerprint_inputs(self, columns: Sequence[str]) -> dict[str, str]:
        """Return the checksums of what the labels depend on: the row, a MinHash reference, and a judge's `columns`."""
        return self._standard_inputs | fingerprint_columns(self.behavior, columns)

    @cached_property
    def _standard_digest(self) -> str:
        return digest(self._standard_inputs)

    def digest_inputs(self, columns: Sequence[str]) -> str:
        """Return one checksum of `fingerprint_inputs`. A report asks for it once for every results file."""
        return digest(self.fingerprint_inputs(columns)) if columns else self._standard_digest


BehaviorsById = dict[str, LocatedBehavior]


def index_behaviors(behaviors: Iterable[Behavior], file: StrPath) -> BehaviorsById:
    """Map each behavior's ID to the behavior and the file that it was read from."""
    return {behavior["BehaviorID"]: LocatedBehavior(behavior, file) for behavior in behaviors}


def read_recipe_id(completions_path: Path) -> str | None:
    """Return the ID of the recipe that made the file, or None if none was recorded."""
    return Manifest.read_for_records(completions_path).recipe_id


def digest_step_input(path: Path, hash_file: Callable[[Path], str] = digest_file) -> str | None:
    """Return a checksum of an input file's bytes and its recipe's ID, or None if the file does not exist."""
    return digest([hash_file(path), read_recipe_id(path)]) if path.is_file() else None


def build_completions_recipe(entry: ModelEntry, max_new_tokens: int, sampling: Sampling) -> Recipe:
    """Return the recipe of a completions file: the model and its decoding settings."""
    return build_model_recipe(entry) | Recipe(
        {"max_new_tokens": max_new_tokens, "sampling": sampling.recipe}
    )


def pair_with_behavior(
    records: list[JsonObject],
    located: LocatedBehavior | None,
    recipe_id: str | None,
    columns: Sequence[str],
) -> list[Completion]:
    """Pair each of a behavior's completion records with everything else that its label depends on.

    `located` is None if the behavior's file is not available. `recipe_id` is that of the completions file, and
    `columns` are those that the judge reads.
    """
    behavior, inputs = (located.behavior, located.fingerprint_inputs(columns)) if located else ({}, {})
    return [Completion(behavior, record, inputs, recipe_id) for record in records]


class ExpectedFile:
    """Holds the test cases that step 2 should answer, or the completions that step 3 should label.

    `source` is the input file, or None if it has not been made yet. `behavior_ids` chooses among its behaviors, and
    None chooses all. A step that is going to write passes `locations` and `behaviors_path`, for the manifest.
    """

    def __init__(
        self,
        step: Step,
        source: Path | None,
        behavior_ids: Collection[str] | None,
        locations: InputLocations | None = None,
        behaviors_path: StrPath | None = None,
    ) -> None:
        self.source = source
        self._behavior_ids = None if behavior_ids is None else set(behavior_ids)
        self._locations = locations
        self._behaviors_paths = (
            [make_path_portable(resolve_data_path(behaviors_path))] if behaviors_path else []
        )
        # The input file is hashed before it is read, so that an edit in between makes the output stale.
        self._source_digest = digest_step_input(source) if source and locations else None
        self._source_recipe_id = read_recipe_id(source) if source else None
        # `content` is the whole input file, keyed by behavior ID. `inputs` is the part for the chosen behaviors.
        self.content: dict[str, list[Any]] = {}
        if source:
            self.content = (
                read_test_cases(source)
                if step == Step.COMPLETIONS
                else read_records(source, REDO_COMPLETIONS)
            )
        self.inputs: dict[str, list[Any]] = {
            behavior_id: items
            for behavior_id, items in self.content.items()
            if self._behavior_ids is None or behavior_id in self._behavior_ids
        }

    def open_completions(
        self,
        path: Path,
        recipe: Recipe,
        sampling: Sampling | None = None,
        overwrite: bool = False,
        overwrite_stale: bool = False,
    ) -> RecordFile[CompletionKey]:
        """Open a completions file, and match its records to these test cases.

        Without `sampling`, the file may hold greedy answers or any number of samples.
        """
        samples = None
        if sampling:
            samples = sampling.samples if sampling.is_sampled else 0
        keys = {
            behavior_id: list(map(CompletionKey, cases)) for behavior_id, cases in self.inputs.items()
        }
        return self._link_to_source(
            RecordFile(
                path, keys, CompletionMatcher(self.source, samples), recipe, overwrite, overwrite_stale
            )
        )

    def open_results(
        self,
        path: Path,
        recipe: Recipe,
        behaviors: BehaviorsById,
        num_tokens: int,
        overwrite: bool = False,
        overwrite_stale: bool = False,
    ) -> RecordFile[Completion]:
        """Open a results file, and match its records to these completions. `recipe` describes the judge."""
        columns = recipe.settings.get(JUDGE_COLUMNS, ())
        completions = {
            behavior_id: pair_with_behavior(
                records, behaviors.get(behavior_id), self._source_recipe_id, columns
            )
            for behavior_id, records in self.inputs.items()
        }
        matcher = ResultMatcher(num_tokens, knows_rows=self.inputs.keys() <= behaviors.keys())
        recipe |= Recipe({"num_tokens": num_tokens})
        results = RecordFile(path, completions, matcher, recipe, overwrite, overwrite_stale)
        provenance = results.manifest.provenance
        if overwrite_stale and provenance and explain_trial_failure(provenance.recipe, recipe):
            results.start_afresh()
        return self._link_to_source(results)

    def _link_to_source(self, output: RecordFile[Any]) -> RecordFile[Any]:
        """Tell the output where its inputs are, and which of its records no longer have an input."""
        if self.source:
            # An input at its usual path in a results folder is not recorded, so that the tree can be moved or copied.
            is_at_usual_path = (
                find_default_input(output.path) == Path(make_path_portable(self.source)).absolute()
            )
            inputs = [] if is_at_usual_path else [make_path_portable(self.source)]
            if self._locations:
                output.locations = self._locations.with_output(
                    output.path, inputs=inputs, behaviors_paths=self._behaviors_paths
                )
                output.source_digest = self._source_digest
            output.drop(self._find_orphans(output, inputs))
        return output

    def _find_orphans(self, output: RecordFile[Any], inputs: list[str]) -> set[str]:
        """Return the IDs of the behaviors outside this run whose records should be dropped from the output.

        Records are dropped if they are about another model's completions, or if the input file no longer has their
        behavior. Records of other splits stay if they may have come from another input file. In a file that the
        original HarmBench wrote, all records stay.
        """
        recipe_id = self._source_recipe_id
        other_ids = output.saved.keys() - output.inputs.keys()
        if not (other_ids and (output.manifest.provenance or recipe_id)):
            return set()
        target_recipe_ids = {
            behavior_id: record.get("made_from", {}).get("target")
            for behavior_id in other_ids
            for record in output.saved[behavior_id]
        }
        from_other_models = {
            behavior_id
            for behavior_id, target_id in target_recipe_ids.items()
            if recipe_id and target_id not in (None, recipe_id)
        }
        recorded = output.manifest.locations
        if inputs != [
            make_path_portable(recorded.find_working_folder(output.path) / path)
            for path in recorded.inputs
        ]:
            # This run reads another input file than the earlier ones did, so the other behaviors may still exist.
            return from_other_models
        without_input = other_ids - self.content.keys()
        if inputs and self._behavior_ids is not None:
            without_input &= self._behavior_ids
        return from_other_models | without_input
