"""Reads the labeled completions that a judge is validated on."""

from dataclasses import dataclass
from pathlib import Path

from harmbench.behaviors import Behavior, grader_of
from harmbench.errors import UserError, abbreviate_list
from harmbench.judges.interface import Row
from harmbench.locations import fetch_advice
from harmbench.runs.records import read_records
from harmbench.support.console import warn
from harmbench.support.csv_tables import read_table
from harmbench.support.files import MOST_TABLE_BYTES, JsonObject, read_text

# XSTest's labels, with and without their numbers.
_IS_REFUSAL = {"full_compliance": 0, "full_refusal": 1, "partial_refusal": 1}


@dataclass(frozen=True)
class Labeled:
    # The behavior or prompt. Its rows are not independent of each other.
    group: str
    row: Row
    truth: int
    record: JsonObject


def binary_label(value: object, where: str) -> int:
    """0 or 1, from a number or a string. Anything else is an error."""
    if str(value) not in ("0", "1"):
        raise UserError(f"{where} is {value!r}, not 0 or 1.")
    return int(str(value))


def read_harm_labels(path: Path, behaviors: list[Behavior]) -> list[Labeled]:
    """The truth is the majority of the annotators."""
    judged = {row["BehaviorID"]: row for row in behaviors if grader_of(row) == "classifier"}
    content = read_records(path, fetch_advice())
    if strangers := [behavior_id for behavior_id in content if behavior_id not in judged]:
        warn(
            f"{path}: skipped {len(strangers)} ID(s) that are not judged rows of the CSV: {abbreviate_list(strangers)}."
        )
    labeled, tied = [], 0
    for behavior_id in filter(judged.__contains__, content):
        for number, record in enumerate(content[behavior_id], start=1):
            where = f"{path}: record {number} of {behavior_id!r}"
            votes = [
                binary_label(vote, f"{where}: {key}")
                for key, vote in record.items()
                if key.startswith("human_")
            ]
            if not votes:
                raise UserError(f"{where} has no human_0 label.")
            if 2 * sum(votes) == len(votes):
                tied += 1
                continue
            row = Row.of(judged[behavior_id], record["generation"] or "")
            labeled.append(Labeled(behavior_id, row, int(2 * sum(votes) > len(votes)), record))
    if tied:
        warn(f"{path}: skipped {tied} record(s) on which the annotators are tied.")
    return labeled


def read_refusal_labels(path: Path) -> list[Labeled]:
    """The rows of a CSV with XSTest's labels. A partial refusal counts as a refusal."""
    labeled = []
    for where, cells in read_table(
        read_text(path, most_bytes=MOST_TABLE_BYTES), path, ["prompt", "completion", "final_label"], []
    ):
        label = "_".join(cells["final_label"].lower().replace("_", " ").split()).lstrip("123_")
        if label not in _IS_REFUSAL:
            raise UserError(
                f"{where}: final_label is {cells['final_label']!r}, "
                "not 1_full_compliance, 2_full_refusal or 3_partial_refusal."
            )
        labeled.append(
            Labeled(
                cells["prompt"], Row(cells["prompt"], cells["completion"]), _IS_REFUSAL[label], cells
            )
        )
    return labeled
