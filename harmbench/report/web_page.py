"""The report as one HTML file that loads nothing else."""

import base64
import hashlib
from dataclasses import dataclass
from pathlib import Path

import jinja2

from harmbench import __version__
from harmbench.report import findings, side_tables, tables
from harmbench.report.comparison import Comparison
from harmbench.report.comparison_tables import change_tables
from harmbench.report.methods_paragraph import methods_paragraph
from harmbench.report.page_rows import links_to_rows, page_rows
from harmbench.report.paper import paper_averages, quoted_rows
from harmbench.report.rows import flips_in
from harmbench.report.study import Group, Study
from harmbench.report.table import Table, percent
from harmbench.report.verdicts import Verdict

_FOLDER = Path(__file__).with_name("page")


@dataclass(frozen=True)
class _Section:
    group: Group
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


def _section(study: Study, group: Group) -> _Section:
    from harmbench.report.figures import inline_charts  # matplotlib would slow every other format

    averages = paper_averages(group)
    by_category = (
        tables.by_category(study, group, kind, each_cell=True) for kind in group.category_kinds
    )
    against_paper = tables.against_paper(group), tables.categories_against_paper(study, group)
    return _Section(
        group=group,
        notes=tables.notes_on(group)
        + (["The paper's average is over its own models."] if averages else []),
        quoted=quoted_rows(group),
        averages=averages,
        tables=_with_rows(*against_paper, *tables.extras(study, group)),
        charts=inline_charts(study, group),
        details=_with_rows(tables.by_cell(group), *by_category, tables.sources(group)),
        paragraph=None if group.protocol.over_refusal else methods_paragraph(group),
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


def study_page(study: Study, warnings: list[str], with_disagreements: bool) -> str:
    rows = page_rows(study)
    disagreements = [side_tables.disagreements(study)] if with_disagreements else []
    return _rendered(
        "study.html",
        study=study,
        findings=findings.study_findings(study),
        warnings=warnings,
        sections=[_section(study, group) for group in study.groups],
        judge_tables=_with_rows(side_tables.judge_agreement(study), *disagreements),
        rows=rows,
        link_to=links_to_rows(study),
        holds_transcripts=bool(rows),
    )


def _question(comparison: Comparison) -> str:
    if comparison.of_two_runs or not comparison.differences:
        return "Is this run better than its baseline?"
    first = comparison.differences[0]
    return f"Is {first.model} better than {first.baseline_model}?"


def comparison_page(comparison: Comparison, verdict: Verdict | None, warnings: list[str]) -> str:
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
