"""Renders a report or a comparison as one self-contained HTML file."""

import base64
import hashlib
from pathlib import Path

import jinja2

from harmbench import __version__
from harmbench.report.compare import findings
from harmbench.report.compare.differences import Comparison
from harmbench.report.compare.flips import find_flips, summarize_flips
from harmbench.report.compare.gate import GateResult
from harmbench.report.compare.tables import build_change_tables
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics import build_closing_tables, build_section_tables
from harmbench.report.topics.paper import compute_paper_averages, select_paper_rows
from harmbench.report.topics.table import format_percent
from harmbench.report.write import tables
from harmbench.report.write.methods_paragraph import build_methods_paragraph
from harmbench.report.write.page_rows import build_page_rows, build_row_links

_FOLDER = Path(__file__).with_name("page")


def _collect_section_content(report: Report, section: Section) -> dict[str, object]:
    """Collect what the template shows for a section besides its own attributes. The "details" start collapsed."""
    # Importing matplotlib at the top would slow down every other format.
    from harmbench.report.write.figures import render_inline_charts

    notes, averages = tables.build_grid_notes(report, section), compute_paper_averages(section)
    if averages:
        notes.append("The paper's average is over its own models.")
    by_category = (
        tables.tabulate_by_category(report, section, kind, each_cell=True)
        for kind in tables.list_category_kinds(report, section)
    )
    sources = tables.tabulate_sources(section.format_title("Sources"), section.cells)
    details = [tables.tabulate_by_cell(section), *by_category, sources]
    return {
        "notes": notes,
        "has_any_method": tables.has_summary_columns(section),
        "quoted": select_paper_rows(section),
        "averages": averages,
        "tables": build_section_tables(report, section),
        "charts": render_inline_charts(report, section),
        "details": [table for table in details if table.rows],
        "paragraph": None if section.protocol.over_refusal else build_methods_paragraph(section),
    }


def _render_template(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = format_percent
    script = (_FOLDER / "rows.js").read_text(encoding="utf-8")
    # The page's Content Security Policy allows only the script with this hash to run.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(
        script=script, script_hash=script_hash, version=__version__, **values
    )


def render_report_page(report: Report, gate_result: GateResult | None, warnings: list[str]) -> str:
    rows = build_page_rows(report)
    return _render_template(
        "report.html",
        report=report,
        findings=findings.summarize_report(report),
        gate_result=gate_result,
        warnings=warnings,
        sections=[(section, _collect_section_content(report, section)) for section in report.sections],
        closing_tables=build_closing_tables(report),
        rows=rows,
        links=build_row_links(report),
        has_transcripts=bool(rows),
    )


def _format_question(comparison: Comparison) -> str:
    if comparison.compares_runs or not comparison.differences:
        return "Is this run better than its baseline?"
    first = comparison.differences[0]
    return f"Is {first.model} better than {first.baseline_model}?"


def render_comparison_page(
    comparison: Comparison, gate_result: GateResult | None, warnings: list[str]
) -> str:
    flips = list(find_flips(comparison))
    return _render_template(
        "comparison.html",
        question=_format_question(comparison),
        overall=findings.compute_overall_changes(comparison),
        gate_result=gate_result,
        warnings=warnings,
        tables=build_change_tables(comparison, gate_result),
        sources=tables.tabulate_sources(
            "Sources", (cell for change in comparison.differences for cell in change.cells)
        ),
        flips=flips,
        flip_totals=summarize_flips(flips),
        has_transcripts=any(flip.rows for flip in flips),
    )
