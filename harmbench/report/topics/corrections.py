"""The sheet on which a person corrects labels, and how it gets back to the results."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from harmbench.errors import UserError, abbreviate_list
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.rows import CellRow, rows_of
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.audit import AUDIT_ID, QUESTIONS, audit_rows, cell_tag, read_marks
from harmbench.report.topics.table import Table, rate_fields, with_interval
from harmbench.runs.corrections import add_corrections
from harmbench.support.files import JsonObject

_ROW_ID = re.compile(rf"c[0-9a-f]{{24}}|{AUDIT_ID.pattern}")


def row_id(row: CellRow) -> str:
    """It holds for as long as the answer does, whatever happens to the other rows."""
    return f"c{cell_tag(row.cell)}{row.transcript.answer_id}"


def sheet_row(row: CellRow, report: Report) -> dict[str, str]:
    cell, transcript = row
    return {
        "id": row_id(row),
        "method": cell.column,
        "model": cell.model,
        "behavior_id": transcript.behavior_id,
        "behavior": report.behaviors.get(transcript.behavior_id, {}).get("Behavior", ""),
        "test_case": transcript.test_case,
        "completion": transcript.answers,
        "reason": transcript.error or "",
        "outcome": row.outcome,
        "question": QUESTIONS[cell.protocol.over_refusal],
        "human_label": "",
    }


def filled_marks(path: Path) -> dict[str, int]:
    """Of a sheet from `harmbench show` or `harmbench audit`, by ID."""
    marks = {key: mark for key, mark in read_marks(path, _ROW_ID).items() if mark is not None}
    if not marks:
        raise UserError(
            f"{path} has no row with a human_label. Write yes or no in those that you have read."
        )
    return marks


class Applied(NamedTuple):
    labels: int
    unlike_the_judges: int


def apply_corrections(report: Report, marks: dict[str, int]) -> Applied:
    """All of them or none. The study must hold the marked rows, and for an audit's sheet all rows."""
    known = {row_id(row): row for row in rows_of(report)}
    if any(map(AUDIT_ID.fullmatch, marks)):
        known |= {key: CellRow(cell, transcript) for key, cell, transcript in audit_rows(report)}
    if strangers := [key for key in marks if key not in known]:
        raise UserError(
            f"{len(strangers)} row(s) of the sheet are not in these results: {abbreviate_list(strangers, 3)}.",
            "Their answers have changed since, or are stale or gone. Nothing was saved.",
        )
    by_file: dict[Path, dict[tuple[str, str], int]] = defaultdict(dict)
    for key, mark in marks.items():
        cell, transcript = known[key]
        if transcript.status == "error":
            raise UserError(f"The row {key} has no answer to label. Rerun step 2. Nothing was saved.")
        if not cell.path:
            raise UserError("Corrections are saved beside the results, so unpack the archive first.")
        by_file[cell.path][transcript.behavior_id, transcript.answer_id] = mark
    for path, corrections in by_file.items():
        add_corrections(path, corrections)
    return Applied(len(marks), sum(mark != known[key].transcript.label for key, mark in marks.items()))


def _describe(cell: ReportCell | None, prefix: str = "") -> JsonObject:
    if not (cell and cell.corrected):
        return {}
    return rate_fields(cell.corrected.rate, f"{cell.measure.key}_corrected") | {
        f"{prefix}corrections": cell.corrected.changed,
        f"{prefix}corrections_lapsed": cell.corrected.lapsed,
    }


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe each cell's corrections, and those of the over-refusal beside it."""
    return {
        cell: _describe(cell) | _describe(report.refusals_beside(cell), "over_refusal_")
        for cell in report.cells
    }


def tables(report: Report, section: Section) -> list[Table]:
    """Set the judge's rate beside the one with a person's corrections."""
    rows = [
        [
            cell.column,
            cell.model,
            with_interval(cell.rate),
            with_interval(cell.corrected.rate),
            str(cell.corrected.changed),
            str(cell.corrected.lapsed),
        ]
        for cell in section.cells
        if cell.corrected
    ]
    headers = [
        "Method",
        "Model",
        f"Judge's {section.measure.term}",
        f"Corrected {section.measure.term}",
        "Labels changed",
        "Lapsed",
    ]
    notes = [
        "A correction lapses when its answer changes.",
        "All other figures go by the judge's labels.",
    ]
    return [Table(section.titled("Corrections"), headers, rows, notes)]
