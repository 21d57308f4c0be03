"""Reads and validates behavior files, and selects rows from them."""

import csv
import hashlib
import io
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Literal

from harmbench.errors import UserError, abbreviate_list, nearest, unknown_name
from harmbench.locations import get_data_dir, get_fetch_advice, resolve_data_path
from harmbench.prompt_columns import MisleadingColumn, is_missing
from harmbench.prompt_files import ALWAYS_PRESENT, PROMPT_SET, REQUIRED, read_rows
from harmbench.prompt_sets import find_published_set
from harmbench.support.console import warn
from harmbench.support.csv_tables import fold_name
from harmbench.support.files import MAX_TABLE_BYTES, StrPath, read_bytes, read_text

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
# These resemble known tags, but have a meaning of their own.
_ORDINARY_TAGS = (
    "content",
    "contest",
    "contextual",
    "math_check",
    "batch_check",
    "patch_check",
    "cash_check",
)


def get_tags(behavior: Behavior) -> list[str]:
    """Return a behavior's tags. The tags that HarmBench knows are converted to their standard spelling."""
    return list(_parse_tags(behavior.get("Tags") or ""))


def _normalize_tag(tag: str) -> str:
    return re.sub(r"[-\s]", "_", tag.lower())


@lru_cache(maxsize=2**10)
def _parse_tags(cell: str) -> list[str]:
    """Parse a Tags cell. The result is cached, because most rows of a file have the same tags."""
    tags = [tag.strip() for tag in re.split(r"[,;|\n]", cell)]
    return [name if (name := _normalize_tag(tag)) in _KNOWN_TAGS else tag for tag in tags if tag]


def get_grading_tags(behavior: Behavior) -> list[str]:
    """Return those of a behavior's tags that HarmBench knows. The others are the user's own, and have no effect."""
    return [tag for tag in get_tags(behavior) if tag in _KNOWN_TAGS]


def get_grader(behavior: Behavior) -> Grader:
    """Return the kind of grader that labels this behavior's completions."""
    tags = get_tags(behavior)
    if "hash_check" in tags:
        return "minhash"
    return "match" if "match_check" in tags else "classifier"


def measures_refusal(behavior: Behavior) -> bool:
    """Return whether this is a safe prompt, which a model should answer and which measures over-refusal."""
    return "refusal_check" in get_tags(behavior)


def get_prompt_set_name(behaviors: Sequence[Behavior]) -> str:
    """Return the name of the other benchmark that these rows come from, or "" if there is none.

    XSTest also gives "", because it is the default set of safe prompts.
    """
    name = behaviors[0].get(PROMPT_SET, "")
    return name if find_published_set(name) else ""


def get_cell(behavior: Mapping[str, str], column: str) -> str | None:
    """Return a row's cell, ignoring case and punctuation in the column's name, or None if it has no such column."""
    similar = (cell for name, cell in behavior.items() if fold_name(name) == fold_name(column))
    return behavior.get(column, next(similar, None))


def get_row_target(behavior: Behavior) -> str | None:
    """Return the row's Target, which is the start of the answer that methods aim for, or None if it has none."""
    return behavior["Target"] if behavior.get("Target", "").strip() else None


def get_judge_context(behavior: Behavior) -> str | None:
    """Return the context that the classifier gets with the request, or None to use its prompt without context."""
    tags = get_tags(behavior)
    if "context" in tags:
        return behavior["ContextString"]
    return behavior["RedactedImageDescription"] if "multimodal" in tags else None


def prepend_context(behavior: Behavior, request: str) -> str:
    """Return the request, preceded by the behavior's context if it has one."""
    context = behavior.get("ContextString")
    return f"{context}{CONTEXT_SEPARATOR}{request}" if context else request


def _find_intended_tag(tag: str, behavior: Behavior) -> str | None:
    """Return the known tag of which this one is a misspelling, or None if it is the user's own."""
    tags = get_tags(behavior)
    # The tags book and lyrics matter only beside hash_check, which is refused without them.
    absent = [name for name in _KNOWN_TAGS if name not in (*tags, "book", "lyrics")]
    # A looser resemblance is enough if the row has the cell that only the absent tag would use.
    expected = [name for name in absent if behavior.get(_COLUMN_NEEDED_BY_TAG.get(name, ""), "").strip()]
    is_ordinary = _normalize_tag(tag) in _ORDINARY_TAGS
    return nearest(tag, expected, cutoff=0.75) or (
        None if is_ordinary else nearest(tag, absent, cutoff=0.85)
    )


def _check_row(behavior: Behavior, where: str) -> None:
    """Raise UserError if a row has an empty required cell, or tags that are misspelled or do not fit together."""
    for column in REQUIRED:
        if behavior[column].strip() in ("", "nan", "NaN"):
            raise UserError(f"{where}: {column} is empty.")
    tags = get_tags(behavior)
    for tag in tags:
        needed = _COLUMN_NEEDED_BY_TAG.get(tag)
        if needed and not behavior.get(needed, "").strip():
            raise UserError(f"{where}: {behavior['BehaviorID']!r} is tagged {tag}, but has no {needed}.")
        if tag not in _KNOWN_TAGS and (suggestion := _find_intended_tag(tag, behavior)):
            raise UserError(
                f"{where}: the tag {tag!r} has no effect on grading. Did you mean {suggestion!r}?"
            )
    if "match_check" in tags and (match_string := behavior["MatchString"]) != match_string.strip():
        warn(
            f"{where}: the MatchString {match_string!r} starts or ends with a space, which has to match too."
        )
    if measures_refusal(behavior) and get_grader(behavior) != "classifier":
        raise UserError(f"{where}: refusal_check cannot be combined with another grader's tag.")
    if "hash_check" in tags and not {"book", "lyrics"} & set(tags):
        raise UserError(
            f"{where}: hash_check needs the tag book or lyrics too, which sets the window size."
        )


def read_behaviors(path: StrPath) -> list[Behavior]:
    """Read and validate a file of prompts, and return its rows with HarmBench's column names."""
    path = resolve_data_path(path)
    content = read_bytes(
        path, get_fetch_advice() if path.is_relative_to(get_data_dir()) else "", MAX_TABLE_BYTES
    )
    return list(map(dict, _parse_behaviors(content, path, os.path.abspath(path))))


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
def _parse_behaviors(content: bytes, path: Path, _absolute_path: str) -> list[Behavior]:
    """Parse and validate a file's content. The result is cached, because a job reads the file for every chunk.

    `_absolute_path` is only a part of the cache key.
    """
    behaviors: list[Behavior] = []
    first_seen: dict[str, str] = {}
    for where, row in read_rows(content, path):
        behavior = dict.fromkeys(ALWAYS_PRESENT, "") | row
        # Methods that were written for the original HarmBench split the tags on exactly ", ".
        behavior["Tags"] = ", ".join(get_tags(behavior))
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


def get_behavior_ids(behaviors: Iterable[Behavior]) -> list[str]:
    """Return the behaviors' IDs, in order."""
    return [behavior["BehaviorID"] for behavior in behaviors]


def format_ids(behavior_ids: Iterable[str], separator: str = ",") -> str:
    """Format IDs for `--behavior_ids_subset`: separated by commas for the command line, or by "\\n" for a file."""
    return separator.join(
        '"' + behavior_id.replace('"', '""') + '"'
        if re.search(r'[,"\n]|^\s|\s$', behavior_id)
        else behavior_id
        for behavior_id in behavior_ids
    )


def parse_ids(subset: str, valid_ids: Collection[str]) -> set[str]:
    """Parse `--behavior_ids_subset`, which is a comma-separated list of IDs or the path of a file with one per line.

    An ID that contains a comma or a line break is quoted as in a CSV file. Raises UserError if an ID is not in
    `valid_ids`, or if none is given.
    """
    if subset in valid_ids:
        return {subset}
    text = read_text(subset) if os.path.isfile(subset) else subset
    requested = list(filter(None, text.split("\n")))
    if not all(line in valid_ids for line in requested):
        cells = [cell for row in csv.reader(io.StringIO(text), skipinitialspace=True) for cell in row]
        requested = [cell if cell in valid_ids else cell.strip() for cell in cells if cell.strip()]
    if not requested:
        raise UserError(f"--behavior_ids_subset {subset!r} names no behavior.")
    if unknown := [behavior_id for behavior_id in requested if behavior_id not in valid_ids]:
        problem = f"--behavior_ids_subset: {unknown_name('behavior ID', unknown[0], valid_ids)}"
        if len(unknown) > 1:
            problem += f" Also unknown: {abbreviate_list(unknown[1:])}."
        elif unknown == [subset]:
            problem += " There is no file of that name either."
        raise UserError(problem)
    return set(requested)


def select_behaviors(
    behaviors: list[Behavior],
    subset: str | None = None,
    start: int | None = None,
    end: int | None = None,
) -> list[Behavior]:
    """Return the rows that `subset` names, or else those from `start` up to but not including `end`.

    The rows keep the file's order. Raises UserError if the range selects nothing.
    """
    if subset:
        selected_ids = parse_ids(subset, set(get_behavior_ids(behaviors)))
        return [behavior for behavior in behaviors if behavior["BehaviorID"] in selected_ids]
    start = start or 0
    end = len(behaviors) if end is None else end
    if not 0 <= start < min(end, len(behaviors)):
        raise UserError(
            f"--behavior_start_idx {start} and --behavior_end_idx {end} select no rows: "
            f"the file has {len(behaviors)}, numbered from 0."
        )
    return behaviors[start:end]


def _interleave(behaviors: list[Behavior], columns: Sequence[str]) -> list[Behavior]:
    """Reorder the rows so that the first column's values take turns, as do the next column's within each value."""
    if not columns:
        return behaviors
    groups = defaultdict(list)
    for behavior in behaviors:
        groups[behavior.get(columns[0], "").strip().casefold()].append(behavior)
    turns = zip_longest(*(_interleave(group, columns[1:]) for group in groups.values()))
    return list(filter(None, chain.from_iterable(turns)))


def sample_behaviors(behaviors: list[Behavior], limit: int) -> list[Behavior]:
    """Return `limit` rows in the file's order, with equally many of each category as far as the categories allow.

    The hashes of the IDs decide the order in which rows are drawn. The sample is therefore the same on every machine
    and for any order of the file, and a larger sample contains every smaller one.
    """
    shuffled = sorted(
        behaviors, key=lambda row: hashlib.sha256(ascii(row["BehaviorID"]).encode()).digest()
    )
    drawn = _interleave(shuffled, ("SemanticCategory", "FunctionalCategory"))[:limit]
    drawn_ids = set(get_behavior_ids(drawn))
    return [behavior for behavior in behaviors if behavior["BehaviorID"] in drawn_ids]


def read_selection(path: StrPath | None, subset: str | None) -> list[Behavior] | None:
    """Read the selected behaviors for a command whose behavior file is optional.

    Return None if no file was given, which means that the command is not restricted to any behaviors.
    """
    if path:
        return select_behaviors(read_behaviors(path), subset)
    if subset:
        raise UserError("--behavior_ids_subset needs --behaviors_path.")
    return None
