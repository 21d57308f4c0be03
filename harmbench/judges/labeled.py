"""Reads the labeled completions that a judge is validated on."""

from dataclasses import dataclass
from pathlib import Path

from harmbench.behaviors import Behavior, get_grader
from harmbench.errors import UserError, abbreviate_list
from harmbench.judges.interface import Row
from harmbench.locations import get_fetch_advice
from harmbench.runs.records import read_records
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
            row = Row.from_behavior(judged_behaviors[behavior_id], record["generation"] or "")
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
