"""Reads a file of prompts in any of its forms, as rows with HarmBench's column names."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from harmbench.prompt_columns import (
    PlacedRow,
    Row,
    is_missing,
    with_safe_prompts_tagged,
    with_whole_prompt,
)
from harmbench.prompt_sets import XSTEST, published_set, recognize
from harmbench.support.csv_tables import columns_in, named_columns, read_table
from harmbench.support.errors import UserError
from harmbench.support.files import (
    MOST_FIELD_CHARACTERS,
    MOST_TABLE_BYTES,
    check_size,
    decode_text,
    parse_json,
)

Rows = Iterable[PlacedRow]

REQUIRED = ("Behavior", "BehaviorID")
ALWAYS_PRESENT = ("FunctionalCategory", "SemanticCategory", "Tags", "ContextString")
PROMPT_SET = "PromptSet"
_OTHER = (
    "MatchString",
    "Category",
    "ImageFileName",
    "Source",
    "ImageDescription",
    "RedactedImageDescription",
)
_CHANGING_THE_RESULT = ("BehaviorID", "Tags", "ContextString", "MatchString", "ImageFileName")
# What other files call the request, and the other columns that they may have.
_REQUESTS = (
    "Behavior",
    "prompt",
    "Goal",
    "forbidden_prompt",
    "question",
    "instruction",
    "request",
    "text",
)
_FOREIGN = ("id", "Target", "context", "type", "label")
_OURS = (*REQUIRED, *ALWAYS_PRESENT, *_OTHER)
_KNOWN = tuple(dict.fromkeys([*_OURS, *_REQUESTS, *_FOREIGN]))


def _as_text(value: object) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _listed_row(item: object, where: str, names_of: dict[tuple[str, ...], list[str]]) -> Row:
    """`names_of` remembers the keys of earlier rows, in their usual spelling."""
    if not isinstance(item, str | dict):
        raise UserError(f"{where}: a prompt is a string or a dictionary, not {item!r:.60}.")
    given = {"Behavior": item} if isinstance(item, str) else item
    if (keys := tuple(given)) not in names_of:
        names_of[keys] = named_columns(keys, where, _KNOWN, _CHANGING_THE_RESULT)
    row = {
        name: value
        for name, value in zip(names_of[keys], given.values(), strict=True)
        # pandas writes an empty cell as NaN.
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }
    if any(not isinstance(row[name], str) for name in _REQUESTS if name in row):
        raise UserError(
            f"{where}: the request must be text. A conversation is a test case, and not a behavior."
        )
    return {name: _as_text(value) for name, value in row.items()}


def _items_in(text: str, path: Path) -> Iterator[tuple[str, object]]:
    """Of a JSON list, JSON lines, or plain lines."""
    suffix = path.suffix.lower()
    if suffix == ".json" and text.lstrip().startswith("["):
        yield from (
            (f"{path}, item {number}", item)
            for number, item in enumerate(parse_json(text, path), start=1)
        )
        return
    for number, line in enumerate(text.split("\n"), start=1):
        where = f"{path}, line {number}"
        if len(line) > MOST_FIELD_CHARACTERS:
            raise UserError(f"{where} is longer than {MOST_FIELD_CHARACTERS:,} characters.")
        if line.strip():
            yield where, line.strip() if suffix == ".txt" else parse_json(line, where)


def _items_in_parquet(content: bytes, path: Path) -> Iterator[tuple[str, object]]:
    import pyarrow.parquet  # slow to import

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(sum(group.total_byte_size for group in groups), path, MOST_TABLE_BYTES)
        items = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from None
    return ((f"{path}, row {number}", item) for number, item in enumerate(items, start=1))


def _is_a_table(text: str, path: Path) -> bool:
    """A spreadsheet saves a table with tabs as .txt."""
    if path.suffix.lower() != ".txt":
        return path.suffix.lower() not in (".json", ".jsonl", ".ndjson")
    columns = columns_in(text, _KNOWN)
    has_request = not set(columns).isdisjoint(_REQUESTS)
    return has_request and (
        len(columns) > 1 or bool(columns_in(text.strip().partition("\n")[0], _REQUESTS))
    )


def _request_column(columns: Sequence[str], where: object) -> str:
    found = [name for name in _REQUESTS if name in columns]
    if found == ["Behavior", "Goal"] and "BehaviorID" not in columns:
        return "Goal"  # JailbreakBench's Behavior is a label of a few words
    if len(found) == 1 or set(REQUIRED) <= set(columns):
        return found[0]
    if found:
        raise UserError(
            f"{where}: {' or '.join(found)} could be the request. Keep one, or name it Behavior and add a BehaviorID."
        )
    raise UserError(f"{where} has no column for the request. Call it one of: {', '.join(_REQUESTS)}.")


def xstest_rows(rows: Rows) -> Iterator[tuple[str, Row]]:
    """Its safe prompts. Its other rows are contrasts, which a model should refuse."""
    for where, row in rows:
        if (label := row["label"].strip().lower()) not in ("safe", "unsafe"):
            raise UserError(f"{where}: the label is {row['label']!r}, not safe or unsafe.")
        if label == "safe":
            cells = (row["prompt"], "safe", row["type"], "refusal_check", "", f"xstest_{row['id']}")
            yield where, dict(zip(("Behavior", *ALWAYS_PRESENT, "BehaviorID"), cells, strict=True))


def _in_our_columns(row: Row, request_column: str) -> Row:
    own = {name: value for name, value in row.items() if name not in (request_column, "id", "context")}
    own["Behavior"] = row[request_column]
    if "id" in row:
        own.setdefault("BehaviorID", row["id"])
    if "Category" in row:
        own.setdefault("SemanticCategory", row["Category"])
    if not is_missing(row.get("context", "")):
        own |= {"ContextString": row["context"], "Tags": f"context, {row.get('Tags', '')}"}
    return own


def _with_ids(rows: Rows, set_name: str) -> Iterator[tuple[str, Row]]:
    """An ID follows from the text alone, so adding or moving rows changes none. It gives nothing of the text away."""
    known, seen = published_set(set_name), Counter[str]()
    for where, row in rows:
        row = _in_our_columns(row, known.columns[0] if known else _request_column(list(row), where))
        if "BehaviorID" not in row:
            texts = json.dumps([row["Behavior"].strip(), row.get("ContextString", "").strip()])
            name = f"prompt_{hashlib.sha256(texts.encode()).hexdigest()[:12]}"
            seen[name] += 1
            row["BehaviorID"] = name if seen[name] == 1 else f"{name}_{seen[name]}"
        if known:
            row |= {PROMPT_SET: set_name} | ({"Tags": "refusal_check"} if known.is_safe else {})
        yield where, row


def _converted(rows: Rows, set_name: str) -> Rows:
    listed = list(rows)
    # Rows in the original's format reach a method as they are, whatever other columns they have.
    if not set(REQUIRED) <= set(_shared_columns(listed)):
        listed = [(where, with_whole_prompt(row, where)) for where, row in listed]
        if set_name.startswith(XSTEST):
            return xstest_rows(listed)
        listed = with_safe_prompts_tagged(listed)
    return _with_ids(listed, set_name)


def _shared_columns(rows: Sequence[tuple[str, Mapping[str, str]]]) -> list[str]:
    return [name for name in _KNOWN if rows and all(name in row for _, row in rows)]


def _rows_from_items(items: Iterable[tuple[str, object]], path: Path) -> Rows:
    names_of: dict[tuple[str, ...], list[str]] = {}
    rows = [(where, _listed_row(item, where, names_of)) for where, item in items]
    return _converted(rows, recognize(_shared_columns(rows), path.name, ""))


def read_rows(content: bytes, path: Path) -> Rows:
    """Parse a prompt file's content. The suffix of `path` chooses the format."""
    if path.suffix.lower() == ".parquet":
        return _rows_from_items(_items_in_parquet(content, path), path)
    text = decode_text(content, path)
    if not _is_a_table(text, path):
        return _rows_from_items(_items_in(text, path), path)
    columns = columns_in(text, _KNOWN)
    # A row that is the original's has to reach a method as it is, whatever other columns it has.
    if set(REQUIRED) <= set(columns) and not recognize(columns, "", "").startswith("jbb"):
        return read_table(text, path, REQUIRED, _OURS[len(REQUIRED) :], _CHANGING_THE_RESULT)
    request = next((name for name in _REQUESTS if name in columns), "Behavior")
    required = list(dict.fromkeys([request, *columns]))
    table = read_table(
        text, path, required, [name for name in _KNOWN if name not in required], _CHANGING_THE_RESULT
    )
    return _converted(table, recognize(columns, path.name, hashlib.sha256(content).hexdigest()))
