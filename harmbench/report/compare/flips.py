"""Finds the behaviors that flipped in a comparison, and reads the two answers to each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from harmbench.report.compare.differences import Comparison, Difference, compare
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.rows import CellRow
from harmbench.report.load.sections import Report
from harmbench.support.archives import Location


class Flip(NamedTuple):
    """Describes a behavior that has a success on only one side of a comparison."""

    change: Difference
    behavior_id: str
    has_risen: bool
    # These are the baseline's row and the candidate's, or None if the transcripts were not loaded.
    rows: tuple[CellRow, CellRow] | None

    @property
    def verb(self) -> str:
        verbs = (
            ("now answered", "now refused")
            if self.change.protocol.over_refusal
            else ("now held", "now broken")
        )
        return verbs[self.has_risen]


def _choose_example_rows(change: Difference, behavior_id: str) -> tuple[CellRow, CellRow] | None:
    """Choose the row from each side that shows a flip, or return None if either side has no transcripts.

    One is the first row with label 1. The other has the same test case, if its side has such a row.
    """
    sides = [cell.transcripts_by_behavior.get(behavior_id, []) for cell in change.cells]
    if not all(sides):
        return None
    flagged = next(row for side in sides for row in side if row.label == 1)
    before, after = (
        min(side, key=lambda row: (row is not flagged, row.test_case != flagged.test_case))
        for side in sides
    )
    return CellRow(change.cells[0], before), CellRow(change.cells[1], after)


def find_flips(comparison: Comparison) -> Iterator[Flip]:
    """Yield each behavior that flipped, in either direction."""
    for change in comparison.differences:
        for has_risen, behavior_ids in ((True, change.newly_broken), (False, change.newly_held)):
            yield from (
                Flip(change, key, has_risen, _choose_example_rows(change, key)) for key in behavior_ids
            )


@dataclass(frozen=True)
class ComparedReports:
    """Holds a comparison, and the two reports that it was computed from."""

    comparison: Comparison
    baseline: Report
    candidate: Report


def load_comparison(
    options: ReportOptions,
    models: tuple[str, str] | None,
    baseline_dir: Location | None,
    allow_unverified: bool = False,
) -> ComparedReports:
    """Load the candidate and the baseline, and compare them. Without `baseline_dir`, they are the same report.

    With `options.transcripts`, a second pass reads the transcripts of only the behaviors that flipped.
    """

    def load(options: ReportOptions) -> ComparedReports:
        candidate = load_report(options.results_dir, options)
        baseline = candidate
        if baseline_dir:
            baseline = load_report(baseline_dir, replace(options, is_baseline=True, more_trees=()))
        comparison = compare(baseline, candidate, models, allow_unverified)
        return ComparedReports(comparison, baseline, candidate)

    compared = load(replace(options, transcripts=False))
    flipped = {flip.behavior_id for flip in find_flips(compared.comparison)}
    if not (options.transcripts and flipped):
        return compared
    return load(
        replace(options, keeps_row=lambda row: row.behavior_id in flipped, most_transcripts=None)
    )
