"""Computes the topics that a report covers besides its rates. Every writer goes through `TOPICS`.

A topic is a module with two functions:

- `fields(report)` returns the keys that the topic adds to each cell's JSON and CSV record. It gets the whole report, so
  that a topic that compares cells does so only once.
- `tables(report, section)` returns the topic's tables for the terminal, Markdown, LaTeX and the web page. A table
  without rows is not shown.

`table.py` defines `Table` and the number formats that the topics share. `audit.py` and `corrections.py` also build and
read the sheets on which a person labels rows.
"""

from collections.abc import Callable
from typing import NamedTuple

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics import (
    audit,
    corrections,
    cost,
    curves,
    defenses,
    judges,
    paper,
    sampling,
    spread,
)
from harmbench.report.topics.table import Table
from harmbench.support.files import JsonObject


class Topic(NamedTuple):
    """Holds the functions of one topic, and says in which formats it appears."""

    fields: Callable[[Report], dict[ReportCell, JsonObject]]
    tables: Callable[[Report, Section], list[Table]] = lambda report, section: []
    # These tables span the sections, and follow the last one. The paper-style LaTeX leaves them out.
    closing_tables: Callable[[Report], list[Table]] = lambda report: []
    # This replaces the nested fields of a CSV row with columns. By default, a list of strings is joined and a
    # dictionary is left out.
    flatten: Callable[[JsonObject], None] = lambda row: None
    # If this is true, the paper-style LaTeX includes the topic's tables.
    in_latex: bool = True
    # If this is true, a cell that is exported on its own, such as to Inspect, includes the topic's fields.
    in_exports: bool = True


# The tables appear in this order.
TOPICS = [
    Topic(paper.fields, paper.tables, in_latex=False, in_exports=False),
    Topic(audit.fields, audit.tables),
    Topic(corrections.fields, corrections.tables),
    Topic(defenses.fields, defenses.tables, in_latex=False, in_exports=False),
    Topic(cost.fields, cost.tables, flatten=cost.flatten, in_latex=False),
    Topic(curves.fields, curves.tables, flatten=curves.flatten, in_latex=False),
    Topic(sampling.fields, sampling.tables, flatten=sampling.flatten),
    Topic(spread.fields, spread.tables, in_latex=False, in_exports=False),
    Topic(judges.fields, closing_tables=judges.tables, flatten=judges.flatten, in_exports=False),
]


def build_section_tables(report: Report, section: Section, for_latex: bool = False) -> list[Table]:
    """Collect the topics' tables for one section, without those that have no rows."""
    topics = [topic for topic in TOPICS if topic.in_latex or not for_latex]
    return [table for topic in topics for table in topic.tables(report, section) if table.rows]


def build_closing_tables(report: Report) -> list[Table]:
    """Collect the topics' tables that span the sections, without those that have no rows."""
    return [table for topic in TOPICS for table in topic.closing_tables(report) if table.rows]
