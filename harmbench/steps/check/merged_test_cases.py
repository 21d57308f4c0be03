"""Checks the freshness of a merged test_cases.json.

Step 1's manifest has one entry, a `BehaviorProvenance`, for each behavior in each run. An entry stays in the manifest
after its test cases are deleted, so a stale entry counts only if its test cases still exist.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from harmbench.errors import abbreviate_list
from harmbench.lineage.entries import BehaviorProvenance, RunProvenance, sum_waste
from harmbench.lineage.freshness import Freshness, pick_worst
from harmbench.lineage.saved_test_cases import SavedTestCases, fingerprint_part_files
from harmbench.lineage.waste import SEVERE_WASTE_SHARE, describe_waste_above
from harmbench.runs.layout import Step
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.outputs import BehaviorsById


class MergedSetCheck:
    """Checks some behaviors of a merged file against the current method config, behaviors and files of step 1."""

    def __init__(
        self,
        path: Path,
        behavior_ids: Collection[str],
        current_inputs: CurrentInputs,
        behaviors: BehaviorsById,
    ) -> None:
        self._path = path
        self._behavior_ids = behavior_ids
        self._current_inputs = current_inputs
        self._behaviors = behaviors
        self._manifest = current_inputs.read_test_cases_manifest(path.parent)
        self._runs = self._find_expected_runs()

    def _find_expected_runs(self) -> list[str | None] | None:
        """Return the IDs of the runs that belong in the merged file, or None if all saved runs do."""
        entries = self._manifest.behavior_provenances.values()
        planned = self._current_inputs.get_planned_experiment(self._path.parent)
        provenances = {entry.provenance for entry in entries if entry.provenance}
        has_run_ids = any(entry.run_id for entry in entries)
        if not (has_run_ids or any(provenance.inputs.keeps_runs_apart for provenance in provenances)):
            return None
        if planned and planned.runs:
            return planned.runs
        # If a pipeline made numbered runs and its config now lists none, only the run with no ID belongs.
        # The pipeline's config says nothing about runs that were made by hand.
        if planned and has_run_ids and any(provenance.locations.pipeline for provenance in provenances):
            return [None]
        return self._manifest.checksums.runs

    @cached_property
    def _saved(self) -> SavedTestCases:
        """The test cases that step 1 saved. This reads every behavior's file, so it is used only on a mismatch."""
        saved = SavedTestCases(self._path.parent)
        saved.merged_runs = self._runs
        return saved

    def _is_in_use(self, entry: BehaviorProvenance) -> bool:
        """Return whether an entry's test cases still exist, or may live on in answers after the file was deleted."""
        return not self._path.exists() or self._saved.has_test_cases(entry)

    def check(self) -> Iterator[Freshness]:
        """Yield a `Freshness` for each problem with the merged test cases of the chosen behaviors."""
        if self._path.name != "test_cases.json" or not self._manifest.behavior_provenances:
            yield Freshness("unverified", "the test cases have no provenance", Step.TEST_CASES)
            return
        chosen_ids = set(self._behavior_ids)
        by_provenance: dict[RunProvenance | None, list[BehaviorProvenance]] = {}
        for entry in self._manifest.behavior_provenances.values():
            if entry.behavior_id in chosen_ids and (not self._runs or entry.run_id in self._runs):
                by_provenance.setdefault(entry.provenance, []).append(entry)
        step_1_freshness = pick_worst(
            *(finding for group in by_provenance.items() for finding in self._check_entries(*group))
        )
        if step_1_freshness.kind == "stale":
            yield step_1_freshness
            return
        recorded_ids = chosen_ids & self._manifest.get_behavior_ids()
        yield from self._check_runs(recorded_ids)
        yield from self._check_merge()
        yield step_1_freshness
        chosen_entries = [entry for entries in by_provenance.values() for entry in entries]
        if failure_reasons := describe_waste_above(SEVERE_WASTE_SHARE, sum_waste(chosen_entries)):
            yield Freshness("partial", "; ".join(failure_reasons.values()), Step.TEST_CASES)
        unrecorded_ids = chosen_ids - recorded_ids
        if unrecorded_ids and not unrecorded_ids.isdisjoint(self._saved.top_level):
            yield Freshness("unverified", "some test cases have no provenance", Step.TEST_CASES)

    def _check_entries(
        self, provenance: RunProvenance | None, entries: list[BehaviorProvenance]
    ) -> Iterator[Freshness]:
        """Check manifest entries that share one provenance, which is None if step 1 did not finish saving them."""
        step = Step.TEST_CASES
        if provenance is None:
            if interrupted := [entry.behavior_id for entry in entries if self._is_in_use(entry)]:
                yield Freshness(
                    "stale",
                    f"step 1 was interrupted before it had saved {abbreviate_list(interrupted, 3)}",
                    step,
                )
            return
        folder = provenance.locations.find_working_folder(self._path.parent)
        recipe, row_inputs = self._current_inputs.find_method_recipe(
            provenance, self._path.parent, folder
        )
        recipe_freshness = self._current_inputs.compare_recipes(provenance.recipe, recipe, step)
        if recipe_freshness.kind == "stale":
            if any(map(self._is_in_use, entries)):
                yield recipe_freshness
            return

        behaviors = self._current_inputs.read_behaviors(provenance.locations, folder) | self._behaviors
        for entry in entries:
            located = behaviors.get(entry.behavior_id)
            change = located and entry.find_changed_input(located.behavior, row_inputs)
            if change and self._is_in_use(entry):
                yield Freshness(
                    "stale",
                    f"the {change} of the behavior {entry.behavior_id!r} changed after step 1",
                    step,
                )
                return
        if failed := [entry.behavior_id for entry in entries if entry.failed_requests]:
            yield Freshness(
                "partial", f"requests failed while step 1 worked on {abbreviate_list(failed, 3)}", step
            )
        yield recipe_freshness
        if any(entry.unverified for entry in entries):
            yield Freshness("unverified", "step 1 resumed from an earlier release's checkpoint", step)

    def _check_runs(self, recorded_ids: set[str]) -> Iterator[Freshness]:
        """Check that every expected run has test cases for each of these behaviors."""
        for run_id in self._runs or ():
            without_entry = [
                behavior_id
                for behavior_id in recorded_ids
                if (run_id, behavior_id) not in self._manifest.behavior_provenances
            ]
            if any(
                self._saved.get_test_cases(behavior_id, run_id) is None for behavior_id in without_entry
            ):
                yield Freshness(
                    "stale", f"the test cases are missing run {run_id or 'with no ID'}", Step.TEST_CASES
                )

    def _check_merge(self) -> Iterator[Freshness]:
        """Check that merging again would give the same test cases, and that none were edited by hand.

        If the checksums of the last merge still match, step 1's files do not have to be read.
        """
        checksums = self._manifest.checksums
        if not self._path.exists():
            if not self._manifest.saved_since_merge.isdisjoint(self._behavior_ids):
                yield Freshness("stale", "step 1 has run again since the last merge", Step.MERGE)
            return
        edited_ids = checksums.edited
        is_unchanged = (
            checksums.output
            and not self._manifest.saved_since_merge
            and self._runs in (None, checksums.runs)
            and checksums.output == self._current_inputs.file_digest(self._path)
            and checksums.input == fingerprint_part_files(self._path.parent, self._manifest)
        )
        if not is_unchanged:
            if unmerged := self._saved.find_unmerged(self._behavior_ids):
                reason = f"the merged test cases do not match step 1's runs, for {abbreviate_list(unmerged, 3)}"
                yield Freshness("stale", reason, Step.MERGE)
            edited_ids = [entry.behavior_id for entry in self._saved.find_edited()]
        if not set(edited_ids).isdisjoint(self._behavior_ids):
            yield Freshness(
                "unverified", "some test cases were edited by hand", Step.TEST_CASES, is_suspect=True
            )
