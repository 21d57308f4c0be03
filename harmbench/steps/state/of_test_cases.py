"""The state of a merged set of test cases."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from harmbench.errors import some_of
from harmbench.runs.lineage import CURRENT, State, worst
from harmbench.runs.stamps import Making, Stamp
from harmbench.runs.test_case_files import SavedTestCases, parts_signature
from harmbench.steps.state.present import Present, Rows


class MergedSetCheck:
    def __init__(self, path: Path, behavior_ids: Collection[str], present: Present, rows: Rows) -> None:
        self._path = path
        self._ids = behavior_ids
        self._present = present
        self._rows = rows
        self._stamps = present.stamps(path.parent)
        self._runs = self._wanted_runs()

    def _wanted_runs(self) -> list[str | None] | None:
        """Those that belong in the merged set. None means all that there are."""
        stamps, planned = self._stamps.latest.values(), self._present.experiment(self._path.parent)
        makings = {stamp.making for stamp in stamps if stamp.making}
        is_numbered = any(stamp.run_id for stamp in stamps)
        if not (is_numbered or any(making.inputs.keeps_runs_apart for making in makings)):
            return None
        if planned and planned.runs:
            return planned.runs
        # An entry with no run IDs has dropped those that it once had, but says nothing of runs made by hand.
        if planned and is_numbered and any(making.origin.pipeline for making in makings):
            return [None]
        return self._stamps.merge.runs

    @cached_property
    def _saved(self) -> SavedTestCases:
        """This reads every behaviour's file, so it is left until something looks amiss."""
        saved = SavedTestCases(self._path.parent)
        saved.merged_runs = self._runs
        return saved

    def state(self) -> State:
        if self._path.name != "test_cases.json" or not self._stamps.latest:
            return State("unverified", "the test cases have no provenance", "1")
        state = self._state_of_chosen()
        if state.kind != "stale":
            return state
        # Step 1 also refuses to go on beside newer test cases of another recipe.
        newest = [stamp for stamp in self._saved.stamps_in(None) if stamp.making][-1:]
        return worst(state, *(self._state_of_stamps(stamp.making, newest) for stamp in newest))

    def _state_of_chosen(self) -> State:
        wanted = set(self._ids)
        by_making: dict[Making | None, list[Stamp]] = {}
        for stamp in self._stamps.latest.values():
            if stamp.behavior_id in wanted and (not self._runs or stamp.run_id in self._runs):
                by_making.setdefault(stamp.making, []).append(stamp)
        state = worst(*(self._state_of_stamps(making, stamps) for making, stamps in by_making.items()))
        if state.kind == "stale":
            return state
        stamped = wanted & self._stamps.behavior_ids()
        if wanted - stamped and not (wanted - stamped).isdisjoint(self._saved.top_level):
            state = worst(state, State("unverified", "some test cases have no provenance", "1"))
        return worst(self._state_of_runs(stamped), self._state_of_merge(), state)

    def _state_of_stamps(self, making: Making | None, stamps: list[Stamp]) -> State:
        """A stamp outlives its file, so a stale one counts only if its test cases are still here."""
        if making is None:
            if cut_short := [stamp.behavior_id for stamp in stamps if self._saved.holds(stamp)]:
                return State("stale", f"step 1 was interrupted while saving {some_of(cut_short, 3)}", "1")
            return CURRENT
        folder = making.origin.working_folder(self._path.parent)
        recipe, row_inputs = self._present.method(making, self._path.parent, folder)
        state = self._present.compare(making.recipe, recipe, "1")
        if state.kind == "stale":
            return state if any(map(self._saved.holds, stamps)) else CURRENT

        rows = self._present.rows(making.origin, folder) | self._rows
        for stamp in stamps:
            row = rows.get(stamp.behavior_id)
            if row and (change := stamp.row_change(row.behavior, row_inputs)) and self._saved.holds(stamp):
                return State("stale", f"the {change} of the behaviour {stamp.behavior_id!r} changed after step 1", "1")
        if failed := [stamp.behavior_id for stamp in stamps if stamp.failed_requests]:
            return State("partial", f"requests failed while step 1 worked on {some_of(failed, 3)}", "1")
        if any(stamp.unverified for stamp in stamps):
            return worst(state, State("unverified", "step 1 went on from an earlier release's checkpoint", "1"))
        return state

    def _state_of_runs(self, stamped: set[str]) -> State:
        for run_id in self._runs or ():
            unstamped = [key for key in stamped if (run_id, key) not in self._stamps.latest]
            if any(self._saved.cases_of(key, run_id) is None for key in unstamped):
                return State("stale", f"the test cases lack run {run_id or 'with no ID'}", "1")
        return CURRENT

    def _state_of_merge(self) -> State:
        merge = self._stamps.merge
        if merge.output and not self._stamps.since_merge and self._runs in (None, merge.runs):
            now = self._present.file_digest(self._path), parts_signature(self._path.parent, self._stamps)
            if now == (merge.output, merge.parts):
                return CURRENT
        if unmerged := self._saved.unmerged(self._ids):
            reason = f"the merged test cases are not those of step 1's runs, for {some_of(unmerged, 3)}"
            return State("stale", reason, "1.5")
        return CURRENT
