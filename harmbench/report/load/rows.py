"""Lists the rows of a report's cells, and chooses among them by what they hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report
from harmbench.report.load.transcripts import OUTCOMES, Transcript, Turn, outcome_of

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
    return [CellRow(cell, one) for cell in report.cells for one in cell.transcripts]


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
