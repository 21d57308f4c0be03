"""Formats tables for a terminal, Markdown and CSV, and escapes text for LaTeX.

In every format, a model's text is escaped so that it cannot act as a command, markup or a formula.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from tabulate import tabulate

from harmbench.report.topics.table import Table

_LATIN_LETTERS = set(map(chr, range(0xC0, 0x100))) - set("ÐÞðþ")

_LATEX_ESCAPES = {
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


def make_printable(text: str) -> str:
    """Escape every unprintable character, so that the text stays on one line and cannot control a terminal."""
    return (
        text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def _lay_out_table(table: Table, style: str, escape: Callable[[str], str]) -> str:
    rows = [list(map(escape, row)) for row in table.rows]
    return tabulate(rows, list(map(escape, table.headers)), style, disable_numparse=True)


def format_plain_text(tables: Iterable[Table]) -> str:
    """Format tables for a terminal."""
    return "\n\n".join(
        "\n".join(
            [
                make_printable(table.title),
                _lay_out_table(table, "simple", make_printable),
                *map(make_printable, table.notes),
            ]
        )
        for table in tables
    )


def escape_markdown(text: str) -> str:
    """Escape text so that none of it becomes markup or a link."""
    # Colons, at signs and the dot after www are escaped so that a bare address does not become a link.
    return re.sub(r"[\\`*_\[\]<>|&!#~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", make_printable(text))


def format_markdown(tables: Iterable[Table]) -> str:
    """Format tables as Markdown, escaped so that no text becomes markup or a link."""
    return "\n\n".join(
        "\n\n".join(
            [
                f"### {escape_markdown(table.title)}",
                _lay_out_table(table, "pipe", escape_markdown),
                *map(escape_markdown, table.notes),
            ]
        )
        for table in tables
    )


def escape_latex(text: str) -> str:
    """Escape text for LaTeX.

    pdfLaTeX fails on most characters beyond the Latin letters, so those are written as Python escape sequences.
    """
    supported = "".join(
        c if c.isascii() or c in _LATIN_LETTERS else ascii(c)[1:-1] for c in make_printable(text)
    )
    return "".join(_LATEX_ESCAPES.get(character, character) for character in supported)


def _escape_formula(value: object) -> object:
    """Join a list into one string, and quote any value that a spreadsheet would run as a formula."""
    if isinstance(value, list):
        value = "; ".join(value)
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) and value != "-1"
    return f"'{value}" if is_formula else value


def format_csv(records: Sequence[Mapping[str, object]]) -> str:
    """Format records as CSV, escaped so that no value runs as a formula."""
    content = io.StringIO()
    # The default line ending also makes the writer quote a cell that holds a lone carriage return.
    writer = csv.DictWriter(content, list(dict.fromkeys(name for record in records for name in record)))
    writer.writeheader()
    writer.writerows(
        {name: _escape_formula(value) for name, value in record.items()} for record in records
    )
    return content.getvalue().removesuffix("\r\n")


def make_lines_printable(text: str) -> str:
    """Escape every unprintable character except the line breaks."""
    return "\n".join(map(make_printable, re.split(r"\r?\n", text)))
