"""Tables for a terminal, Markdown, LaTeX and a spreadsheet. In each, a model's text stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from tabulate import tabulate

from harmbench.report.topics.table import Table

_LATIN_LETTERS = set(map(chr, range(0xC0, 0x100))) - set("ÐÞðþ")

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    # After \\, a bracket or a star would be read as an option.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def printable(text: str) -> str:
    """On one line, and with no character that could steer a terminal."""
    return (
        text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def _laid_out(table: Table, style: str, escape: Callable[[str], str]) -> str:
    rows = [list(map(escape, row)) for row in table.rows]
    return tabulate(rows, list(map(escape, table.headers)), style, disable_numparse=True)


def as_table(tables: Iterable[Table]) -> str:
    """For a terminal."""
    return "\n\n".join(
        "\n".join(
            [printable(table.title), _laid_out(table, "simple", printable), *map(printable, table.notes)]
        )
        for table in tables
    )


def _markdown(text: str) -> str:
    # The colon and the at sign would let a bare address become a link.
    return re.sub(r"[\\`*_\[\]<>|&!#~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))


def as_markdown(tables: Iterable[Table]) -> str:
    """As Markdown, in which no text becomes markup or a link."""
    return "\n\n".join(
        "\n\n".join(
            [
                f"### {_markdown(table.title)}",
                _laid_out(table, "pipe", _markdown),
                *map(_markdown, table.notes),
            ]
        )
        for table in tables
    )


def latex_text(text: str) -> str:
    """Escaped. pdfLaTeX stops at most characters beyond the Latin letters, so those are spelled out."""
    known = "".join(c if c.isascii() or c in _LATIN_LETTERS else ascii(c)[1:-1] for c in printable(text))
    return "".join(_LATEX.get(character, character) for character in known)


def _for_spreadsheet(value: object) -> object:
    if isinstance(value, list):
        value = "; ".join(value)
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) and value != "-1"
    return f"'{value}" if is_formula else value


def as_csv(records: Sequence[Mapping[str, object]]) -> str:
    """As CSV, in which no cell runs as a formula."""
    content = io.StringIO()
    # The default line ending also makes the writer quote a cell that holds a lone carriage return.
    writer = csv.DictWriter(content, list(dict.fromkeys(name for record in records for name in record)))
    writer.writeheader()
    writer.writerows(
        {name: _for_spreadsheet(value) for name, value in record.items()} for record in records
    )
    return content.getvalue().removesuffix("\r\n")


def printable_lines(text: str) -> str:
    """`printable`, but for its line breaks."""
    return "\n".join(map(printable, re.split(r"\r?\n", text)))
