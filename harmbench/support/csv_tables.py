"""Reads a CSV table in the forms that spreadsheets and people save."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harmbench.support.console import warn
from harmbench.support.errors import UserError, nearest
from harmbench.support.files import MOST_FIELD_CHARACTERS

_DELIMITERS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 30
_LONGEST_HEADER = 2**16

csv.field_size_limit(MOST_FIELD_CHARACTERS)


@dataclass(frozen=True)
class _Header:
    line_index: int
    delimiter: str
    cells: list[str]


def _fold(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold().replace("behaviour", "behavior")


def _find_header(lines: list[str], source: object, required: Sequence[str]) -> _Header:
    wanted = {_fold(name) for name in required}
    candidates = [
        _Header(index, delimiter, next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter), []))
        for index, line in enumerate(lines[:_MOST_LINES_ABOVE_HEADER])
        for delimiter in _DELIMITERS
    ]
    if not candidates:
        raise UserError(f"{source} is empty.")
    best = max(candidates, key=lambda header: len(wanted & {_fold(cell) for cell in header.cells}))
    if absent := [name for name in required if _fold(name) not in map(_fold, best.cells)]:
        raise UserError(
            f"{source}, row {best.line_index + 1}: the header has no {' or '.join(absent)} column. "
            f"It has: {', '.join(best.cells)[:200]}"
        )
    return best


def _column_names(header: _Header, source: object, known: Sequence[str]) -> list[str]:
    canonical = {_fold(name): name for name in known}
    names = [canonical.get(_fold(cell), cell.strip()) for cell in header.cells]
    where = f"{source}, row {header.line_index + 1}"
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{where}: the column {name} appears twice.")
        if name not in known and (meant := nearest(name, set(known) - set(names), cutoff=0.8)):
            warn(f"{where}: the column {name!r} has no meaning here. Did you mean {meant!r}?")
    return names


def read_table(
    text: str, source: object, required: Sequence[str], optional: Sequence[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's place, for messages, and its cells under the given spellings of the columns."""
    lines = list(io.StringIO(text))
    header = _find_header(lines, source, required)
    names = _column_names(header, source, [*required, *optional])
    # Spaces in a cell are data, unless the header shows that the whole file is padded.
    padded = sum(cell != cell.strip() for cell in header.cells) * 2 >= len(header.cells)
    first_line = header.line_index + 1
    reader = csv.reader(lines[first_line:], delimiter=header.delimiter, skipinitialspace=padded, strict=True)

    for row_number in itertools.count(first_line + 1):
        line_number = first_line + reader.line_num + 1
        where = f"{source}, row {row_number}" + (f" (line {line_number})" if line_number != row_number else "")
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                limit = f"{MOST_FIELD_CHARACTERS:,} characters"
                raise UserError(f"{where}: a cell is longer than {limit}, or a quotation mark is unclosed.") from None
            raise UserError(f"{where}: a quotation mark is unclosed or misplaced ({error}).") from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells) or cells == header.cells:
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{where} has {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotation marks around any cell that holds {header.delimiter!r}."
            )
        named = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
        yield where, {name: cell.strip() if padded else cell for name, cell in named if name}
