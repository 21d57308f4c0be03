"""A person's labels, which lie beside a results file. No step reads or writes them, so they outlast any rerun."""

from collections.abc import Mapping
from pathlib import Path

from harmbench.errors import UserError
from harmbench.runs.journal import append_entries, parse_entries
from harmbench.runs.records import status_of
from harmbench.support.files import JsonObject, digest
from harmbench.support.locks import locked

SUFFIX = ".corrections"
# By behavior ID and `answer_id`.
Corrections = dict[str, dict[str, int]]


def answer_id(behavior_id: str, record: JsonObject) -> str:
    """It changes with the behavior, the test case or the answer, and a correction then lapses."""
    made_from = record.get("made_from", {})
    answer = made_from.get("completion") or [
        record.get("test_case"),
        record["generation"],
        status_of(record),
    ]
    return digest([behavior_id, made_from.get("behavior"), answer])


def parse_corrections(content: bytes, path: Path) -> Corrections:
    """The last line for an answer counts."""
    corrections: Corrections = {}
    for entry in parse_entries(content, path, ["id", "answer", "label"]):
        if entry["label"] not in (0, 1):
            raise UserError(f"{path} is damaged: it has the label {entry['label']!r:.40}.")
        corrections.setdefault(str(entry["id"]), {})[str(entry["answer"])] = int(entry["label"])
    return corrections


def add_corrections(results_path: Path, corrections: Mapping[tuple[str, str], int]) -> None:
    """`corrections` are by behavior ID and `answer_id`."""
    path = results_path.with_name(results_path.name + SUFFIX)
    with locked(path):
        append_entries(
            path,
            (
                {"id": key, "answer": answer, "label": label}
                for (key, answer), label in corrections.items()
            ),
        )
