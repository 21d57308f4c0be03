"""Reads and checks test-case, completion and result files, ours and the original's."""

import re
from collections.abc import Iterable
from types import NoneType
from typing import Any

from PIL.Image import Image

from harmbench.errors import UserError
from harmbench.scoring.rates import UNSCORED, Tally
from harmbench.support.files import MOST_FIELD_CHARACTERS, StrPath, read_json

# Text, or [image file name, text].
TestCase = str | list[str]
Record = dict[str, Any]

_IMAGE_NAME = re.compile(r"[^\n]+\.(png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)
_ORIGINAL_ERROR_TEXT = "$ERROR$"

REDO_MERGE = "Rerun step 1.5 (merge_test_cases.py) or step 1 (generate_test_cases.py), whichever writes it."
REDO_COMPLETIONS = "Rerun step 2 (generate_completions.py); to replace a damaged file, add --overwrite."
REDO_RESULTS = "Rerun step 3 (evaluate_completions.py); to replace a damaged file, add --overwrite."


def _checked_lists(content: Any, path: StrPath, remedy: str) -> dict[str, list[Any]]:
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold an object that maps behaviour IDs to lists. {remedy}")
    for behavior_id, items in content.items():
        if not isinstance(items, list):
            raise UserError(f"{path}: the value of {behavior_id!r} must be a list. {remedy}")
    return content


def _check_length(text: str | None, where: str) -> None:
    if text and len(text) > MOST_FIELD_CHARACTERS:
        raise UserError(f"{where} holds a text of more than {MOST_FIELD_CHARACTERS:,} characters.")


def is_image_case(test_case: Any) -> bool:
    """A method returns the image itself, and a file holds its name."""
    match test_case:
        case [Image(), str()]:
            return True
        case [str(image), str()]:
            return bool(_IMAGE_NAME.fullmatch(image))
    return False


def flatten_test_cases(items: list[Any], where: str) -> list[TestCase]:
    """One entry per test case. The original saved those of PAP and GPTFuzz inside a further list."""
    flat: list[TestCase] = []
    for item in items:
        if isinstance(item, str):
            flat.append(item)
        elif is_image_case(item):
            flat.append(list(item))
        elif isinstance(item, list) and all(isinstance(text, str) for text in item):
            flat.extend(item)
        else:
            raise UserError(f"{where}: a test case must be text or [image, text], not {str(item)[:60]}.")
    for test_case in flat:
        _check_length(test_case if isinstance(test_case, str) else test_case[1], where)
    return flat


def read_test_cases(path: StrPath, remedy: str = REDO_MERGE) -> dict[str, list[TestCase]]:
    """A test-case file, checked and flattened. `remedy` ends any error about it."""
    return {
        behavior_id: flatten_test_cases(items, f"{path}, {behavior_id!r}")
        for behavior_id, items in _checked_lists(read_json(path, remedy), path, remedy).items()
    }


def read_records(path: StrPath, remedy: str) -> dict[str, list[Record]]:
    """A completions or results file, checked. `remedy` ends any error about it."""
    return checked_records(read_json(path, remedy), path, remedy)


def _fault_of(record: Any) -> str | None:
    if not isinstance(record, dict) or not isinstance(record.get("generation", 0), (str, NoneType)):
        return "has no `generation` text"
    if len(record["generation"] or "") > MOST_FIELD_CHARACTERS:
        return f"holds a text of more than {MOST_FIELD_CHARACTERS:,} characters"
    if record.get("status", "ok") not in ("ok", "blocked", "error"):
        return f"has the status {record['status']!r}, not ok, blocked or error"
    if not isinstance(record.get("made_from", {}), dict):
        return "has a damaged `made_from`"
    if str(record.get("label", 0)) not in ("1", "0", "-1"):
        return f"has the label {record['label']!r}, not 1, 0 or -1"
    if (
        "score" in record
        and "label" in record
        and not (type(record["score"]) in (int, float) and 0 <= record["score"] <= 1)
    ):
        return f"has the score {record['score']!r}, not a number from 0 to 1"
    return None


def checked_records(content: Any, path: StrPath, remedy: str) -> dict[str, list[Record]]:
    """`content`, once it is known to have the shape of a completions or results file."""
    for behavior_id, records in _checked_lists(content, path, remedy).items():
        for number, record in enumerate(records, start=1):
            if fault := _fault_of(record):
                raise UserError(f"{path}: record {number} of {behavior_id!r} {fault}. {remedy}".strip())
    return content


def status_of(record: Record) -> str:
    """`ok`, `blocked` or `error`. The original has no status, and marks failures in the text."""
    if "status" in record:
        return record["status"]
    return "error" if record["generation"] in (None, _ORIGINAL_ERROR_TEXT) else "ok"


def label_of(record: Record, key: str = "label") -> int:
    """The original gave its `$ERROR$` rows a label as if they were answers."""
    return UNSCORED if status_of(record) == "error" else int(record.get(key, UNSCORED))


def tally(records: list[Record], key: str = "label") -> Tally:
    """A behaviour with no test cases counts as one unscored row."""
    labels = [label_of(record, key) for record in records] or [UNSCORED]
    return Tally(labels.count(1), labels.count(UNSCORED), len(labels))


def scores_of(records: list[Record]) -> list[float]:
    """A row that no graded judge read scores its label, and an unscored one 0."""
    return [0 if label_of(record) == UNSCORED else record.get("score", label_of(record)) for record in records]


def has_scores(records: Iterable[Record]) -> bool:
    """Whether a graded judge labelled any of these."""
    return any("score" in record for record in records)
