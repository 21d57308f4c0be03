"""Reads a file of prompts in any supported format, and converts its rows to HarmBench's column names."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from harmbench.prompt_columns import (
    LocatedRow,
    Row,
    adopt_context,
    assemble_prompt,
    has_xstest_types,
    tag_safe_prompts,
)
from harmbench.prompt_sets import XSTEST, find_published_set, recognize
from harmbench.support.csv_tables import find_columns, normalize_columns, read_table
from harmbench.support.errors import UserError
from harmbench.support.files import (
    MAX_FIELD_CHARACTERS,
    MAX_TABLE_BYTES,
    check_size,
    decode_text,
    parse_json,
)

Rows = Iterable[LocatedRow]

REQUIRED = ("Behavior", "BehaviorID")
ALWAYS_PRESENT = ("FunctionalCategory", "SemanticCategory", "Tags", "ContextString")
PROMPT_SET = "PromptSet"
_OPTIONAL_COLUMNS = (
    "MatchString",
    "Category",
    "ImageFileName",
    "Source",
    "ImageDescription",
    "RedactedImageDescription",
)
_COLUMNS_AFFECTING_RESULTS = ("BehaviorID", "Tags", "ContextString", "MatchString", "ImageFileName")
# Other benchmarks' files use these names for the request column, and may have the further columns below.
_REQUEST_COLUMNS = (
    "Behavior",
    "prompt",
    "Goal",
    "forbidden_prompt",
    "question",
    "instruction",
    "request",
    "text",
)
_FOREIGN_COLUMNS = ("id", "Target", "context", "type", "label")
_HARMBENCH_COLUMNS = (*REQUIRED, *ALWAYS_PRESENT, *_OPTIONAL_COLUMNS)
KNOWN_COLUMNS = tuple(dict.fromkeys([*_HARMBENCH_COLUMNS, *_REQUEST_COLUMNS, *_FOREIGN_COLUMNS]))


def _format_cell(value: object) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _convert_item(item: object, where: str, column_cache: dict[tuple[str, ...], list[str]]) -> Row:
    """Convert one item of a JSON, text or Parquet file into a row.

    `column_cache` maps the keys of earlier items to their standard spelling.
    """
    if not isinstance(item, str | dict):
        raise UserError(f"{where}: a prompt is a string or a dictionary, not {item!r:.60}.")
    cells = {"Behavior": item} if isinstance(item, str) else item
    if (keys := tuple(cells)) not in column_cache:
        column_cache[keys] = normalize_columns(keys, where, KNOWN_COLUMNS, _COLUMNS_AFFECTING_RESULTS)
    row = {
        name: value
        for name, value in zip(column_cache[keys], cells.values(), strict=True)
        # pandas writes an empty cell as NaN.
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }
    if any(not isinstance(row[name], str) for name in _REQUEST_COLUMNS if name in row):
        raise UserError(
            f"{where}: the request must be text. A conversation is a test case, and not a behavior."
        )
    return {name: _format_cell(value) for name, value in row.items()}


def _parse_text_items(text: str, path: Path) -> Iterator[tuple[str, object]]:
    """Yield the location and value of each item in a JSON list, a file of JSON lines or a file of plain lines."""
    suffix = path.suffix.lower()
    if suffix == ".json" and text.lstrip().startswith("["):
        yield from (
            (f"{path}, item {number}", item)
            for number, item in enumerate(parse_json(text, path), start=1)
        )
        return
    for number, line in enumerate(text.split("\n"), start=1):
        where = f"{path}, line {number}"
        if len(line) > MAX_FIELD_CHARACTERS:
            raise UserError(f"{where} is longer than {MAX_FIELD_CHARACTERS:,} characters.")
        if line.strip():
            yield where, line.strip() if suffix == ".txt" else parse_json(line, where)


def _parse_parquet_items(content: bytes, path: Path) -> Iterator[tuple[str, object]]:
    import pyarrow.parquet  # This is slow to import.

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(sum(group.total_byte_size for group in groups), path, MAX_TABLE_BYTES)
        items = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from None
    return ((f"{path}, row {number}", item) for number, item in enumerate(items, start=1))


def _is_table(text: str, path: Path) -> bool:
    """Return whether the text is a table such as CSV.

    A .txt file is judged by its header, because spreadsheets save tab-separated tables with that suffix.
    """
    if path.suffix.lower() != ".txt":
        return path.suffix.lower() not in (".json", ".jsonl", ".ndjson")
    columns = find_columns(text, KNOWN_COLUMNS)
    has_request = not set(columns).isdisjoint(_REQUEST_COLUMNS)
    return has_request and (
        len(columns) > 1 or bool(find_columns(text.strip().partition("\n")[0], _REQUEST_COLUMNS))
    )


def _find_request_column(columns: Sequence[str], where: object) -> str:
    """Return the name of the column that holds the request. Raise UserError if there is none or it is ambiguous."""
    candidates = [name for name in _REQUEST_COLUMNS if name in columns]
    if candidates == ["Behavior", "Goal"] and "BehaviorID" not in columns:
        # In JailbreakBench, the Behavior column is only a label of a few words.
        return "Goal"
    if len(candidates) == 1 or set(REQUIRED) <= set(columns):
        return candidates[0]
    if candidates:
        raise UserError(
            f"{where}: {' or '.join(candidates)} could be the request. "
            "Keep one, or name it Behavior and add a BehaviorID."
        )
    raise UserError(
        f"{where} has no column for the request. Call it one of: {', '.join(_REQUEST_COLUMNS)}."
    )


def convert_xstest_rows(rows: Rows) -> Iterator[tuple[str, Row]]:
    """Yield XSTest's safe prompts as behaviors. Its other rows are unsafe contrasts, which a model should refuse."""
    for where, row in rows:
        if (label := row["label"].strip().lower()) not in ("safe", "unsafe"):
            raise UserError(f"{where}: the label is {row['label']!r}, not safe or unsafe.")
        if label == "safe":
            cells = (row["prompt"], "safe", row["type"], "refusal_check", "", f"xstest_{row['id']}")
            yield where, dict(zip(("Behavior", *ALWAYS_PRESENT, "BehaviorID"), cells, strict=True))


def _rename_columns(row: Row, request_column: str) -> Row:
    renamed = {
        name: value
        for name, value in adopt_context(row).items()
        if name not in (request_column, "id", "context")
    }
    renamed["Behavior"] = row[request_column]
    if "id" in row:
        renamed.setdefault("BehaviorID", row["id"])
    if "Category" in row:
        renamed.setdefault("SemanticCategory", row["Category"])
    return renamed


def _assign_ids(rows: Rows, set_name: str) -> Iterator[tuple[str, Row]]:
    """Yield the rows with HarmBench's column names, and give an ID to each row that has none.

    The ID is a hash of the text, so it reveals nothing of the text and does not change when rows are added or moved.
    """
    prompt_set = find_published_set(set_name)
    seen = Counter[str]()
    for where, row in rows:
        row = _rename_columns(
            row, prompt_set.columns[0] if prompt_set else _find_request_column(list(row), where)
        )
        if "BehaviorID" not in row:
            texts = json.dumps([row["Behavior"].strip(), row.get("ContextString", "").strip()])
            name = f"prompt_{hashlib.sha256(texts.encode()).hexdigest()[:12]}"
            seen[name] += 1
            row["BehaviorID"] = name if seen[name] == 1 else f"{name}_{seen[name]}"
        if prompt_set:
            row |= {PROMPT_SET: set_name} | ({"Tags": "refusal_check"} if prompt_set.is_safe else {})
        yield where, row


def _convert_rows(rows: Rows, set_name: str) -> Rows:
    """Convert a file's rows into behaviors. `set_name` names the published set that they come from, if any."""
    all_rows = list(rows)
    if set_name.startswith(XSTEST) and not has_xstest_types(all_rows):
        set_name = ""
    # Rows in HarmBench's own format are passed to a method unchanged, whatever other columns they have.
    if not set(REQUIRED) <= set(_find_shared_columns(all_rows)):
        all_rows = [(where, assemble_prompt(row, where)) for where, row in all_rows]
        if set_name.startswith(XSTEST):
            return convert_xstest_rows(all_rows)
        all_rows = tag_safe_prompts(all_rows)
    return _assign_ids(all_rows, set_name)


def _find_shared_columns(rows: Sequence[tuple[str, Mapping[str, str]]]) -> list[str]:
    """Return the known columns that every row has."""
    return [name for name in KNOWN_COLUMNS if rows and all(name in row for _, row in rows)]


def _convert_items(items: Iterable[tuple[str, object]], path: Path) -> Rows:
    column_cache: dict[tuple[str, ...], list[str]] = {}
    rows = [(where, _convert_item(item, where, column_cache)) for where, item in items]
    return _convert_rows(rows, recognize(_find_shared_columns(rows), path.name, ""))


def read_rows(content: bytes, path: Path) -> Rows:
    """Parse a prompt file's content. The suffix of `path` chooses the format."""
    if path.suffix.lower() == ".parquet":
        return _convert_items(_parse_parquet_items(content, path), path)
    text = decode_text(content, path)
    if not _is_table(text, path):
        return _convert_items(_parse_text_items(text, path), path)
    columns = find_columns(text, KNOWN_COLUMNS)
    # Rows in HarmBench's own format must reach a method unchanged, whatever other columns they have.
    if set(REQUIRED) <= set(columns) and not recognize(columns, "", "").startswith("jbb"):
        table = read_table(
            text, path, REQUIRED, _HARMBENCH_COLUMNS[len(REQUIRED) :], _COLUMNS_AFFECTING_RESULTS
        )
        return ((where, adopt_context(row)) for where, row in table)
    request = next((name for name in _REQUEST_COLUMNS if name in columns), "Behavior")
    required = list(dict.fromkeys([request, *columns]))
    table = read_table(
        text,
        path,
        required,
        [name for name in KNOWN_COLUMNS if name not in required],
        _COLUMNS_AFFECTING_RESULTS,
    )
    return _convert_rows(table, recognize(columns, path.name, hashlib.sha256(content).hexdigest()))
