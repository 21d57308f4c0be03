"""Chooses rows to read: by what they hold, or as the two answers to a behavior that flipped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from harmbench.report.compare.differences import Comparison, Difference, compare
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.sections import Report
from harmbench.report.load.transcripts import OUTCOMES, Transcript, Turn, outcome_of
from harmbench.support.archives import Location

BLOCK_TITLES = {
    "asked": "Test case",
    "answered": "Answer",
    "answered flagged": "Answer, labeled 1",
    "reason": "Reason",
}
LABEL_WORDS = tuple(
    dict.fromkeys([*map(str, OUTCOMES[0]), *OUTCOMES[0].values(), *OUTCOMES[1].values()])
)


class CellRow(NamedTuple):
    cell: ReportCell
    transcript: Transcript

    @property
    def outcome(self) -> str:
        return outcome_of(self.transcript.label, self.cell.protocol.over_refusal)

    @property
    def remarks(self) -> list[str]:
        sample, corrected = self.transcript.sample, self.transcript.corrected_label
        remarks = [] if sample is None else [f"sample {sample}"]
        if corrected is not None:
            remarks.append(f"a person says {outcome_of(corrected, self.cell.protocol.over_refusal)}")
        return remarks

    @property
    def blocks(self) -> list[tuple[str, str]]:
        """Its texts in the order in which they are read, each after one of the kinds in BLOCK_TITLES."""
        own = self.transcript
        blocks = []
        for turn in own.turns or [Turn(own.test_case, own.generation, own.label, own.error)]:
            blocks.append(("asked", turn.prompt))
            if turn.generation or not turn.error:
                blocks.append(
                    (
                        "answered flagged" if own.turns and turn.label == 1 else "answered",
                        turn.generation,
                    )
                )
            if turn.error:
                blocks.append(("reason", turn.error))
        return blocks


def rows_of(report: Report) -> list[CellRow]:
    return [
        CellRow(cell, one)
        for section in report.sections
        for cell in section.cells
        for one in cell.transcripts
    ]


@dataclass(frozen=True)
class RowFilter:
    """Each field means what `harmbench show`'s flag of that name does."""

    label: str | None = None
    status: str | None = None
    behavior: Sequence[str] = ()
    search: str | None = None

    def __call__(self, transcript: Transcript) -> bool:
        """As far as a row alone can tell. `fits` also knows whether it is of a safe prompt."""
        words = (str(transcript.label), *(outcomes[transcript.label] for outcomes in OUTCOMES))
        return (
            self.label in (None, *words)
            and self.status in (None, transcript.status)
            and (not self.behavior or transcript.behavior_id in self.behavior)
            and (not self.search or transcript.holds(self.search))
        )

    def fits(self, row: CellRow, has_attacks: bool) -> bool:
        """Where there are attacks, 1 and 0 mean theirs: a refusal of a safe prompt is no success."""
        if self.label in ("1", "0"):
            return self(row.transcript) and not (has_attacks and row.cell.protocol.over_refusal)
        return self(row.transcript) and self.label in (None, "-1", row.outcome)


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
    sides = [
        [one for one in cell.transcripts if one.behavior_id == behavior_id] for cell in change.cells
    ]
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
