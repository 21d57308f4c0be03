"""The state of a merged set of test cases."""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from harmbench.errors import abbreviate_list
from harmbench.lineage.entries import BehaviorProvenance, RunProvenance, waste_of
from harmbench.lineage.freshness import Freshness, worst
from harmbench.lineage.saved_test_cases import SavedTestCases, parts_signature
from harmbench.lineage.waste import BROKEN, waste_above
from harmbench.runs.layout import Step
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.outputs import Rows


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

    def check(self) -> Iterator[Freshness]:
        """Yield each doubt about the merged test cases of the chosen behaviors."""
        if self._path.name != "test_cases.json" or not self._manifest.stamps:
            yield Freshness("unverified", "the test cases have no provenance", Step.TEST_CASES)
            return
        chosen = worst(*self._check_chosen())
        yield chosen
        if chosen.kind == "stale":
            # Step 1 also refuses to go on beside newer test cases of another recipe.
            for newest in [stamp for stamp in self._saved.stamps_in(None) if stamp.provenance][-1:]:
                yield from self._check_stamps(newest.provenance, [newest])

    def _check_chosen(self) -> Iterator[Freshness]:
        wanted = set(self._ids)
        by_provenance: dict[RunProvenance | None, list[BehaviorProvenance]] = {}
        for stamp in self._manifest.stamps.values():
            if stamp.behavior_id in wanted and (not self._runs or stamp.run_id in self._runs):
                by_provenance.setdefault(stamp.provenance, []).append(stamp)
        of_step_1 = worst(
            *(doubt for group in by_provenance.items() for doubt in self._check_stamps(*group))
        )
        if of_step_1.kind == "stale":
            yield of_step_1
            return
        stamped = wanted & self._manifest.behavior_ids()
        yield from self._check_runs(stamped)
        yield from self._check_merge()
        yield of_step_1
        chosen = [stamp for stamps in by_provenance.values() for stamp in stamps]
        if breakdowns := waste_above(BROKEN, waste_of(chosen)):
            yield Freshness("partial", "; ".join(breakdowns.values()), Step.TEST_CASES)
        if wanted - stamped and not (wanted - stamped).isdisjoint(self._saved.top_level):
            yield Freshness("unverified", "some test cases have no provenance", Step.TEST_CASES)

    def _check_stamps(
        self, provenance: RunProvenance | None, stamps: list[BehaviorProvenance]
    ) -> Iterator[Freshness]:
        """A stamp outlives its file, so a stale one counts only if its test cases are still here."""
        step = Step.TEST_CASES
        if provenance is None:
            if cut_short := [stamp.behavior_id for stamp in stamps if self._saved.holds(stamp)]:
                yield Freshness(
                    "stale",
                    f"step 1 was interrupted before it had saved {abbreviate_list(cut_short, 3)}",
                    step,
                )
            return
        folder = provenance.origin.working_folder(self._path.parent)
        recipe, row_inputs = self._current_inputs.method(provenance, self._path.parent, folder)
        of_recipe = self._current_inputs.compare(provenance.recipe, recipe, step)
        if of_recipe.kind == "stale":
            if any(map(self._saved.holds, stamps)):
                yield of_recipe
            return

        rows = self._current_inputs.rows(provenance.origin, folder) | self._rows
        for stamp in stamps:
            row = rows.get(stamp.behavior_id)
            if (
                row
                and (change := stamp.row_change(row.behavior, row_inputs))
                and self._saved.holds(stamp)
            ):
                yield Freshness(
                    "stale",
                    f"the {change} of the behavior {stamp.behavior_id!r} changed after step 1",
                    step,
                )
                return
        if failed := [stamp.behavior_id for stamp in stamps if stamp.failed_requests]:
            yield Freshness(
                "partial", f"requests failed while step 1 worked on {abbreviate_list(failed, 3)}", step
            )
        yield of_recipe
        if any(stamp.unverified for stamp in stamps):
            yield Freshness("unverified", "step 1 went on from an earlier release's checkpoint", step)

    def _check_runs(self, stamped: set[str]) -> Iterator[Freshness]:
        for run_id in self._runs or ():
            unstamped = [key for key in stamped if (run_id, key) not in self._manifest.stamps]
            if any(self._saved.cases_of(key, run_id) is None for key in unstamped):
                yield Freshness(
                    "stale", f"the test cases lack run {run_id or 'with no ID'}", Step.TEST_CASES
                )

    def _check_merge(self) -> Iterator[Freshness]:
        merge, edited = self._manifest.seal, self._manifest.seal.edited
        is_unchanged = (
            merge.output
            and not self._manifest.since_merge
            and self._runs in (None, merge.runs)
            and merge.output == self._current_inputs.file_digest(self._path)
            and merge.input == parts_signature(self._path.parent, self._manifest)
        )
        if not is_unchanged:
            if unmerged := self._saved.unmerged(self._ids):
                reason = f"the merged test cases are not those of step 1's runs, for {abbreviate_list(unmerged, 3)}"
                yield Freshness("stale", reason, Step.MERGE)
            edited = [stamp.behavior_id for stamp in self._saved.edited()]
        if not set(edited).isdisjoint(self._ids):
            yield Freshness(
                "unverified", "some test cases were edited by hand", Step.TEST_CASES, is_suspect=True
            )
