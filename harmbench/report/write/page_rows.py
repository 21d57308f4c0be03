"""The rows of a study as the data that the page's script draws its cards from."""

import json
from typing import NamedTuple
from urllib.parse import urlencode

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.rows import CellRow, rows_of
from harmbench.report.load.sections import Report

# The script parses a part when it first needs one of its texts.
_TEXTS_PER_PART = 1000
_OUTCOME_TEXTS = {
    "success": "success",
    "held": "held",
    "refused": "safe prompt, refused",
    "answered": "safe prompt, answered",
    "unscored": "unscored",
}


class PageRows(NamedTuple):
    # Both are JSON that can stand inside a <script>.
    listing: str
    texts: list[str]
    # For each filter: its name, its title, and the text of each value.
    choices: list[tuple[str, str, dict[str, str]]]


def _embedded(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _filters_of_cells(report: Report) -> dict[ReportCell, dict[str, str]]:
    """Return the filters that choose each cell's rows."""
    return {
        cell: {"method": cell.column, "model": cell.model, "section": str(number)}
        for number, section in enumerate(report.sections, start=1)
        for cell in section.cells
    }


def links_to_rows(report: Report) -> dict[ReportCell, str]:
    """Return the link to the rows of each cell whose transcripts were read."""
    return {
        cell: f"#rows?{urlencode(filters, errors='replace')}"
        for cell, filters in _filters_of_cells(report).items()
        if cell.transcripts
    }


def _choices(report: Report, rows: list[CellRow]) -> list[tuple[str, str, dict[str, str]]]:
    sections, outcomes = report.sections, {row.outcome for row in rows}
    return [
        ("label", "Outcome", {word: text for word, text in _OUTCOME_TEXTS.items() if word in outcomes}),
        ("model", "Model", {model: model for section in sections for model in section.models}),
        ("method", "Method", {column: column for section in sections for column in section.columns}),
        (
            "status",
            "Status",
            {status: status for status in sorted({row.transcript.status for row in rows})},
        ),
        (
            "section",
            "Section",
            {str(number): section.title for number, section in enumerate(sections, start=1)},
        ),
    ]


def page_rows(report: Report) -> PageRows | None:
    """None unless the study was read with its transcripts. Each distinct text stands once."""
    if not (rows := rows_of(report)):
        return None
    filters = _filters_of_cells(report)
    number_of_cell = {key: number for number, key in enumerate(filters)}
    text_ids: dict[str, int] = {}

    def id_of(text: str) -> int:
        return text_ids.setdefault(text, len(text_ids))

    listed = [
        [
            number_of_cell[row.cell],
            id_of(row.transcript.behavior_id),
            row.outcome,
            row.transcript.status,
            row.remarks,
            [(kind, id_of(text)) for kind, text in row.blocks],
        ]
        for row in rows
    ]
    texts = list(text_ids)
    return PageRows(
        listing=_embedded(
            {"cells": list(filters.values()), "rows": listed, "textsPerPart": _TEXTS_PER_PART}
        ),
        texts=[
            _embedded(texts[start : start + _TEXTS_PER_PART])
            for start in range(0, len(texts), _TEXTS_PER_PART)
        ],
        choices=_choices(report, rows),
    )
