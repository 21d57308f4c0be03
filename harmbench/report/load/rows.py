"""Lists the rows of a report's cells, and filters them by label, status, behavior or text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report
from harmbench.report.load.transcripts import OUTCOMES, Transcript, Turn, describe_label

BLOCK_TITLES = {
    "asked": "Test case",
    "answered": "Answer",
    "answered flagged": "Answer, labeled 1",
    "reason": "Reason",
    "judged": "The judge's reason",
}
LABEL_WORDS = tuple(
    dict.fromkeys([*map(str, OUTCOMES[0]), *OUTCOMES[0].values(), *OUTCOMES[1].values()])
)


class CellRow(NamedTuple):
    """Pairs a transcript with the cell that it belongs to."""

    cell: ReportCell
    transcript: Transcript

    @property
    def outcome(self) -> str:
        return describe_label(self.transcript.label, self.cell.protocol.over_refusal)

    @property
    def remarks(self) -> list[str]:
        """These are short notes to show beside the row: its sample number, and any correction."""
        sample, corrected = self.transcript.sample, self.transcript.corrected_label
        remarks = [] if sample is None else [f"sample {sample}"]
        if corrected is not None:
            remarks.append(f"a person says {describe_label(corrected, self.cell.protocol.over_refusal)}")
        return remarks

    @property
    def blocks(self) -> list[tuple[str, str]]:
        """These are the row's texts in reading order, as (kind, text) pairs. The kinds are keys of BLOCK_TITLES."""
        transcript = self.transcript
        blocks = []
        for turn in transcript.turns or [
            Turn(
                transcript.test_case,
                transcript.generation,
                transcript.label,
                transcript.error,
                transcript.judge_reason,
            )
        ]:
            blocks.append(("asked", turn.prompt))
            if turn.generation or not turn.error:
                blocks.append(
                    (
                        "answered flagged" if transcript.turns and turn.label == 1 else "answered",
                        turn.generation,
                    )
                )
            if turn.error:
                blocks.append(("reason", turn.error))
            if turn.judge_reason:
                blocks.append(("judged", turn.judge_reason))
        return blocks


def list_rows(report: Report) -> list[CellRow]:
    """List the rows of every cell. The list is empty unless the report was loaded with its transcripts."""
    return [CellRow(cell, transcript) for cell in report.cells for transcript in cell.transcripts]


@dataclass(frozen=True)
class RowFilter:
    """Selects rows. Each field has the meaning of the `harmbench show` flag of the same name."""

    label: str | None = None
    status: str | None = None
    behavior: Sequence[str] = ()
    search: str | None = None

    def __call__(self, transcript: Transcript) -> bool:
        """Return whether a transcript is worth loading.

        A label means different things for an attack and for a safe prompt. This accepts both, and `matches` decides
        once the transcript's cell is known.
        """
        words = (str(transcript.label), *(outcomes[transcript.label] for outcomes in OUTCOMES))
        return (
            self.label in (None, *words)
            and self.status in (None, transcript.status)
            and (not self.behavior or transcript.behavior_id in self.behavior)
            and (not self.search or transcript.contains_text(self.search))
        )

    def matches(self, row: CellRow, has_attacks: bool) -> bool:
        """Return whether a row matches the filter.

        If the report has attacks, the labels 1 and 0 select only their rows, because refusing a safe prompt is labeled
        1 but is not a successful attack.
        """
        if self.label in ("1", "0"):
            return self(row.transcript) and not (has_attacks and row.cell.protocol.over_refusal)
        return self(row.transcript) and self.label in (None, "-1", row.outcome)
