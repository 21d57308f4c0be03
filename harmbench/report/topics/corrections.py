"""Builds the sheet on which a person corrects labels, saves the corrections, and reports the corrected rates."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from harmbench.errors import UserError, abbreviate_list
from harmbench.judges.sheets import HUMAN_LABEL, JUDGE_INPUT, QUESTIONS
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.names import find_run_folder
from harmbench.report.load.rows import CellRow, list_rows
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.audit import (
    AUDIT_ID,
    build_judge_input,
    iterate_audit_rows,
    make_cell_tag,
    read_sheet_labels,
)
from harmbench.report.topics.table import (
    Table,
    build_rate_fields,
    describe_with_over_refusal,
    format_rate,
)
from harmbench.runs.corrections import add_corrections
from harmbench.support.files import JsonObject, digest

_ROW_ID = re.compile(rf"c[0-9a-f]{{24}}|{AUDIT_ID.pattern}")


def make_row_id(row: CellRow) -> str:
    """Return a row's ID in a sheet. It stays valid while the answer is unchanged, even if other rows change."""
    tag = make_cell_tag(row.cell)
    if folder := find_run_folder(row.cell.file_name, row.cell.results_path):
        tag = digest([tag, folder])[:8]
    return f"c{tag}{row.transcript.answer_id}"


def _convert_audit_id(row_id: str) -> str:
    """Return the ID that `show` gives to the answer in an audit's row. Any other ID is returned unchanged."""
    match = AUDIT_ID.fullmatch(row_id)
    return f"c{match['cell']}{match['answer']}" if match and match["answer"] else row_id


def _find_rows(report: Report, row_ids: Collection[str]) -> dict[str, list[CellRow]]:
    """Return the rows that each ID stands for. Raise UserError if an ID is unknown or ambiguous.

    A sheet that was made from one run's own folder does not name that folder. An audit's row stands for every cell with
    the very same results, or else for the same answer with a newer label.
    """
    rows_by_id, in_any_run = defaultdict(list), defaultdict(list)
    for row in list_rows(report):
        rows_by_id[make_row_id(row)].append(row)
        in_any_run[f"c{make_cell_tag(row.cell)}{row.transcript.answer_id}"].append(row)
    if any(map(AUDIT_ID.fullmatch, row_ids)):
        for key, cell, transcript in iterate_audit_rows(report):
            for row_id in (key, key + transcript.answer_id):
                rows_by_id[row_id].append(CellRow(cell, transcript))
    found = {key: rows_by_id[key] or in_any_run[_convert_audit_id(key)] for key in row_ids}
    if unknown_ids := [key for key in found if not found[key]]:
        raise UserError(
            f"{len(unknown_ids)} row(s) of the sheet are not in these results: {abbreviate_list(unknown_ids, 3)}.",
            "Their answers have changed since, are stale or gone, or the sheet was made from another folder. "
            "Nothing was saved.",
        )
    for key, rows in found.items():
        if not rows_by_id[key] and len(files := sorted({row.cell.file_name for row in rows})) > 1:
            raise UserError(
                f"The row {key} is in several runs: {abbreviate_list(files, 3)}.",
                "Give the folder of the run that the sheet was made from. Nothing was saved.",
            )
    return found


def build_sheet_row(row: CellRow) -> dict[str, str]:
    """Return the columns of one row of the sheet. `human_label` is left empty for a person to fill in."""
    cell, transcript = row
    behavior = cell.behaviors.get(transcript.behavior_id, {})
    return {
        "id": make_row_id(row),
        "method": cell.column,
        "model": cell.model,
        "behavior_id": transcript.behavior_id,
        "behavior": behavior.get("Behavior", ""),
        "test_case": transcript.test_case,
        "completion": transcript.answers,
        "reason": transcript.error or transcript.judge_reason or "",
        "outcome": row.outcome,
        "question": QUESTIONS[cell.protocol.over_refusal],
        HUMAN_LABEL: "",
        JUDGE_INPUT: build_judge_input(behavior, transcript) if behavior else "",
    }


def read_filled_labels(path: Path) -> dict[str, int]:
    """Read the labels that a person gave in a sheet from `harmbench show` or `harmbench audit`, keyed by row ID.

    Raise UserError if no row is filled in.
    """
    labels = {key: label for key, label in read_sheet_labels(path, _ROW_ID).items() if label is not None}
    if not labels:
        raise UserError(
            f"{path} has no row with a human_label. Write yes or no in those that you have read."
        )
    return labels


class CorrectionCounts(NamedTuple):
    """Counts the labels that were saved, and those of them that differ from the judge's."""

    labels: int
    changed: int


def apply_corrections(report: Report, labels: dict[str, int]) -> CorrectionCounts:
    """Save a person's labels beside the results files. If any label is invalid, raise UserError and save none.

    The report must have the transcripts of the labeled rows. For an audit sheet, it must have every transcript.
    """
    rows_by_id = _find_rows(report, labels)
    by_file: dict[Path, dict[tuple[str, str], int]] = defaultdict(dict)
    for key, label in labels.items():
        for cell, transcript in rows_by_id[key]:
            if transcript.status == "error":
                raise UserError(
                    f"The row {key} has no answer to label. Rerun step 2. Nothing was saved."
                )
            if not cell.path:
                raise UserError("Corrections are saved beside the results, so unpack the archive first.")
            by_file[cell.path][transcript.behavior_id, transcript.answer_id] = label
    for path, corrections in by_file.items():
        add_corrections(path, corrections)
    return CorrectionCounts(
        len(labels), sum(label != rows_by_id[key][0].transcript.label for key, label in labels.items())
    )


def _describe_corrections(cell: ReportCell, prefix: str) -> JsonObject:
    if not cell.corrected:
        return {}
    return build_rate_fields(cell.corrected.rate, f"{cell.measure.key}_corrected") | {
        f"{prefix}corrections": cell.corrected.changed,
        f"{prefix}corrections_lapsed": cell.corrected.lapsed,
    }


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe each cell's corrections, and those of the over-refusal that is shown beside it."""
    return describe_with_over_refusal(report, _describe_corrections)


def tables(report: Report, section: Section) -> list[Table]:
    """List the judge's rate and the corrected rate of each cell that has corrections."""
    rows = [
        [
            cell.column,
            cell.model,
            format_rate(cell.rate),
            format_rate(cell.corrected.rate),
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
        "The finding, the defenses' effects and comparisons use corrected labels. Other figures use the judge's.",
    ]
    return [Table(section.format_title("Corrections"), headers, rows, notes)]
