"""The report as one HTML file that loads nothing else."""

import base64
import hashlib
from pathlib import Path

import jinja2

from harmbench import __version__
from harmbench.report.compare import findings
from harmbench.report.compare.differences import Comparison
from harmbench.report.compare.flips import flips_in
from harmbench.report.compare.gate import GateResult
from harmbench.report.compare.tables import change_tables
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics import closing_tables, section_tables
from harmbench.report.topics.paper import paper_averages, quoted_rows
from harmbench.report.topics.table import percent
from harmbench.report.write import tables
from harmbench.report.write.methods_paragraph import methods_paragraph
from harmbench.report.write.page_rows import links_to_rows, page_rows

_FOLDER = Path(__file__).with_name("page")


def _section_content(report: Report, section: Section) -> dict[str, object]:
    """Collect what the template shows of a section besides its own attributes. The details start folded."""
    from harmbench.report.write.figures import inline_charts  # matplotlib would slow every other format

    notes, averages = tables.notes_on(section), paper_averages(section)
    if averages:
        notes.append("The paper's average is over its own models.")
    by_category = (
        tables.by_category(report, section, kind, each_cell=True) for kind in section.category_kinds
    )
    details = [tables.by_cell(section), *by_category, tables.sources(section)]
    return {
        "notes": notes,
        "quoted": quoted_rows(section),
        "averages": averages,
        "tables": section_tables(report, section),
        "charts": inline_charts(report, section),
        "details": [table for table in details if table.rows],
        "paragraph": None if section.protocol.over_refusal else methods_paragraph(section),
    }


def _rendered(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    script = (_FOLDER / "rows.js").read_text(encoding="utf-8")
    # The page's policy lets no other script run.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(
        script=script, script_hash=script_hash, version=__version__, **values
    )


def report_page(report: Report, warnings: list[str]) -> str:
    rows = page_rows(report)
    return _rendered(
        "report.html",
        report=report,
        findings=findings.report_findings(report),
        warnings=warnings,
        sections=[(section, _section_content(report, section)) for section in report.sections],
        closing_tables=closing_tables(report),
        rows=rows,
        links=links_to_rows(report),
        holds_transcripts=bool(rows),
    )


def _question(comparison: Comparison) -> str:
    if comparison.of_two_runs or not comparison.differences:
        return "Is this run better than its baseline?"
    first = comparison.differences[0]
    return f"Is {first.model} better than {first.baseline_model}?"


def comparison_page(comparison: Comparison, verdict: GateResult | None, warnings: list[str]) -> str:
    flips = sorted(
        flips_in(comparison), key=lambda flip: (flip.change.protocol.over_refusal, not flip.has_risen)
    )
    return _rendered(
        "comparison.html",
        question=_question(comparison),
        overall=findings.overall_changes(comparison),
        verdict=verdict,
        gate_finding=verdict and findings.gate_finding(verdict),
        warnings=warnings,
        tables=change_tables(comparison, verdict),
        flips=flips,
        holds_transcripts=any(flip.rows for flip in flips),
    )
