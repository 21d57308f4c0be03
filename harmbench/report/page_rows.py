"""The rows of a study as the data that the page's script draws its cards from."""

import json
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlencode

from harmbench.report.rows import CellRow, rows_of
from harmbench.report.study import ScoredCell, Study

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


def _filters_of_cells(study: Study) -> dict[int, dict[str, str]]:
    """By the identity of a cell: the filters that choose its rows."""
    return {
        id(cell): {"method": cell.column, "model": cell.model, "section": str(number)}
        for number, group in enumerate(study.groups, start=1)
        for cell in group.cells
    }


def links_to_rows(study: Study) -> Callable[[ScoredCell], str | None]:
    filters = _filters_of_cells(study)

    def link_to(cell: ScoredCell) -> str | None:
        return (
            f"#rows?{urlencode(filters[id(cell)], errors='replace')}" if cell.file.transcripts else None
        )

    return link_to


def _choices(study: Study, rows: list[CellRow]) -> list[tuple[str, str, dict[str, str]]]:
    groups, outcomes = study.groups, {row.outcome for row in rows}
    return [
        ("label", "Outcome", {word: text for word, text in _OUTCOME_TEXTS.items() if word in outcomes}),
        ("model", "Model", {model: model for group in groups for model in group.models}),
        ("method", "Method", {column: column for group in groups for column in group.columns}),
        (
            "status",
            "Status",
            {status: status for status in sorted({row.transcript.status for row in rows})},
        ),
        (
            "section",
            "Section",
            {str(number): group.title for number, group in enumerate(groups, start=1)},
        ),
    ]


def page_rows(study: Study) -> PageRows | None:
    """None unless the study was read with its transcripts. Each distinct text stands once."""
    if not (rows := rows_of(study)):
        return None
    filters = _filters_of_cells(study)
    number_of_cell = {key: number for number, key in enumerate(filters)}
    text_ids: dict[str, int] = {}

    def id_of(text: str) -> int:
        return text_ids.setdefault(text, len(text_ids))

    listed = [
        [
            number_of_cell[id(row.cell)],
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
        choices=_choices(study, rows),
    )
