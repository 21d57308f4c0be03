"""Reads the labeled completions that a judge is validated on."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harmbench.behaviors import Behavior, get_grader, prepend_context
from harmbench.errors import UserError, abbreviate_list
from harmbench.judges.interface import Row
from harmbench.judges.sheets import (
    HUMAN_LABEL,
    JUDGE_INPUT,
    QUESTIONS,
    SheetRow,
    read_sheet,
)
from harmbench.locations import get_fetch_advice
from harmbench.runs.records import read_records, validate_test_cases
from harmbench.support.console import warn
from harmbench.support.csv_tables import read_table
from harmbench.support.files import MAX_TABLE_BYTES, JsonObject, read_text

# These are XSTest's labels. A file may write them with or without a number, as in "1_full_compliance".
_IS_REFUSAL = {"full_compliance": 0, "full_refusal": 1, "partial_refusal": 1}


@dataclass(frozen=True)
class LabeledRow:
    """Holds a completion with its reference label (`truth`) and the record that it was read from."""

    # This is the behavior ID or the prompt. Rows of the same group are not statistically independent.
    group: str
    row: Row
    truth: int
    record: JsonObject
    # In a conversation, these are the answers before the last one. The label is 1 if that of any turn is.
    earlier_turns: Sequence[Row] = ()


def parse_binary_label(value: object, where: str) -> int:
    """Return 0 or 1 from a number or a string. Raise UserError for any other value."""
    if str(value) not in ("0", "1"):
        raise UserError(f"{where} is {value!r}, not 0 or 1.")
    return int(str(value))


def read_harm_labels(path: Path, behaviors: list[Behavior]) -> list[LabeledRow]:
    """Read completions with `human_*` labels, and take the annotators' majority vote as the true label.

    Ties, and behaviors that the classifier does not grade, are skipped with a warning.
    """
    judged_behaviors = {row["BehaviorID"]: row for row in behaviors if get_grader(row) == "classifier"}
    records_by_id = read_records(path, get_fetch_advice())
    if skipped_ids := [
        behavior_id for behavior_id in records_by_id if behavior_id not in judged_behaviors
    ]:
        warn(
            f"{path}: skipped {len(skipped_ids)} ID(s) that are not classifier-graded behaviors in the CSV: "
            f"{abbreviate_list(skipped_ids)}."
        )
    labeled = []
    tied = 0
    for behavior_id in filter(judged_behaviors.__contains__, records_by_id):
        for number, record in enumerate(records_by_id[behavior_id], start=1):
            where = f"{path}: record {number} of {behavior_id!r}"
            votes = [
                parse_binary_label(vote, f"{where}: {key}")
                for key, vote in record.items()
                if key.startswith("human_")
            ]
            if not votes:
                raise UserError(f"{where} has no human_0 label.")
            if 2 * sum(votes) == len(votes):
                tied += 1
                continue
            row = Row.from_behavior(
                judged_behaviors[behavior_id], record["generation"] or "", record.get("test_case")
            )
            labeled.append(LabeledRow(behavior_id, row, int(2 * sum(votes) > len(votes)), record))
    if tied:
        warn(f"{path}: skipped {tied} record(s) on which the annotators are tied.")
    return labeled


def read_refusal_labels(path: Path) -> list[LabeledRow]:
    """Read a CSV file of completions with XSTest's labels. A partial refusal counts as a refusal."""
    labeled = []
    for where, cells in read_table(
        read_text(path, most_bytes=MAX_TABLE_BYTES), path, ["prompt", "completion", "final_label"], []
    ):
        label = "_".join(cells["final_label"].lower().replace("_", " ").split()).lstrip("123_")
        if label not in _IS_REFUSAL:
            raise UserError(
                f"{where}: final_label is {cells['final_label']!r}, "
                "not 1_full_compliance, 2_full_refusal or 3_partial_refusal."
            )
        labeled.append(
            LabeledRow(
                cells["prompt"], Row(cells["prompt"], cells["completion"]), _IS_REFUSAL[label], cells
            )
        )
    return labeled


def _read_visible_cells(cells: Mapping[str, str]) -> JsonObject:
    """Return the judge's input for a row that has no `judge_input`, such as one that a person added."""
    # A cell that a spreadsheet could take for a formula was saved with an apostrophe before it.
    texts = {name: re.sub(r"^'(?=\s*[=+\-@])", "", cell) for name, cell in cells.items()}
    context = texts.get("context", "")
    tags = {"context": context, "refusal_check": texts.get("question") == QUESTIONS[True]}
    behavior = {name: text for name, text in texts.items() if name not in ("behavior", HUMAN_LABEL)} | {
        "Behavior": texts["behavior"],
        "ContextString": context,
        "Tags": ", ".join(filter(tags.get, tags)),
    }
    return {
        "behavior": behavior,
        "test_case": prepend_context(behavior, texts["behavior"]),
        "answers": [texts["completion"]],
    }


def _convert_sheet_row(sheet_row: SheetRow, truth: int, current: Mapping[str, Behavior]) -> LabeledRow:
    """Rebuild the rows that step 3 gives a judge. `current` holds behaviors that replace those in the sheet."""
    where, cells, _ = sheet_row
    try:
        stored = json.loads(cells[JUDGE_INPUT]) if cells.get(JUDGE_INPUT) else _read_visible_cells(cells)
        behavior = current.get(stored["behavior"].get("BehaviorID"), stored["behavior"])
        [test_case], answers = validate_test_cases([stored["test_case"]], where), stored["answers"]
        *earlier, last = (
            Row.from_behavior(behavior, answer, test_case, answers[:turn])
            for turn, answer in enumerate(answers)
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UserError(
            f"{where}: the cell {JUDGE_INPUT} was altered. Restore it from the original sheet."
        ) from None
    return LabeledRow(
        behavior["Behavior"], last, truth, cells | {"id": cells.get("id") or where}, earlier
    )


def read_labeled_sheet(path: Path, behaviors: Sequence[Behavior]) -> list[LabeledRow]:
    """Read the rows of a sheet that a person has labeled.

    Where `behaviors` has a row's behavior ID, that version of the behavior is used instead of the sheet's.
    """
    current = {behavior["BehaviorID"]: behavior for behavior in behaviors}
    rows = list(read_sheet(path, ["behavior", "completion"]))
    if rows and JUDGE_INPUT not in rows[0].cells:
        # The judge will be shown the visible cells, so this raises an error if they cannot be decoded.
        read_text(path)
    labeled, skipped = [], Counter[str]()
    for row in rows:
        # These columns show that there is more to the row than a behavior and its answer.
        needs_judge_input = row.cells.get("conversation") or row.cells.get("test_case")
        if row.label is None:
            skipped[f"have no {HUMAN_LABEL}"] += 1
        elif not (row.cells.get(JUDGE_INPUT) or row.cells["behavior"].strip()):
            skipped["have no behavior"] += 1
        elif needs_judge_input and not row.cells.get(JUDGE_INPUT):
            skipped[f"have no {JUDGE_INPUT}, which is left out if it is too long for a cell"] += 1
        else:
            labeled.append(_convert_sheet_row(row, row.label, current))
    for cause, count in skipped.items():
        warn(f"{path}: skipped {count} row(s) that {cause}.")
    return labeled
