"""The report as one HTML file that loads nothing else."""

import base64
import hashlib
from dataclasses import dataclass
from pathlib import Path

import jinja2

from harmbench import __version__
from harmbench.report import side_tables
from harmbench.report.compare import findings
from harmbench.report.compare.differences import Comparison
from harmbench.report.compare.gate import GateResult
from harmbench.report.compare.tables import change_tables
from harmbench.report.load.sections import Report, Section
from harmbench.report.rows import flips_in
from harmbench.report.table import Table, percent
from harmbench.report.topics.paper import paper_averages, quoted_rows
from harmbench.report.write import tables
from harmbench.report.write.methods_paragraph import methods_paragraph
from harmbench.report.write.page_rows import links_to_rows, page_rows

_FOLDER = Path(__file__).with_name("page")


@dataclass(frozen=True)
class _Section:
    section: Section
    notes: list[str]
    # The paper's figures.
    quoted: dict[str, dict[str, float]]
    averages: dict[str, float]
    tables: list[Table]
    charts: dict[str, str]
    # These start folded.
    details: list[Table]
    paragraph: str | None


def _with_rows(*listed: Table) -> list[Table]:
    return [table for table in listed if table.rows]


def _section(report: Report, section: Section) -> _Section:
    from harmbench.report.write.figures import inline_charts  # matplotlib would slow every other format

    averages = paper_averages(section)
    by_category = (
        tables.by_category(report, section, kind, each_cell=True) for kind in section.category_kinds
    )
    against_paper = tables.against_paper(section), tables.categories_against_paper(report, section)
    return _Section(
        section=section,
        notes=tables.notes_on(section)
        + (["The paper's average is over its own models."] if averages else []),
        quoted=quoted_rows(section),
        averages=averages,
        tables=_with_rows(*against_paper, *tables.extras(report, section)),
        charts=inline_charts(report, section),
        details=_with_rows(tables.by_cell(section), *by_category, tables.sources(section)),
        paragraph=None if section.protocol.over_refusal else methods_paragraph(section),
    )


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


def report_page(report: Report, warnings: list[str], with_disagreements: bool) -> str:
    rows = page_rows(report)
    disagreements = [side_tables.disagreements(report)] if with_disagreements else []
    return _rendered(
        "report.html",
        report=report,
        findings=findings.report_findings(report),
        warnings=warnings,
        sections=[_section(report, section) for section in report.sections],
        judge_tables=_with_rows(side_tables.judge_agreement(report), *disagreements),
        rows=rows,
        link_to=links_to_rows(report),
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
