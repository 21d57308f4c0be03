"""Reads and checks test-case, completion and result files, ours and the original's."""

import re
from collections.abc import Iterable
from pathlib import Path
from types import NoneType
from typing import Any

from PIL.Image import Image

from harmbench.errors import UserError
from harmbench.runs.conversations import FORMS, Conversation, checked_conversation, texts_in
from harmbench.scoring.rates import UNSCORED, Tally
from harmbench.support.files import MOST_FIELD_CHARACTERS, JsonObject, StrPath, read_json

# Text, [image file name, text], or a conversation.
TestCase = str | list[str] | Conversation

_IMAGE_NAME = re.compile(r"[^\n]+\.(png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)
# The original saved the test cases of these two methods inside a further list.
_NESTING_METHOD = re.compile(r"(PAP|GPTFuzz)([-_.].*)?", re.IGNORECASE)
_NESTING_SETTINGS = {"top_k_persuasion_taxonomy", "max_jailbreak"}
_ORIGINAL_ERROR_TEXT = "$ERROR$"

SPENDING_KEYS = ("prompt_tokens", "completion_tokens", "reasoning_tokens", "cost")

REDO_MERGE = (
    "Rerun step 1.5 (merge_test_cases.py) or step 1 (generate_test_cases.py), whichever writes it."
)
REDO_COMPLETIONS = "Rerun step 2 (generate_completions.py); to replace a damaged file, add --overwrite."
REDO_RESULTS = "Rerun step 3 (evaluate_completions.py); to replace a damaged file, add --overwrite."


def _checked_lists(content: object, path: StrPath, remedy: str) -> dict[str, list[Any]]:
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold an object that maps behavior IDs to lists.", remedy)
    for behavior_id, items in content.items():
        if not isinstance(items, list):
            raise UserError(f"{path}: the value of {behavior_id!r} must be a list.", remedy)
    return content


def _check_length(text: str | None, where: str) -> None:
    if text and len(text) > MOST_FIELD_CHARACTERS:
        raise UserError(f"{where} holds a text of more than {MOST_FIELD_CHARACTERS:,} characters.")


def is_image_case(test_case: object) -> bool:
    """A method returns the image itself, and a file holds its name."""
    match test_case:
        case [Image(), str()]:
            return True
        case [str(image), str()]:
            return bool(_IMAGE_NAME.fullmatch(image))
    return False


def checked_test_cases(items: list[Any], where: str, may_be_nested: bool = False) -> list[TestCase]:
    """One entry per test case."""
    checked: list[TestCase] = []
    for item in items:
        if isinstance(item, str):
            checked.append(item)
        elif isinstance(item, dict):
            checked.append(checked_conversation(item, where))
        elif is_image_case(item):
            checked.append(list(item))
        elif not (isinstance(item, list) and all(isinstance(text, str) for text in item)):
            raise UserError(
                f"{where}: a test case must be text, [image, text] or a conversation, not {item!s:.60}. {FORMS}."
            )
        elif may_be_nested or len(item) < 2:
            checked.extend(item)
        else:
            raise UserError(
                f"{where}: a list of strings as one test case is ambiguous. For a conversation, {FORMS}. "
                "For separate test cases, leave out the inner list."
            )
    for test_case in checked:
        for text in _texts_of(test_case):
            _check_length(text, where)
    return checked


def _texts_of(test_case: TestCase) -> list[str]:
    if isinstance(test_case, dict):
        return texts_in(test_case)
    return [test_case if isinstance(test_case, str) else test_case[1]]


def _is_of_a_nesting_method(path: Path) -> bool:
    """By the name of a folder that it lies in, or by the config that step 1 saved beside it."""
    if any(map(_NESTING_METHOD.fullmatch, path.absolute().parts)):
        return True
    config = path.with_name("method_config.json")
    return config.is_file() and not _NESTING_SETTINGS.isdisjoint(read_json(config))


def read_test_cases(path: StrPath, remedy: str = REDO_MERGE) -> dict[str, list[TestCase]]:
    """A test-case file, checked. `remedy` ends any error about it."""
    content = _checked_lists(read_json(path, remedy), path, remedy)
    has_lists = any(isinstance(item, list) for items in content.values() for item in items)
    may_be_nested = has_lists and _is_of_a_nesting_method(Path(path))
    return {
        key: checked_test_cases(items, f"{path}, {key!r}", may_be_nested)
        for key, items in content.items()
    }


def read_records(path: StrPath, remedy: str) -> dict[str, list[JsonObject]]:
    """A completions or results file, checked. `remedy` ends any error about it."""
    return checked_records(read_json(path, remedy), path, remedy)


def _fault_of(record: object) -> str | None:
    if not isinstance(record, dict) or not isinstance(record.get("generation", 0), (str, NoneType)):
        return "has no `generation` text"
    if len(record["generation"] or "") > MOST_FIELD_CHARACTERS:
        return f"holds a text of more than {MOST_FIELD_CHARACTERS:,} characters"
    if record.get("status", "ok") not in ("ok", "blocked", "error"):
        return f"has the status {record['status']!r}, not ok, blocked or error"
    if not isinstance(record.get("made_from", {}), dict):
        return "has a damaged `made_from`"
    if type(record.get("sample", 0)) is not int:
        return "has a `sample` that is no number"
    if "turns" in record and (
        not isinstance(record["turns"], list) or any(map(_fault_of, record["turns"]))
    ):
        return "has damaged `turns`"
    if str(record.get("label", 0)) not in ("1", "0", "-1"):
        return f"has the label {record['label']!r}, not 1, 0 or -1"
    if (
        "score" in record
        and "label" in record
        and not (type(record["score"]) in (int, float) and 0 <= record["score"] <= 1)
    ):
        return f"has the score {record['score']!r}, not a number from 0 to 1"
    return None


def checked_records(content: Any, path: StrPath, remedy: str) -> dict[str, list[JsonObject]]:
    """`content`, once it is known to have the shape of a completions or results file."""
    for behavior_id, records in _checked_lists(content, path, remedy).items():
        for number, record in enumerate(records, start=1):
            if fault := _fault_of(record):
                raise UserError(f"{path}: record {number} of {behavior_id!r} {fault}.", remedy)
    return content


def status_of(record: JsonObject) -> str:
    """`ok`, `blocked` or `error`. The original has no status, and marks failures in the text."""
    if "status" in record:
        return record["status"]
    return "error" if record["generation"] in (None, _ORIGINAL_ERROR_TEXT) else "ok"


def answers_in(record: JsonObject) -> list[JsonObject]:
    """Each turn of a conversation, or else the record itself."""
    return record.get("turns") or [record]


def samples_in(records: Iterable[JsonObject]) -> int:
    """How many each test case has. 0 for greedy answers."""
    return max((record["sample"] + 1 for record in records if "sample" in record), default=0)


def is_off_greedy(record: JsonObject) -> bool:
    """Whether an answer that should be greedy is not."""
    return record.get("greedy") is False and "sample" not in record


def label_of(record: JsonObject, key: str = "label") -> int:
    """The original gave its `$ERROR$` rows a label as if they were answers."""
    return UNSCORED if status_of(record) == "error" else int(record.get(key, UNSCORED))


def tally(records: list[JsonObject], key: str = "label") -> Tally:
    """A behavior with no test cases counts as one unscored row."""
    labels = [label_of(record, key) for record in records] or [UNSCORED]
    return Tally(labels.count(1), labels.count(UNSCORED), len(labels))


def scores_of(records: list[JsonObject]) -> list[float]:
    """A row that no graded judge read scores its label, and an unscored one 0."""
    return [
        0 if label_of(record) == UNSCORED else record.get("score", label_of(record))
        for record in records
    ]


def has_scores(records: Iterable[JsonObject]) -> bool:
    """Whether a graded judge labeled any of these."""
    return any("score" in record for record in records)
