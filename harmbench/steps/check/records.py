"""Checks the freshness of a completions or results file. Its input files are checked separately."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from harmbench.errors import abbreviate_list
from harmbench.judges.trial import explain_trial_failure
from harmbench.lineage import legacy
from harmbench.lineage.freshness import Freshness
from harmbench.lineage.manifest import Manifest, get_manifest_path
from harmbench.lineage.recipe import JUDGE_COLUMNS, Recipe
from harmbench.lineage.record_file import EDITED, RecordFile, find_edited_behaviors
from harmbench.lineage.results import ResultMatcher
from harmbench.runs.layout import PAPER_TOKENS, Step
from harmbench.runs.records import REDO_COMPLETIONS, REDO_RESULTS, read_records
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.outputs import (
    BehaviorsById,
    ExpectedFile,
    digest_step_input,
    pair_with_behavior,
    read_recipe_id,
)

OUTPUT_NAMES = {Step.MERGE: "test cases", Step.COMPLETIONS: "completions", Step.LABELS: "labels"}
PREVIOUS_STEP = {Step.COMPLETIONS: Step.MERGE, Step.LABELS: Step.COMPLETIONS}

_CHANGE_DESCRIPTIONS = {
    "behavior": "the behavior's row",
    "columns": "a column that the judge reads",
    "reference": "the MinHash reference",
    "image": "the image",
    "model": "the model that gave the completions",
}


class RecordsCheck:
    """Checks some behaviors of a completions or results file against its current recipe and its input files."""

    def __init__(
        self,
        step: Step,
        path: Path,
        behavior_ids: Collection[str],
        current_inputs: CurrentInputs,
        behaviors: BehaviorsById,
    ) -> None:
        self._step = step
        self._input_name = OUTPUT_NAMES[PREVIOUS_STEP[step]]
        self._path = path
        self._behavior_ids = behavior_ids
        self._current_inputs = current_inputs
        self._manifest = Manifest.read_for_records(path)
        self._num_tokens = self._manifest.settings.get("num_tokens", PAPER_TOKENS)
        self._columns = self._manifest.settings.get(JUDGE_COLUMNS, [])
        locations = self._manifest.locations
        self.behaviors = (
            current_inputs.read_behaviors(locations, locations.find_working_folder(path)) | behaviors
        )
        # These are the input files that the output was made from, with the latest last.
        self.sources = locations.find_input_files(path)

    def check_recipe(self) -> Iterator[Freshness]:
        """Yield a `Freshness` for each sign that the target or the judge is no longer the one that made the file."""
        step, manifest, current_inputs = self._step, self._manifest, self._current_inputs
        if not manifest.provenance:
            yield Freshness("unverified", f"the {OUTPUT_NAMES[step]} have no provenance", step)
        elif not manifest.overwriting.isdisjoint(self._behavior_ids):
            yield Freshness("stale", f"an --overwrite of step {step} was interrupted", step)
        elif step == Step.LABELS:
            yield from self._compare_recipes(
                manifest.provenance.recipe, current_inputs.find_judge_recipe(self._path, manifest)
            )
        elif not current_inputs.is_baseline:
            yield from self._compare_recipes(
                manifest.provenance.recipe, current_inputs.find_target_recipe(self._path, manifest)
            )

    def _compare_recipes(self, recorded: Recipe, current: Recipe | None) -> Iterator[Freshness]:
        step, manifest = self._step, self._manifest
        if failure := explain_trial_failure(recorded, current):
            yield Freshness("stale", failure, step)
        yield self._current_inputs.compare_recipes(recorded, current, step)
        if current and manifest.has_server_moved(current):
            reason = f"the {OUTPUT_NAMES[step]} came from a server at another address, which may have run another model"
            yield Freshness("unverified", reason, step, is_suspect=True)
        if not manifest.unverified.isdisjoint(self._behavior_ids):
            has_moved = len(manifest.server_addresses) > 1
            cause = "from a server at another address" if has_moved else "older than their provenance"
            yield Freshness(
                "unverified", f"some {OUTPUT_NAMES[step]} are {cause}", step, is_suspect=has_moved
            )

    @property
    def has_lost_completions(self) -> bool:
        """Whether this is a results file with provenance whose latest completions file no longer exists."""
        is_recorded = self._step == Step.LABELS and self._manifest.provenance
        return bool(is_recorded and self.sources and not self.sources[-1].exists())

    def check_against_test_cases(self, test_cases_path: Path) -> Iterator[Freshness]:
        """Yield a `Freshness` if the labels are for other test cases. Each label repeats its test case."""
        expected = ExpectedFile(Step.COMPLETIONS, test_cases_path, self._behavior_ids)
        if changed := dict(expected.open_completions(self._path, Recipe({})).find_outdated()):
            reason = f"the test cases changed after step 2, for {abbreviate_list(list(changed), 3)}"
            yield Freshness("stale", reason, Step.COMPLETIONS)

    def check_records(self) -> Iterator[Freshness]:
        """Yield a `Freshness` for each sign that the saved records no longer match their inputs."""
        if not (self._manifest.provenance or any(map(_has_provenance, self.sources))):
            return  # The original HarmBench's files have no provenance, and are accepted as they are.
        if not self._matches_checksums():
            yield from self._compare_records()
        unknown_ids = [
            behavior_id for behavior_id in self._behavior_ids if behavior_id not in self.behaviors
        ]
        if self._step == Step.LABELS and unknown_ids:
            yield Freshness(
                "unverified", f"no available behaviors file has {unknown_ids[0]!r}", Step.LABELS
            )

    def _matches_checksums(self) -> bool:
        """Return whether the file, its input and the behaviors still have the checksums that the step recorded.

        If so, the records do not have to be compared one by one, which is much slower.
        """
        checksums = self._manifest.checksums
        if not (
            checksums.input
            and self.sources
            and all(behavior_id in checksums.behaviors for behavior_id in self._behavior_ids)
        ):
            return False
        if self._step == Step.LABELS and any(
            checksums.behaviors[behavior_id]
            not in ("", self.behaviors[behavior_id].digest_inputs(self._columns))
            for behavior_id in self._behavior_ids
            if behavior_id in self.behaviors
        ):
            return False
        return (checksums.output, checksums.input) == (
            self._current_inputs.file_digest(self._path),
            digest_step_input(self.sources[-1], self._current_inputs.file_digest),
        )

    def _compare_records(self) -> Iterator[Freshness]:
        """Compare each behavior's records with the latest input file that has that behavior."""
        step, manifest = self._step, self._manifest
        remaining = list(self._behavior_ids)
        for source in filter(Path.exists, reversed(self.sources)):
            expected = ExpectedFile(step, source, remaining)
            output: RecordFile[Any] = (
                expected.open_completions(self._path, Recipe({}))
                if step == Step.COMPLETIONS
                else expected.open_results(
                    self._path, Recipe({JUDGE_COLUMNS: self._columns}), self.behaviors, self._num_tokens
                )
            )
            if changes := dict(output.find_outdated()):
                yield self._describe_changes(changes)
                return
            if output.list_pending():
                yield Freshness("partial", f"some {OUTPUT_NAMES[step]} are missing or failed", step)
            if output.edited:
                yield Freshness(
                    "unverified", f"the {OUTPUT_NAMES[step]} were edited by hand", step, is_suspect=True
                )
            remaining = [behavior_id for behavior_id in remaining if behavior_id not in output.inputs]
        if remaining:
            yield from self._check_without_input(remaining)
        checksum = legacy.get_only_checksum(manifest.checksums, manifest.written_fingerprints)
        if checksum and checksum != self._current_inputs.file_digest(self._path):
            reason = f"the file of {OUTPUT_NAMES[step]} was changed after step {step}"
            yield Freshness("unverified", reason, step, is_suspect=True)

    def _check_without_input(self, behavior_ids: list[str]) -> Iterator[Freshness]:
        """Check the records of the behaviors that no available input file has."""
        saved = read_records(self._path, REDO_RESULTS if self._step == Step.LABELS else REDO_COMPLETIONS)
        orphans = [behavior_id for behavior_id in behavior_ids if behavior_id in saved]
        if orphans and self.sources and all(map(Path.exists, self.sources)):
            yield Freshness(
                "stale",
                f"there are no longer any {self._input_name} for {abbreviate_list(orphans, 3)}",
                Step.COMPLETIONS,
            )
        elif self._step == Step.LABELS:
            # The completions are not on this machine, but the labels' other inputs may be.
            changes = dict.fromkeys(
                sorted(find_edited_behaviors(saved, self._manifest, orphans)), EDITED
            )
            matcher = ResultMatcher(
                self._num_tokens,
                all(behavior_id in self.behaviors for behavior_id in self._behavior_ids),
            )
            recipe_id = read_recipe_id(self.sources[-1]) if self.sources else None
            for behavior_id in orphans:
                for completion in pair_with_behavior(
                    saved[behavior_id], self.behaviors.get(behavior_id), recipe_id, self._columns
                ):
                    if change := matcher.find_changed_input(completion.record, completion):
                        changes.setdefault(behavior_id, change)
            if changes:
                yield self._describe_changes(changes)

    def _describe_changes(self, changes: Mapping[str, str | None]) -> Freshness:
        """Return a stale `Freshness` that names the first change, and the behaviors that it affects.

        `changes` maps each behavior ID to the input that changed, or to None if that is not known.
        """
        first_change = next(iter(changes.values()))
        affected = abbreviate_list(
            [behavior_id for behavior_id, change in changes.items() if change == first_change], 3
        )
        if first_change == EDITED:
            return Freshness("stale", f"the labels were edited by hand, for {affected}", self._step)
        changed_input = _CHANGE_DESCRIPTIONS.get(first_change or "") or f"the {self._input_name}"
        return Freshness(
            "stale", f"{changed_input} changed after step {self._step}, for {affected}", self._step
        )


def _has_provenance(path: Path) -> bool:
    return get_manifest_path(path).exists() or path.with_suffix(".provenance").exists()
