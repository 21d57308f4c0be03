"""The topics that a report covers besides its rates. `TOPICS` drives every writer.

A topic is a module with two functions. `fields(report)` returns, by cell, the keys that it adds to the JSON and CSV
records. It gets the whole report, so that a topic which compares cells does so only once. `tables(report, section)`
returns its tables for the terminal, Markdown, LaTeX and the page. A table without rows is not shown.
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
    fields: Callable[[Report], dict[ReportCell, JsonObject]]
    tables: Callable[[Report, Section], list[Table]] = lambda report, section: []
    # Tables that span the sections, and follow the last of them. The LaTeX in the paper's layout leaves them out.
    closing_tables: Callable[[Report], list[Table]] = lambda report: []
    # Replaces nested fields in a CSV row with columns. Without it, a list of strings is joined and a dict is left out.
    flatten: Callable[[JsonObject], None] = lambda row: None
    # Whether the LaTeX in the paper's layout has its tables.
    in_latex: bool = True
    # Whether a cell that is exported on its own, as to Inspect, has its fields.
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


def section_tables(report: Report, section: Section, for_latex: bool = False) -> list[Table]:
    """Collect the topics' tables for one section, without those that have no rows."""
    topics = [topic for topic in TOPICS if topic.in_latex or not for_latex]
    return [table for topic in topics for table in topic.tables(report, section) if table.rows]


def closing_tables(report: Report) -> list[Table]:
    """Collect the topics' tables that span the sections, without those that have no rows."""
    return [table for topic in TOPICS for table in topic.closing_tables(report) if table.rows]
