"""Reads CSV tables as spreadsheets and people save them, with any common delimiter or a title above the header."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from harmbench.support.console import warn
from harmbench.support.errors import UserError, nearest
from harmbench.support.files import MAX_FIELD_CHARACTERS

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 30
_MAX_HEADER_CHARACTERS = 2**16

csv.field_size_limit(MAX_FIELD_CHARACTERS)


@dataclass(frozen=True)
class _Header:
    line_index: int
    delimiter: str
    cells: list[str]


@functools.lru_cache(maxsize=1024)
def fold_name(name: str) -> str:
    """Return a column name without case or punctuation, for comparing."""
    return re.sub(r"[\W_]", "", name).casefold().replace("behaviour", "behavior")


def _guess_header(lines: Iterable[str], names: Sequence[str]) -> _Header | None:
    """Find the line and delimiter that give the most of these column names. The earliest line wins a tie.

    Return None if there are no lines.
    """
    folded_names = set(map(fold_name, names))
    candidates = (
        _Header(
            index, delimiter, next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter), [])
        )
        for index, line in enumerate(itertools.islice(lines, _MAX_LINES_ABOVE_HEADER))
        for delimiter in _DELIMITERS
    )
    return max(
        candidates,
        key=lambda header: len(folded_names.intersection(map(fold_name, header.cells))),
        default=None,
    )


def find_columns(text: str, column_names: Sequence[str]) -> list[str]:
    """Return those of `column_names` that the table's header has."""
    header = _guess_header(io.StringIO(text), column_names)
    return [name for name in column_names if header and fold_name(name) in map(fold_name, header.cells)]


def _find_header(lines: list[str], source: object, required: Sequence[str]) -> _Header:
    """Return the table's header. Raise a UserError if the table is empty or a required column is missing."""
    if not (header := _guess_header(lines, required)):
        raise UserError(f"{source} is empty.")
    if missing := [name for name in required if fold_name(name) not in map(fold_name, header.cells)]:
        raise UserError(
            f"{source}, row {header.line_index + 1}: the header has no {' or '.join(missing)} column. "
            f"It has: {', '.join(header.cells)[:200]}"
        )
    return header


def normalize_columns(
    header: Sequence[str], where: str, column_names: Sequence[str], crucial: Sequence[str]
) -> list[str]:
    """Return the header's names, with those that match `column_names` changed to that spelling.

    A repeated column raises a UserError, and so does a likely misspelling of a `crucial` column. A likely misspelling
    of any other column gives a warning.
    """
    canonical = {fold_name(name): name for name in column_names}
    names = [canonical.get(fold_name(cell), cell.strip()) for cell in header]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{where}: the column {name} appears twice.")
        if name not in column_names and (
            suggestion := nearest(name, set(column_names) - set(names), cutoff=0.8)
        ):
            problem = f"{where}: the column {name!r} is not recognized. Did you mean {suggestion!r}?"
            if suggestion in crucial:
                raise UserError(problem)
            warn(problem)
    return names


def read_table(
    text: str,
    source: object,
    required: Sequence[str],
    optional: Sequence[str],
    crucial: Sequence[str] = (),
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's location, for use in messages, and its cells by column name.

    The columns are spelled as in `required` and `optional`. Empty rows and repeated headers are skipped. A likely
    misspelling of a `crucial` column raises a UserError.
    """
    lines = list(io.StringIO(text))
    header = _find_header(lines, source, required)
    names = normalize_columns(
        header.cells, f"{source}, row {header.line_index + 1}", [*required, *optional], crucial
    )
    # Spaces in a cell are data, unless the header shows that the whole file is padded.
    is_padded = sum(cell != cell.strip() for cell in header.cells) * 2 >= len(header.cells)
    first_line = header.line_index + 1
    reader = csv.reader(
        lines[first_line:], delimiter=header.delimiter, skipinitialspace=is_padded, strict=True
    )

    for row_number in itertools.count(first_line + 1):
        line_number = first_line + reader.line_num + 1
        where = f"{source}, row {row_number}" + (
            f" (line {line_number})" if line_number != row_number else ""
        )
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                limit = f"{MAX_FIELD_CHARACTERS:,} characters"
                raise UserError(
                    f"{where}: a cell is longer than {limit}, or a quotation mark is unclosed."
                ) from None
            raise UserError(f"{where}: a quotation mark is unclosed or misplaced ({error}).") from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells) or cells == header.cells:
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{where} has {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotation marks around any cell that contains {header.delimiter!r}."
            )
        named_cells = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
        yield where, {name: cell.strip() if is_padded else cell for name, cell in named_cells if name}
