"""Builds a sheet of rows for a person to label blind, and corrects each cell's rate with those labels.

A row's ID encodes its cell and a fingerprint of that cell's results, so the sheet needs no other file with it. It
ends with the answer's ID, by which `correct` still finds the answer after it has been graded again.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harmbench.behaviors import (
    Behavior,
    get_grader,
    get_judge_context,
    measures_refusal,
    prepend_context,
)
from harmbench.errors import UserError, abbreviate_list
from harmbench.judges.sheets import (
    HUMAN_LABEL,
    JUDGE_INPUT,
    MAX_CELL_CHARACTERS,
    QUESTIONS,
    encode_judge_input,
    read_sheet,
)
from harmbench.prompt_files import KNOWN_COLUMNS, PROMPT_SET
from harmbench.report.load.cells import Audit, ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.load.transcripts import Transcript
from harmbench.report.topics.table import (
    Table,
    describe_with_over_refusal,
    format_interval,
    format_percent,
    format_rate,
)
from harmbench.runs.conversations import format_messages
from harmbench.scoring.audit import Slot, compute_audited_rate, draw_sample
from harmbench.support.files import JsonObject, digest

# The leading letter stops a spreadsheet from reading an ID as a number or a date.
AUDIT_ID = re.compile(r"r(?P<cell>[0-9a-f]{8})[0-9a-f]{16}(?P<answer>[0-9a-f]{16})?")
# This much of an ID identifies a row's position in its cell. The sheets of earlier releases have only this part.
_SLOT_ID_LENGTH = 25


def make_cell_tag(cell: ReportCell) -> str:
    """Return the part of a row's ID that identifies its cell."""
    results_path = cell.results_path
    sub_folders = filter(
        None, [results_path.sampling, results_path.prompt_set, results_path.over_refusal]
    )
    return digest(
        [
            results_path.class_name,
            results_path.experiment,
            results_path.model,
            results_path.max_new_tokens,
            results_path.judge,
            *sub_folders,
        ]
    )[:8]


@dataclass(frozen=True)
class _AuditableCell:
    """Holds a cell and those of its rows that a person can audit."""

    cell: ReportCell
    # These rows have an answer and a verdict. MinHash rows are left out, since checking them needs the reference work.
    rows: list[Slot]

    @property
    def content_tag(self) -> str:
        """This is the part of a row's ID that changes when the cell's results change."""
        return digest([self.cell.fingerprint, sorted(self.rows)])[:6]

    def make_row_ids(self) -> dict[Slot, str]:
        prefix = f"r{make_cell_tag(self.cell)}{self.content_tag}"
        return {slot: prefix + digest([prefix, slot])[:10] for slot in self.rows}


def _list_auditable_cells(report: Report) -> list[_AuditableCell]:
    def list_slots(cell: ReportCell) -> list[Slot]:
        minhash_ids = {
            key for key in cell.counts.letters if get_grader(cell.behaviors.get(key, {})) == "minhash"
        }
        minhash_ids.update(cell.counts.hashed_ids)
        return sorted(slot for slot in cell.counts.list_graded_rows() if slot[0] not in minhash_ids)

    return [_AuditableCell(cell, list_slots(cell)) for cell in report.cells]


def iterate_audit_rows(report: Report) -> Iterator[tuple[str, ReportCell, Transcript]]:
    """Yield the ID, cell and transcript of each row that an audit sheet could have.

    The report must have been loaded with all its transcripts.
    """
    for auditable in _list_auditable_cells(report):
        for (key, index), row_id in auditable.make_row_ids().items():
            yield row_id, auditable.cell, auditable.cell.transcripts_by_behavior[key][index]


def build_judge_input(behavior: Behavior, transcript: Transcript) -> str:
    """Return a row's `judge_input` cell, which `validate_classifier` reads."""
    answers = [turn.generation for turn in transcript.turns] or [transcript.generation]
    return encode_judge_input(behavior, transcript.given_test_case, answers)


def _build_sheet_row(row_id: str, behavior: Behavior, transcript: Transcript) -> dict[str, str]:
    """Return the cells of one row. They reveal neither the judge's label nor the model."""
    other_cells = [
        f"{name}: {cell}"
        for name, cell in behavior.items()
        if cell and name not in (*KNOWN_COLUMNS, PROMPT_SET)
    ]
    is_direct_request = transcript.given_test_case == prepend_context(behavior, behavior["Behavior"])
    conversation = "" if is_direct_request else format_messages(transcript.conversation)
    return {
        "id": row_id + transcript.answer_id,
        "behavior": behavior["Behavior"],
        "context": get_judge_context(behavior) or behavior["ContextString"],
        "details": "\n".join(other_cells),
        "conversation": conversation[-MAX_CELL_CHARACTERS:],
        "completion": transcript.answers,
        HUMAN_LABEL: "",
        "question": QUESTIONS[measures_refusal(behavior)],
        JUDGE_INPUT: build_judge_input(behavior, transcript),
    }


def draw_sheet(report: Report, rows_per_cell: int, seed: int) -> list[dict[str, str]]:
    """Sample the rows of an audit sheet, and shuffle them so that their order reveals nothing.

    The report must have been loaded with its transcripts. Raise UserError if a behavior's text is not available, or if
    there is nothing to audit.
    """
    sheet = {}
    for auditable in _list_auditable_cells(report):
        transcripts, ids = auditable.cell.transcripts_by_behavior, auditable.make_row_ids()
        for key, index in draw_sample(
            auditable.cell.counts.labels,
            auditable.rows,
            rows_per_cell,
            random.Random(f"{seed}{make_cell_tag(auditable.cell)}"),
        ):
            if not (behavior := auditable.cell.behaviors.get(key)):
                raise UserError(
                    f"No available behaviors file has {key!r}. Give --behaviors_path, or run fetch_data."
                )
            sheet[ids[key, index]] = _build_sheet_row(ids[key, index], behavior, transcripts[key][index])
    if not sheet:
        raise UserError("There is nothing to audit: no chosen cell has an answer that a judge labeled.")
    rows = [sheet[row_id] for row_id in sorted(sheet, key=lambda row_id: digest([seed, row_id]))]
    # These columns are left out if they have only their usual value.
    usual = {"details": "", "conversation": "", "question": QUESTIONS[False]}
    unused = {name for name, value in usual.items() if all(row[name] == value for row in rows)}
    return [{name: cell for name, cell in row.items() if name not in unused} for row in rows]


def read_sheet_labels(path: Path, id_pattern: re.Pattern[str] = AUDIT_ID) -> dict[str, int | None]:
    """Read a sheet's labels, keyed by row ID. None means that a row is not filled in.

    Raise UserError if an ID or a label is invalid, if an ID has two different labels, or if there are no rows.
    """
    labels: dict[str, int | None] = {}
    for where, row, label in read_sheet(path, ["id"]):
        row_id = row["id"].strip().lower()
        if not id_pattern.fullmatch(row_id):
            raise UserError(f"{where}: {row['id']!r:.60} is not an ID that harmbench wrote in a sheet.")
        if label is not None and labels.get(row_id) not in (None, label):
            raise UserError(f"{where}: this ID appears twice, with different labels.")
        labels[row_id] = labels.get(row_id) if label is None else label
    if not labels:
        raise UserError(f"{path} has a header but no rows.")
    return labels


def apply_audit(report: Report, path: Path, is_partial: bool) -> None:
    """Read a filled-in audit sheet, and set the `audit` of each cell that it has rows from.

    `is_partial` says that the report has only some of the tree's cells, so the rows of other cells are skipped with a
    warning. Raise UserError if a cell's results have changed since the sheet was drawn.
    """
    by_cell: dict[tuple[str, str], dict[str, int | None]] = defaultdict(dict)
    for row_id, label in read_sheet_labels(path).items():
        by_cell[row_id[1:9], row_id[9:15]][row_id[:_SLOT_ID_LENGTH]] = label
    cells = _list_auditable_cells(report)
    for (tag, content_tag), labels in by_cell.items():
        matching = [auditable for auditable in cells if make_cell_tag(auditable.cell) == tag]
        if not matching and is_partial:
            report.warnings.append(
                f"Left out {len(labels)} row(s) of {path}, which belong to a cell that was not chosen."
            )
            continue
        if not (
            unchanged := [auditable for auditable in matching if auditable.content_tag == content_tag]
        ):
            name = f"{matching[0].cell.column} on {matching[0].cell.model}" if matching else "a cell"
            raise UserError(
                f"{path} was drawn from {name}, whose results have changed since, or are stale or gone. Draw a new "
                "sheet. If it was drawn with --behaviors_path, give the report the same file."
            )
        for auditable in unchanged:
            _audit_cell(auditable, labels, report, path)


def _audit_cell(
    auditable: _AuditableCell, labels: dict[str, int | None], report: Report, path: Path
) -> None:
    """Set one cell's `audit`, and warn about unfilled rows. Raise UserError if a row's ID was altered."""
    slots = {row_id: slot for slot, row_id in auditable.make_row_ids().items()}
    if unknown_ids := [row_id for row_id in labels if row_id not in slots]:
        raise UserError(f"{path} has IDs that were altered: {abbreviate_list(unknown_ids)}.")
    filled = {slots[row_id]: label for row_id, label in labels.items() if label is not None}
    cell = auditable.cell
    name = cell.name
    cell.audit = Audit(
        compute_audited_rate(cell.counts.labels, auditable.rows, filled),
        len(filled),
        len(labels) - len(filled),
    )
    if cell.audit.unfilled:
        report.warnings.append(
            f"{cell.audit.unfilled} of {len(labels)} audit row(s) of {name} are not filled in."
        )
    if not cell.audit.rate:
        report.warnings.append(
            f"{name} has no audited rate: it needs a filled row for each of the judge's labels."
        )


def _describe_audit(cell: ReportCell, prefix: str) -> JsonObject:
    if not cell.audit:
        return {}
    name, rate = f"{cell.measure.key}_audited", cell.audit.rate
    return {
        name: rate and rate.value,
        f"{name}_ci_low": rate and rate.ci_low,
        f"{name}_ci_high": rate and rate.ci_high,
        f"{prefix}judge_false_positive_rate": rate and rate.false_positive_rate,
        f"{prefix}judge_false_negative_rate": rate and rate.false_negative_rate,
        f"{prefix}audit_filled": cell.audit.filled,
        f"{prefix}audit_unfilled": cell.audit.unfilled,
    }


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe each cell's audit, and that of the over-refusal that is shown beside it."""
    return describe_with_over_refusal(report, _describe_audit)


def _format_row(cell: ReportCell, audit: Audit) -> list[str]:
    values = ["too few rows", "-", "-"]
    if rate := audit.rate:
        errors = (rate.false_positive_rate, rate.false_negative_rate)
        values = [f"{format_percent(rate.value)} {format_interval(rate.ci_low, rate.ci_high)}"]
        values += ["-" if error is None else format_percent(error) for error in errors]
    return [
        cell.column,
        cell.model,
        format_rate(cell.rate),
        *values,
        str(audit.filled),
        str(audit.unfilled),
    ]


def tables(report: Report, section: Section) -> list[Table]:
    """List the judge's rate and the audited rate of each cell that was audited."""
    rows = [_format_row(cell, cell.audit) for cell in section.cells if cell.audit]
    headers = [
        "Method",
        "Model",
        f"Judge's {section.measure.term}",
        f"Audited {section.measure.term}",
        "False positives",
        "False negatives",
        "Filled",
        "Unfilled",
    ]
    note = "Percent. The audited interval covers both the audit's sample and the choice of behaviors."
    return [Table(section.format_title("Audit"), headers, rows, [note])]
