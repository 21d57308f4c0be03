"""Finds the behaviors that flipped in a comparison, and reads the two answers to each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from harmbench.report.compare.differences import Comparison, Difference, compare
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.rows import CellRow
from harmbench.report.load.sections import Report
from harmbench.runs.corrections import Corrections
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
            else ("now resisted", "now broken")
        )
        return verbs[self.has_risen]


def _choose_example_rows(change: Difference, behavior_id: str) -> tuple[CellRow, CellRow] | None:
    """Choose the row from each side that shows a flip, or return None if either side has no transcripts.

    One is the first row whose final label is 1. The other has the same test case, if its side has such a row.
    """
    sides = [cell.transcripts_by_behavior.get(behavior_id, []) for cell in change.cells]
    if not all(sides):
        return None
    flagged = next(row for side in sides for row in side if row.final_label == 1)
    before, after = (
        min(side, key=lambda row: (row is not flagged, row.test_case != flagged.test_case))
        for side in sides
    )
    return CellRow(change.cells[0], before), CellRow(change.cells[1], after)


def find_flips(comparison: Comparison) -> Iterator[Flip]:
    """Yield each behavior that flipped. Regressions come first, and within each direction the attacks do."""
    changes = sorted(comparison.differences, key=lambda change: change.protocol.over_refusal)
    for has_risen, change in product((True, False), changes):
        for key in change.newly_broken if has_risen else change.newly_held:
            yield Flip(change, key, has_risen, _choose_example_rows(change, key))


def summarize_flips(flips: Sequence[Flip]) -> str:
    """Return a sentence with the number of flips of each kind."""
    totals = ", ".join(
        f"{count:,} {verb}" for verb, count in Counter(flip.verb for flip in flips).items()
    )
    return f"Of {len(flips):,} flip(s): {totals}." if flips else "No behavior flipped."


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
) -> ComparedReports:
    """Load the candidate and the baseline, and compare them. Without `baseline_dir`, they are the same report.

    Only the compared models are loaded, so that the warnings are about them alone. With `options.transcripts`, a second
    pass reads the transcripts of only the behaviors that flipped.
    """

    def load(options: ReportOptions) -> ComparedReports:
        if not baseline_dir:
            baseline = candidate = load_report(options.results_dir, replace(options, models=models))
        else:
            before, after = (models[:1], models[1:]) if models else (options.models, options.models)
            candidate = load_report(options.results_dir, replace(options, models=after))
            baseline = load_report(
                baseline_dir, replace(options, models=before, is_baseline=True, more_trees=())
            )
        comparison = compare(baseline, candidate, models)
        return ComparedReports(comparison, baseline, candidate)

    compared = load(replace(options, transcripts=False))
    corrections: Corrections = {}
    for cell in [*compared.baseline.cells, *compared.candidate.cells]:
        for key, labels in cell.corrected.corrections.items() if cell.corrected else ():
            corrections.setdefault(key, {}).update(labels)
    if corrections:
        # An answer that both sides gave must have the same label on both, whichever side it was corrected on.
        options = replace(options, shared_corrections=corrections)
        compared = load(replace(options, transcripts=False))
    flipped = {flip.behavior_id for flip in find_flips(compared.comparison)}
    if not (options.transcripts and flipped):
        return compared
    return load(
        replace(options, keeps_row=lambda row: row.behavior_id in flipped, most_transcripts=None)
    )
