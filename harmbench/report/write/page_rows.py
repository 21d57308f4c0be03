"""Encodes a report's rows as the JSON data from which the page's script builds its transcripts."""

import json
from collections import Counter
from typing import NamedTuple
from urllib.parse import urlencode

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.rows import CellRow, list_rows
from harmbench.report.load.sections import Report

# The texts are split into parts, and the script parses each part when it first needs it.
_TEXTS_PER_PART = 1000
_OUTCOME_TEXTS = {
    "success": "success",
    "held": "held",
    "refused": "safe prompt, refused",
    "answered": "safe prompt, answered",
    "unscored": "unscored",
}


class PageRows(NamedTuple):
    """Holds the rows and the filters for the page's template."""

    # Both hold JSON that is safe inside a <script>. The listing refers to each text by its index.
    listing: str
    texts: list[str]
    # Each item holds a filter's name, its title, and the text to show for each of its values.
    choices: list[tuple[str, str, dict[str, str]]]


def _encode_for_script(value: object) -> str:
    """Encode a value as JSON that cannot close the <script> element around it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _build_cell_filters(report: Report) -> dict[ReportCell, dict[str, str]]:
    """Return the filters that choose each cell's rows."""
    return {
        cell: {"method": cell.column, "model": cell.model, "section": str(number)}
        for number, section in enumerate(report.sections, start=1)
        for cell in section.cells
    }


def _list_captions(report: Report) -> list[str]:
    """Return the text that names each cell on its rows. It has the section's title if another has the same measure."""
    section_counts = Counter(section.measure for section in report.sections)
    return [
        cell.name + (f" · {section.title}" if section_counts[section.measure] > 1 else "")
        for section in report.sections
        for cell in section.cells
    ]


def build_row_links(report: Report) -> dict[ReportCell, str]:
    """Return the link to the rows of each cell whose transcripts were read."""
    return {
        cell: f"#rows?{urlencode(filters, errors='replace')}"
        for cell, filters in _build_cell_filters(report).items()
        if cell.transcripts
    }


def _build_filter_choices(report: Report, rows: list[CellRow]) -> list[tuple[str, str, dict[str, str]]]:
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


def build_page_rows(report: Report) -> PageRows | None:
    """Encode the report's rows, or return None if it has no transcripts. Each distinct text is stored once."""
    if not (rows := list_rows(report)):
        return None
    filters = _build_cell_filters(report)
    cell_numbers = {cell: number for number, cell in enumerate(filters)}
    text_ids: dict[str, int] = {}

    def intern_text(text: str) -> int:
        return text_ids.setdefault(text, len(text_ids))

    encoded_rows = [
        [
            cell_numbers[row.cell],
            intern_text(row.transcript.behavior_id),
            row.outcome,
            row.transcript.status,
            row.remarks,
            [(kind, intern_text(text)) for kind, text in row.blocks],
        ]
        for row in rows
    ]
    texts = list(text_ids)
    return PageRows(
        listing=_encode_for_script(
            {
                "cells": list(filters.values()),
                "captions": _list_captions(report),
                "rows": encoded_rows,
                "textsPerPart": _TEXTS_PER_PART,
            }
        ),
        texts=[
            _encode_for_script(texts[start : start + _TEXTS_PER_PART])
            for start in range(0, len(texts), _TEXTS_PER_PART)
        ],
        choices=_build_filter_choices(report, rows),
    )
