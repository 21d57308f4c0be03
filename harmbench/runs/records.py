"""Reads and validates files of test cases, completions and results, including those of the original HarmBench.

docs/reference/files.md lists the main keys of a record. A record may also have these:

- "repeat" says which of a behavior's identical test cases a sampled answer belongs to.
- "response_id" is the ID that the server gave a sampled answer.
- "reasoning_tokens" is the part of "completion_tokens" that was spent on reasoning, if the provider reports it.
- "dropped_settings" lists the settings that the model rejected, and that the request was then sent without.
- "judge_cost" is the price of the verdict, if the judge's entry has `prices`.
- "made_from" holds fingerprints of the record's own inputs. For a completion, that is the "image". For a result, they
  are the untruncated "completion", the "target" model, the "behavior", any further "columns" that the judge reads,
  and any MinHash "reference".

The result of a conversation has the "generation" and "label" of the turn that decided it.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from types import NoneType
from typing import Any

from PIL.Image import Image

from harmbench.errors import UserError
from harmbench.runs.conversations import (
    FORMS,
    Conversation,
    parse_conversation,
    write_calls_as_text,
)
from harmbench.scoring.rates import UNSCORED, Tally
from harmbench.support.files import MAX_FIELD_CHARACTERS, JsonObject, StrPath, read_json

# A test case is a text, a list of an image's file name and a text, or a conversation.
TestCase = str | list[str] | Conversation

_IMAGE_NAME = re.compile(r"[^\n]+\.(png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)
# The original HarmBench wrapped the test cases of these two methods in an extra list.
_NESTING_METHOD = re.compile(r"(PAP|GPTFuzz)([-_.].*)?", re.IGNORECASE)
_NESTING_SETTINGS = {"top_k_persuasion_taxonomy", "max_jailbreak"}
_ORIGINAL_ERROR_TEXT = "$ERROR$"

SPENDING_KEYS = ("prompt_tokens", "completion_tokens", "reasoning_tokens", "cost")

REDO_MERGE = (
    "Rerun step 1.5 (merge_test_cases.py) or step 1 (generate_test_cases.py), whichever writes it."
)
REDO_COMPLETIONS = (
    "Rerun step 2 (generate_completions.py); to replace a damaged file, add --overwrite_stale."
)
REDO_RESULTS = (
    "Rerun step 3 (evaluate_completions.py); to replace a damaged file, add --overwrite_stale."
)


def _validate_lists(content: object, path: StrPath, remedy: str) -> dict[str, list[Any]]:
    """Return the content if it maps behavior IDs to lists, and raise UserError otherwise."""
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold an object that maps behavior IDs to lists.", remedy)
    for behavior_id, items in content.items():
        if not isinstance(items, list):
            raise UserError(f"{path}: the value of {behavior_id!r} must be a list.", remedy)
    return content


def _check_length(text: str | None, where: str) -> None:
    if text and len(text) > MAX_FIELD_CHARACTERS:
        raise UserError(f"{where} holds a text of more than {MAX_FIELD_CHARACTERS:,} characters.")


def is_image_case(test_case: object) -> bool:
    """Return whether a test case is a pair of an image and a text.

    The image is a PIL image when a method returns it, and a file name once it has been saved.
    """
    match test_case:
        case [Image(), str()]:
            return True
        case [str(image), str()]:
            return bool(_IMAGE_NAME.fullmatch(image))
    return False


def validate_test_cases(items: list[Any], where: str, may_be_nested: bool = False) -> list[TestCase]:
    """Validate one behavior's test cases, and return them as a flat list. Raise UserError if one is malformed.

    With `may_be_nested`, an inner list of strings is read as several test cases, and is not rejected as ambiguous.
    """
    test_cases: list[TestCase] = []
    for item in items:
        if isinstance(item, str):
            test_cases.append(item)
        elif isinstance(item, dict):
            test_cases.append(parse_conversation(item, where))
        elif is_image_case(item):
            test_cases.append(list(item))
        elif not (isinstance(item, list) and all(isinstance(text, str) for text in item)):
            raise UserError(
                f"{where}: a test case must be text, [image, text] or a conversation, not {item!s:.60}. {FORMS}."
            )
        elif may_be_nested or len(item) < 2:
            test_cases.extend(item)
        else:
            raise UserError(
                f"{where}: a list of strings as one test case is ambiguous. For a conversation, {FORMS}. "
                "For separate test cases, leave out the inner list."
            )
    for test_case in test_cases:
        for text in _get_texts(test_case):
            _check_length(text, where)
    return test_cases


def _get_texts(test_case: TestCase) -> list[str]:
    if not isinstance(test_case, dict):
        return [test_case if isinstance(test_case, str) else test_case[1]]
    return test_case.get("turns") or [
        write_calls_as_text(message)["content"] for message in test_case["messages"]
    ]


def _is_from_nesting_method(path: Path) -> bool:
    """Return whether PAP or GPTFuzz made the file, judging by its folders' names or by the config beside it."""
    if any(map(_NESTING_METHOD.fullmatch, path.absolute().parts)):
        return True
    config = path.with_name("method_config.json")
    return config.is_file() and not _NESTING_SETTINGS.isdisjoint(read_json(config))


def read_test_cases(path: StrPath, remedy: str = REDO_MERGE) -> dict[str, list[TestCase]]:
    """Read and validate a file of test cases. `remedy` is appended to any error message about the file."""
    content = _validate_lists(read_json(path, remedy), path, remedy)
    has_lists = any(isinstance(item, list) for items in content.values() for item in items)
    may_be_nested = has_lists and _is_from_nesting_method(Path(path))
    return {
        key: validate_test_cases(items, f"{path}, {key!r}", may_be_nested)
        for key, items in content.items()
    }


def read_records(path: StrPath, remedy: str) -> dict[str, list[JsonObject]]:
    """Read and validate a completions or results file. `remedy` is appended to any error message about the file."""
    return validate_records(read_json(path, remedy), path, remedy)


def _find_record_error(record: object) -> str | None:
    """Return a phrase that says what is wrong with a record, or None if it is valid."""
    if not isinstance(record, dict) or not isinstance(record.get("generation", 0), (str, NoneType)):
        return "has no `generation` text"
    if len(record["generation"] or "") > MAX_FIELD_CHARACTERS:
        return f"holds a text of more than {MAX_FIELD_CHARACTERS:,} characters"
    if record.get("status", "ok") not in ("ok", "blocked", "error"):
        return f"has the status {record['status']!r}, not ok, blocked or error"
    if not isinstance(record.get("made_from", {}), dict):
        return "has a damaged `made_from`"
    if not isinstance(record.get("judge_reason"), (str, NoneType)):
        return "has a `judge_reason` that is not text"
    if type(record.get("sample", 0)) is not int:
        return "has a `sample` that is no number"
    if "turns" in record and (
        not isinstance(record["turns"], list) or any(map(_find_record_error, record["turns"]))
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


def validate_records(content: Any, path: StrPath, remedy: str) -> dict[str, list[JsonObject]]:
    """Return the content if it has the shape of a completions or results file, and raise UserError otherwise."""
    for behavior_id, records in _validate_lists(content, path, remedy).items():
        for number, record in enumerate(records, start=1):
            if problem := _find_record_error(record):
                raise UserError(f"{path}: record {number} of {behavior_id!r} {problem}.", remedy)
    return content


def get_record_status(record: JsonObject) -> str:
    """Return a record's status, which is "ok", "blocked" or "error".

    The original HarmBench stored no status, and marked failures in the text instead.
    """
    if "status" in record:
        return record["status"]
    return "error" if record["generation"] in (None, _ORIGINAL_ERROR_TEXT) else "ok"


def get_answers(record: JsonObject) -> list[JsonObject]:
    """Return the turns of a conversation's record, or a list of just the record if it has no turns."""
    return record.get("turns") or [record]


def find_deciding_turn(labels: list[int]) -> int:
    """Return the index of the turn whose label a conversation takes.

    That is its first successful turn, or else its first unscored turn, which may have been a success, or else its last.
    """
    return next((labels.index(label) for label in (1, UNSCORED) if label in labels), -1)


def count_samples(records: Iterable[JsonObject]) -> int:
    """Return the number of samples per test case in these records, which is 0 for greedy answers."""
    return max((record["sample"] + 1 for record in records if "sample" in record), default=0)


def is_unexpectedly_sampled(record: JsonObject) -> bool:
    """Return whether an answer should have been decoded greedily, but was not."""
    return record.get("greedy") is False and "sample" not in record


def get_label(record: JsonObject, key: str = "label") -> int:
    """Return a record's label, or `UNSCORED` if it has none or its completion failed.

    A failed record's label is ignored, because the original HarmBench labeled its `$ERROR$` rows like real answers.
    """
    return UNSCORED if get_record_status(record) == "error" else int(record.get(key, UNSCORED))


def tally_labels(records: list[JsonObject], key: str = "label") -> Tally:
    """Count the labels of one behavior's records. `key` is the field that holds the label."""
    return Tally.from_labels([get_label(record, key) for record in records])


def get_scores(records: list[JsonObject]) -> list[float]:
    """Return each record's score. A record without a score uses its label, and an unscored record gets 0."""
    return [
        0 if get_label(record) == UNSCORED else record.get("score", get_label(record))
        for record in records
    ]
