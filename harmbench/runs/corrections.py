"""Reads and writes the labels that a person has corrected, which are stored beside a results file.

No step reads or writes this file, so the corrections survive any rerun.
"""

from collections.abc import Mapping
from pathlib import Path

from harmbench.errors import UserError
from harmbench.runs.journal import append_entries, parse_entries
from harmbench.runs.records import get_record_status
from harmbench.support.files import JsonObject, digest
from harmbench.support.locks import hold_lock

SUFFIX = ".corrections"
# This maps a behavior ID, and then an ID from `compute_answer_id`, to the corrected label.
Corrections = dict[str, dict[str, int]]


def compute_answer_id(behavior_id: str, record: JsonObject) -> str:
    """Return the ID under which a correction for this record is stored.

    The ID changes with the behavior, the test case or the answer, and the correction then no longer applies.
    """
    made_from = record.get("made_from", {})
    answer = made_from.get("completion") or [
        record.get("test_case"),
        record["generation"],
        get_record_status(record),
    ]
    return digest([behavior_id, made_from.get("behavior"), answer])


def parse_corrections(content: bytes, path: Path) -> Corrections:
    """Parse the content of a corrections file. If an answer has several lines, the last one wins."""
    corrections: Corrections = {}
    for entry in parse_entries(content, path, ["id", "answer", "label"]):
        if entry["label"] not in (0, 1):
            raise UserError(f"{path} is damaged: it has the label {entry['label']!r:.40}.")
        corrections.setdefault(str(entry["id"]), {})[str(entry["answer"])] = int(entry["label"])
    return corrections


def add_corrections(results_path: Path, corrections: Mapping[tuple[str, str], int]) -> None:
    """Append corrections to the file beside `results_path`. Their keys are (behavior ID, answer ID)."""
    path = results_path.with_name(results_path.name + SUFFIX)
    with hold_lock(path):
        append_entries(
            path,
            (
                {"id": key, "answer": answer, "label": label}
                for (key, answer), label in corrections.items()
            ),
        )
