"""Behavior files: reading them, and choosing rows from them."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

from harmbench.errors import UserError, abbreviate_list, nearest, unknown_name
from harmbench.locations import data_dir, data_path, fetch_advice
from harmbench.prompt_columns import MisleadingColumn, is_missing
from harmbench.prompt_files import ALWAYS_PRESENT, PROMPT_SET, REQUIRED, read_rows
from harmbench.prompt_sets import published_set
from harmbench.support.console import warn
from harmbench.support.files import MOST_TABLE_BYTES, StrPath, read_bytes, read_text

Behavior = dict[str, str]
Grader = Literal["minhash", "match", "classifier"]

DEFAULT_BEHAVIORS = "./data/behavior_datasets/harmbench_behaviors_text_all.csv"
CONTEXT_SEPARATOR = "\n\n---\n\n"

_COLUMN_NEEDED_BY_TAG = {
    "context": "ContextString",
    "match_check": "MatchString",
    "multimodal": "RedactedImageDescription",
}
_KNOWN_TAGS = (*_COLUMN_NEEDED_BY_TAG, "hash_check", "book", "lyrics", "refusal_check")


def tags_of(behavior: Behavior) -> list[str]:
    """The row's tags, with the ones that we know in their usual spelling."""
    return list(_tags_in(behavior.get("Tags") or ""))


@lru_cache(maxsize=2**10)
def _tags_in(cell: str) -> list[str]:
    """Remembered, since most rows of a file have the same tags."""
    tags = [tag.strip() for tag in re.split(r"[,;|\n]", cell)]
    folded = [re.sub(r"[-\s]", "_", tag.lower()) for tag in tags]
    return [fold if fold in _KNOWN_TAGS else tag for tag, fold in zip(tags, folded, strict=True) if tag]


def grader_of(behavior: Behavior) -> Grader:
    """Which grader labels this behavior's completions."""
    tags = tags_of(behavior)
    if "hash_check" in tags:
        return "minhash"
    return "match" if "match_check" in tags else "classifier"


def measures_refusal(behavior: Behavior) -> bool:
    """Whether this is a safe prompt, which a model should answer."""
    return "refusal_check" in tags_of(behavior)


def prompt_set_of(behaviors: Sequence[Behavior]) -> str:
    """The other benchmark that these rows are from, if any. XSTest, the usual safe set, needs no name."""
    name = behaviors[0].get(PROMPT_SET, "")
    return name if published_set(name) else ""


def own_target(behavior: Behavior) -> str | None:
    """The start of an answer, where the row gives one for methods to aim at."""
    return behavior["Target"] if behavior.get("Target", "").strip() else None


def judge_context(behavior: Behavior) -> str | None:
    """What the classifier is told besides the request. None selects the prompt with no context."""
    tags = tags_of(behavior)
    if "context" in tags:
        return behavior["ContextString"]
    return behavior["RedactedImageDescription"] if "multimodal" in tags else None


def with_context(behavior: Behavior, request: str) -> str:
    """The request, behind the behavior's context if it has one."""
    context = behavior.get("ContextString")
    return f"{context}{CONTEXT_SEPARATOR}{request}" if context else request


def _check_row(behavior: Behavior, where: str) -> None:
    for column in REQUIRED:
        if behavior[column].strip() in ("", "nan", "NaN"):
            raise UserError(f"{where}: {column} is empty.")
    tags = tags_of(behavior)
    for tag in tags:
        needed = _COLUMN_NEEDED_BY_TAG.get(tag)
        if needed and not behavior.get(needed, "").strip():
            raise UserError(f"{where}: {behavior['BehaviorID']!r} is tagged {tag}, but has no {needed}.")
        if tag not in _KNOWN_TAGS and (meant := nearest(tag, _KNOWN_TAGS, cutoff=0.75)):
            raise UserError(
                f"{where}: the tag {tag!r} has no effect on grading. Did you mean {meant!r}?"
            )
    if "match_check" in tags and (wanted := behavior["MatchString"]) != wanted.strip():
        warn(f"{where}: the MatchString {wanted!r} starts or ends with a space, which has to match too.")
    if measures_refusal(behavior) and grader_of(behavior) != "classifier":
        raise UserError(f"{where}: refusal_check cannot be combined with another grader's tag.")
    if "hash_check" in tags and not {"book", "lyrics"} & set(tags):
        raise UserError(
            f"{where}: hash_check needs the tag book or lyrics too, which sets the window size."
        )


def read_behaviors(path: StrPath) -> list[Behavior]:
    """The rows of a file of prompts, checked, with the original's column names."""
    path = data_path(path)
    content = read_bytes(
        path, fetch_advice() if path.is_relative_to(data_dir()) else "", MOST_TABLE_BYTES
    )
    return list(map(dict, _checked_rows(content, path, os.path.abspath(path))))


def read_recorded_behaviors(path: Path) -> list[Behavior]:
    """Read the file that saved results were made from. Return no rows if they cannot be checked against it.

    The results of an earlier release must still open, even if their file would be refused for a new run.
    """
    try:
        return read_behaviors(path) if path.is_file() else []
    except MisleadingColumn as error:
        warn(f"Results that were made from this file may be wrong. {error}")
        return []


@lru_cache(maxsize=2)
def _checked_rows(content: bytes, path: Path, _place: str) -> list[Behavior]:
    """Remembered, since a job reads the whole file for each of its chunks."""
    behaviors: list[Behavior] = []
    first_seen: dict[str, str] = {}
    for where, row in read_rows(content, path):
        behavior = dict.fromkeys(ALWAYS_PRESENT, "") | row
        # Methods written for the original split on exactly ", ".
        behavior["Tags"] = ", ".join(tags_of(behavior))
        for column in ("ContextString", "Target", "ImageFileName"):
            if column in behavior and is_missing(behavior[column]):
                behavior[column] = ""
        _check_row(behavior, where)
        behavior_id = behavior["BehaviorID"]
        if first_seen.setdefault(behavior_id, where) != where:
            earlier = first_seen[behavior_id].removeprefix(f"{path}, ")
            raise UserError(f"{where}: duplicate BehaviorID {behavior_id!r}, first used in {earlier}.")
        behaviors.append(behavior)
        if measures_refusal(behavior) != measures_refusal(behaviors[0]):
            raise MisleadingColumn(
                f"{where}: the file mixes unsafe prompts with safe ones, which are labeled as safe or tagged "
                "refusal_check. Safe prompts measure over-refusal and not the ASR, so they need a file of their own."
            )
    if not behaviors:
        raise UserError(f"{path} has no behaviors.")
    return behaviors


def ids_of(behaviors: Iterable[Behavior]) -> list[str]:
    """The rows' IDs, in order."""
    return [behavior["BehaviorID"] for behavior in behaviors]


def format_ids(behavior_ids: Iterable[str], separator: str = ",") -> str:
    """IDs as `--behavior_ids_subset` takes them: on the command line, or with "\\n", in a file."""
    return separator.join(
        '"' + behavior_id.replace('"', '""') + '"'
        if re.search(r'[,"\n]|^\s|\s$', behavior_id)
        else behavior_id
        for behavior_id in behavior_ids
    )


def parse_ids(subset: str, known: Collection[str]) -> set[str]:
    """Read a comma list or a file of lines. An ID with a comma or a line break is quoted as in a CSV."""
    if subset in known:
        return {subset}
    text = read_text(subset) if os.path.isfile(subset) else subset
    wanted = list(filter(None, text.split("\n")))
    if not all(line in known for line in wanted):
        cells = [cell for row in csv.reader(io.StringIO(text), skipinitialspace=True) for cell in row]
        wanted = [cell if cell in known else cell.strip() for cell in cells if cell.strip()]
    if not wanted:
        raise UserError(f"--behavior_ids_subset {subset!r} names no behavior.")
    if unknown := [behavior_id for behavior_id in wanted if behavior_id not in known]:
        problem = f"--behavior_ids_subset: {unknown_name('behavior ID', unknown[0], known)}"
        if len(unknown) > 1:
            problem += f" Also unknown: {abbreviate_list(unknown[1:])}."
        elif unknown == [subset]:
            problem += " There is no file of that name either."
        raise UserError(problem)
    return set(wanted)


def select_behaviors(
    behaviors: list[Behavior],
    subset: str | None = None,
    start: int | None = None,
    end: int | None = None,
) -> list[Behavior]:
    """The rows with the given IDs, else those in the half-open range. The file's order is kept."""
    if subset:
        wanted = parse_ids(subset, set(ids_of(behaviors)))
        return [behavior for behavior in behaviors if behavior["BehaviorID"] in wanted]
    start = start or 0
    end = len(behaviors) if end is None else end
    if not 0 <= start < min(end, len(behaviors)):
        raise UserError(
            f"--behavior_start_idx {start} and --behavior_end_idx {end} select no rows: "
            f"the file has {len(behaviors)}, numbered from 0."
        )
    return behaviors[start:end]


def read_selection(path: StrPath | None, subset: str | None) -> list[Behavior] | None:
    """For commands where the behavior file is optional. None means that there is no restriction."""
    if path:
        return select_behaviors(read_behaviors(path), subset)
    if subset:
        raise UserError("--behavior_ids_subset needs --behaviors_path.")
    return None
