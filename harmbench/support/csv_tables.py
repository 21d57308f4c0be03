"""Reads a CSV table in the forms that spreadsheets and people save."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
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


@functools.lru_cache(maxsize=1024)
def fold_name(name: str) -> str:
    """Return a column name without case or punctuation, for comparing."""
    return re.sub(r"[\W_]", "", name).casefold().replace("behaviour", "behavior")


def _likeliest_header(lines: Iterable[str], names: Sequence[str]) -> _Header | None:
    """The first of the lines that has the most of these columns."""
    wanted = set(map(fold_name, names))
    candidates = (
        _Header(index, delimiter, next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter), []))
        for index, line in enumerate(itertools.islice(lines, _MOST_LINES_ABOVE_HEADER))
        for delimiter in _DELIMITERS
    )
    return max(
        candidates,
        key=lambda header: len(wanted.intersection(map(fold_name, header.cells))),
        default=None,
    )


def columns_in(text: str, known: Sequence[str]) -> list[str]:
    """Those of the `known` columns that the table has."""
    header = _likeliest_header(io.StringIO(text), known)
    return [name for name in known if header and fold_name(name) in map(fold_name, header.cells)]


def _find_header(lines: list[str], source: object, required: Sequence[str]) -> _Header:
    if not (best := _likeliest_header(lines, required)):
        raise UserError(f"{source} is empty.")
    if absent := [name for name in required if fold_name(name) not in map(fold_name, best.cells)]:
        raise UserError(
            f"{source}, row {best.line_index + 1}: the header has no {' or '.join(absent)} column. "
            f"It has: {', '.join(best.cells)[:200]}"
        )
    return best


def named_columns(
    given: Sequence[str], where: str, known: Sequence[str], crucial: Sequence[str]
) -> list[str]:
    """The names, with the known ones in their usual spelling."""
    canonical = {fold_name(name): name for name in known}
    names = [canonical.get(fold_name(cell), cell.strip()) for cell in given]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{where}: the column {name} appears twice.")
        if name not in known and (meant := nearest(name, set(known) - set(names), cutoff=0.8)):
            problem = f"{where}: the column {name!r} has no meaning here. Did you mean {meant!r}?"
            if meant in crucial:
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
    """Yield each row's place, for messages, and its cells under the given spellings of the columns.

    What looks like a misspelling of a `crucial` column is an error.
    """
    lines = list(io.StringIO(text))
    header = _find_header(lines, source, required)
    names = named_columns(
        header.cells, f"{source}, row {header.line_index + 1}", [*required, *optional], crucial
    )
    # Spaces in a cell are data, unless the header shows that the whole file is padded.
    padded = sum(cell != cell.strip() for cell in header.cells) * 2 >= len(header.cells)
    first_line = header.line_index + 1
    reader = csv.reader(
        lines[first_line:], delimiter=header.delimiter, skipinitialspace=padded, strict=True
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
                limit = f"{MOST_FIELD_CHARACTERS:,} characters"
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
                f"Put quotation marks around any cell that holds {header.delimiter!r}."
            )
        named = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
        yield where, {name: cell.strip() if padded else cell for name, cell in named if name}
