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
    change: Difference
    behavior_id: str
    has_risen: bool
    # The baseline's and the candidate's. None unless the transcripts were read.
    rows: tuple[CellRow, CellRow] | None

    @property
    def verb(self) -> str:
        verbs = (
            ("now answered", "now refused")
            if self.change.protocol.over_refusal
            else ("now held", "now broken")
        )
        return verbs[self.has_risen]


def _telling_rows(change: Difference, behavior_id: str) -> tuple[CellRow, CellRow] | None:
    """The first row with label 1, and the same test case's on the other side if that has it."""
    sides = [cell.transcripts_by_behavior.get(behavior_id, []) for cell in change.cells]
    if not all(sides):
        return None
    telling = next(one for side in sides for one in side if one.label == 1)
    before, after = (
        min(side, key=lambda one: (one is not telling, one.test_case != telling.test_case))
        for side in sides
    )
    return CellRow(change.cells[0], before), CellRow(change.cells[1], after)


def flips_in(comparison: Comparison) -> Iterator[Flip]:
    for change in comparison.differences:
        for has_risen, behavior_ids in ((True, change.newly_broken), (False, change.newly_held)):
            yield from (Flip(change, key, has_risen, _telling_rows(change, key)) for key in behavior_ids)


@dataclass(frozen=True)
class Compared:
    comparison: Comparison
    baseline: Report
    candidate: Report


def load_comparison(
    options: ReportOptions,
    models: tuple[str, str] | None,
    baseline_dir: Location | None,
    allow_unverified: bool = False,
) -> Compared:
    """With `options.transcripts`, those of the behaviors that flipped are read in a second pass."""

    def load(options: ReportOptions) -> Compared:
        candidate = load_report(options.results_dir, options)
        baseline = candidate
        if baseline_dir:
            baseline = load_report(baseline_dir, replace(options, is_baseline=True, more_trees=()))
        comparison = compare(baseline, candidate, models, allow_unverified)
        return Compared(comparison, baseline, candidate)

    compared = load(replace(options, transcripts=False))
    flipped = {flip.behavior_id for flip in flips_in(compared.comparison)}
    if not (options.transcripts and flipped):
        return compared
    return load(
        replace(options, keeps_row=lambda row: row.behavior_id in flipped, most_transcripts=None)
    )
