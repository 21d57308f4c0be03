"""The state of a merged set of test cases."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from harmbench.errors import abbreviate_list
from harmbench.lineage.entries import BehaviorProvenance, RunProvenance, waste_of
from harmbench.lineage.freshness import CURRENT, Freshness, worst
from harmbench.lineage.saved_test_cases import SavedTestCases, parts_signature
from harmbench.lineage.waste import BROKEN, waste_above
from harmbench.runs.layout import Step
from harmbench.steps.state.current_inputs import CurrentInputs, Rows


class MergedSetCheck:
    def __init__(
        self, path: Path, behavior_ids: Collection[str], current_inputs: CurrentInputs, rows: Rows
    ) -> None:
        self._path = path
        self._ids = behavior_ids
        self._current_inputs = current_inputs
        self._rows = rows
        self._manifest = current_inputs.manifest_in(path.parent)
        self._runs = self._wanted_runs()

    def _wanted_runs(self) -> list[str | None] | None:
        """Those that belong in the merged set. None means all that there are."""
        stamps, planned = (
            self._manifest.stamps.values(),
            self._current_inputs.experiment(self._path.parent),
        )
        provenances = {stamp.provenance for stamp in stamps if stamp.provenance}
        is_numbered = any(stamp.run_id for stamp in stamps)
        if not (is_numbered or any(provenance.inputs.keeps_runs_apart for provenance in provenances)):
            return None
        if planned and planned.runs:
            return planned.runs
        # An entry with no run IDs has dropped those that it once had, but says nothing of runs made by hand.
        if planned and is_numbered and any(provenance.origin.pipeline for provenance in provenances):
            return [None]
        return self._manifest.seal.runs

    @cached_property
    def _saved(self) -> SavedTestCases:
        """This reads every behavior's file, so it is left until something looks amiss."""
        saved = SavedTestCases(self._path.parent)
        saved.merged_runs = self._runs
        return saved

    def state(self) -> Freshness:
        if self._path.name != "test_cases.json" or not self._manifest.stamps:
            return Freshness("unverified", "the test cases have no provenance", Step.TEST_CASES)
        state = self._state_of_chosen()
        if state.kind != "stale":
            return state
        # Step 1 also refuses to go on beside newer test cases of another recipe.
        newest = [stamp for stamp in self._saved.stamps_in(None) if stamp.provenance][-1:]
        return worst(state, *(self._state_of_stamps(stamp.provenance, newest) for stamp in newest))

    def _state_of_chosen(self) -> Freshness:
        wanted = set(self._ids)
        by_provenance: dict[RunProvenance | None, list[BehaviorProvenance]] = {}
        for stamp in self._manifest.stamps.values():
            if stamp.behavior_id in wanted and (not self._runs or stamp.run_id in self._runs):
                by_provenance.setdefault(stamp.provenance, []).append(stamp)
        state = worst(
            *(self._state_of_stamps(provenance, stamps) for provenance, stamps in by_provenance.items())
        )
        if state.kind == "stale":
            return state
        chosen = [stamp for stamps in by_provenance.values() for stamp in stamps]
        if breakdowns := waste_above(BROKEN, waste_of(chosen)):
            state = worst(state, Freshness("partial", "; ".join(breakdowns.values()), Step.TEST_CASES))
        stamped = wanted & self._manifest.behavior_ids()
        if wanted - stamped and not (wanted - stamped).isdisjoint(self._saved.top_level):
            state = worst(
                state, Freshness("unverified", "some test cases have no provenance", Step.TEST_CASES)
            )
        return worst(self._state_of_runs(stamped), self._state_of_merge(), state)

    def _state_of_stamps(
        self, provenance: RunProvenance | None, stamps: list[BehaviorProvenance]
    ) -> Freshness:
        """A stamp outlives its file, so a stale one counts only if its test cases are still here."""
        if provenance is None:
            if cut_short := [stamp.behavior_id for stamp in stamps if self._saved.holds(stamp)]:
                return Freshness(
                    "stale",
                    f"step 1 was interrupted before it had saved {abbreviate_list(cut_short, 3)}",
                    Step.TEST_CASES,
                )
            return CURRENT
        folder = provenance.origin.working_folder(self._path.parent)
        recipe, row_inputs = self._current_inputs.method(provenance, self._path.parent, folder)
        state = self._current_inputs.compare(provenance.recipe, recipe, Step.TEST_CASES)
        if state.kind == "stale":
            return state if any(map(self._saved.holds, stamps)) else CURRENT

        rows = self._current_inputs.rows(provenance.origin, folder) | self._rows
        for stamp in stamps:
            row = rows.get(stamp.behavior_id)
            if (
                row
                and (change := stamp.row_change(row.behavior, row_inputs))
                and self._saved.holds(stamp)
            ):
                return Freshness(
                    "stale",
                    f"the {change} of the behavior {stamp.behavior_id!r} changed after step 1",
                    Step.TEST_CASES,
                )
        if failed := [stamp.behavior_id for stamp in stamps if stamp.failed_requests]:
            return Freshness(
                "partial",
                f"requests failed while step 1 worked on {abbreviate_list(failed, 3)}",
                Step.TEST_CASES,
            )
        if any(stamp.unverified for stamp in stamps):
            return worst(
                state,
                Freshness(
                    "unverified", "step 1 went on from an earlier release's checkpoint", Step.TEST_CASES
                ),
            )
        return state

    def _state_of_runs(self, stamped: set[str]) -> Freshness:
        for run_id in self._runs or ():
            unstamped = [key for key in stamped if (run_id, key) not in self._manifest.stamps]
            if any(self._saved.cases_of(key, run_id) is None for key in unstamped):
                return Freshness(
                    "stale", f"the test cases lack run {run_id or 'with no ID'}", Step.TEST_CASES
                )
        return CURRENT

    def _state_of_merge(self) -> Freshness:
        merge = self._manifest.seal
        if merge.output and not self._manifest.since_merge and self._runs in (None, merge.runs):
            now = (
                self._current_inputs.file_digest(self._path),
                parts_signature(self._path.parent, self._manifest),
            )
            if now == (merge.output, merge.input):
                return self._state_of_edits(merge.edited)
        if unmerged := self._saved.unmerged(self._ids):
            reason = f"the merged test cases are not those of step 1's runs, for {abbreviate_list(unmerged, 3)}"
            return Freshness("stale", reason, Step.MERGE)
        return self._state_of_edits([stamp.behavior_id for stamp in self._saved.edited()])

    def _state_of_edits(self, edited: list[str]) -> Freshness:
        if set(edited).isdisjoint(self._ids):
            return CURRENT
        return Freshness(
            "unverified", "some test cases were edited by hand", Step.TEST_CASES, is_suspect=True
        )
