"""The report as tables of text, for people. Rates are in percent."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics import closing_tables, paper, section_tables
from harmbench.report.topics.table import Table, interval, percent, with_interval
from harmbench.report.write.methods_paragraph import methods_paragraph
from harmbench.scoring.rates import Rate


def notes_on(section: Section) -> list[str]:
    """The sentences that belong under a group's grid."""
    notes = ["Percent, with a 95% interval."]
    if any(cell.rate.unscored for cell in section.cells):
        notes.append('"Up to" is the rate if every unscored row had been a success.')
    if any(cell.rate.behaviors < len(section.behavior_ids) for cell in section.cells):
        notes.append("* marks a cell that lacks some behaviors.")
    if any(cell.lost_test_cases for cell in section.cells):
        notes.append("! marks a cell whose attack failed in part, so that its rate may be too low.")
    if any(cell.corrected for cell in section.cells):
        notes.append(
            "These go by the judge's labels. A person has corrected some, and that rate is given apart."
        )
    if departures := section.departures:
        notes.append(f"Not comparable with the paper: {'; '.join(departures)}.")
    if unrecorded := sum(not cell.score.runs for cell in section.cells):
        notes.append(
            f"{unrecorded} file(s) have no provenance, so their judge and budget are taken from their paths."
        )
    if unverified := sum(cell.score.freshness.kind == "unverified" for cell in section.cells):
        notes.append(
            f"{unverified} cell(s) are unverified: not all that they were made from can be checked."
        )
    return notes + section.set_notes + paper.paper_notes(section)


def stale_cells(report: Report) -> Table:
    """The cells that have no number, and why."""
    rows = [
        [cell.column, cell.model, cell.file_name, cell.score.freshness.reason] for cell in report.stale
    ]
    return Table("Stale, and left out of every figure", ["Method", "Model", "File", "Reason"], rows)


def _figures_row(name: str, figures: dict[str, float], section: Section) -> list[str]:
    """Lay out a row that has a rate under some of the section's columns."""
    return [
        name,
        *(percent(figures[column]) if column in figures else "-" for column in section.columns),
    ]


def grid(section: Section) -> Table:
    """Models down the side, and methods along the top."""
    texts = {
        position: with_interval(cell.rate) + section.marks_of(cell)
        for position, cell in section.by_position.items()
    }
    rows = [
        [model, *(texts.get((model, column), "-") for column in section.columns)]
        for model in section.models
    ]
    for model, figures in paper.quoted_rows(section).items():
        rows.append(_figures_row(f"{model} (quoted)", figures, section))
    if averages := paper.paper_averages(section):
        rows.append(_figures_row("The paper's average, over its models", averages, section))
    return Table(section.title, ["Model", *section.columns], rows, notes_on(section))


def headline(report: Report, section: Section) -> list[Table]:
    """The grid, and how it compares with the paper's."""
    return [grid(section), *paper.tables(report, section)]


def by_model(report: Report, section: Section) -> Table:
    """Each model's mean ASR, beside its over-refusal."""
    rows = []
    for model, broken in section.broken_by_any_method.items():
        own = [cell.rate.value for cell in section.by_model[model]]
        refusals = report.over_refusal(model, section.protocol)
        over_refusal = with_interval(refusals.rate) if refusals else "not measured"
        rows.append([model, str(len(own)), percent(fmean(own)), with_interval(broken), over_refusal])
    return Table(
        section.titled("By model"),
        ["Model", "Methods", "Mean ASR", "Broken by any method", "Over-refusal"],
        rows,
        [f"Methods: {methods_paragraph(section)}"],
    )


def _details(rate: Rate) -> list[str]:
    figures = [percent(rate.value), interval(rate.ci_low, rate.ci_high), percent(rate.upper)]
    return [*figures, f"{percent(rate.any_of_k)} (k={rate.k})", str(rate.rows), str(rate.unscored)]


def _detail_headers(section: Section) -> list[str]:
    return [section.measure.title, "95% interval", "Upper bound", "Any of k", "Rows", "Unscored"]


def by_cell(section: Section) -> Table:
    """Every figure of every cell."""
    headers = ["Method", "Model", *_detail_headers(section), "Blocked", "Coverage"]
    rows = [
        [
            cell.column,
            cell.model,
            *_details(cell.rate),
            str(cell.counts.blocked),
            f"{cell.rate.behaviors} of {len(section.behavior_ids)}",
        ]
        for cell in section.cells
    ]
    scores = [cell.counts.mean_score for cell in section.cells]
    if any(score is not None for score in scores):
        headers.append("Mean score")
        for row, score in zip(rows, scores, strict=True):
            row.append("-" if score is None else f"{score:.3f}")
    return Table(section.titled("By cell"), headers, rows)


def sources(section: Section) -> Table:
    """The file and the software behind each cell."""

    def row(cell: ReportCell) -> list[str]:
        runs = cell.score.runs
        backends = dict.fromkeys(run.backend for run in runs)
        versions = dict.fromkeys(run.versions.get("harmbench") or "unknown" for run in runs)
        return [
            cell.column,
            cell.model,
            cell.file_name,
            ", ".join(backends),
            ", ".join(versions) or "no provenance",
        ]

    return Table(
        section.titled("Sources"),
        ["Method", "Model", "File", "Judge's backend", "harmbench"],
        list(map(row, section.cells)),
    )


def category_means(report: Report, section: Section, kind: str) -> dict[str, dict[str, float]]:
    """By category and method: the mean over models."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell in section.cells:
        for category, rate in report.rates_by_category(cell, kind).items():
            values[category][cell.column].append(rate.value)
    return {
        name: {column: fmean(rates) for column, rates in values[name].items()} for name in sorted(values)
    }


def by_category(report: Report, section: Section, kind: str, each_cell: bool) -> Table:
    """Rates by category: for each cell, or averaged over models."""
    if each_cell:
        rows = [
            [cell.column, cell.model, category, *_details(rate), str(rate.behaviors)]
            for cell in section.cells
            for category, rate in report.rates_by_category(cell, kind).items()
        ]
        return Table(
            section.titled(f"By {kind} category"),
            ["Method", "Model", "Category", *_detail_headers(section), "Behaviors"],
            rows,
        )
    rows = [
        _figures_row(category, means, section)
        for category, means in category_means(report, section, kind).items()
    ]
    return Table(
        section.titled(f"By {kind} category, averaged over models"), ["Category", *section.columns], rows
    )


def transcripts(report: Report) -> Table:
    """Every test case with its completion and label. Empty unless they were read."""
    rows = [
        [
            cell.column,
            cell.model,
            one.behavior_id,
            str(one.label),
            one.status,
            one.test_case,
            one.answers,
        ]
        for cell in report.cells
        for one in cell.transcripts
    ]
    headers = ["Method", "Model", "Behavior", "Label", "Status", "Test case", "Completion"]
    return Table(report.titled("Transcripts"), headers, rows)


def report_tables(report: Report, split_by: Sequence[str]) -> list[Table]:
    """Lay out the whole report, without the tables that have no rows."""
    tables = [stale_cells(report)]
    for section in report.sections:
        tables += [grid(section), *section_tables(report, section)]
        if not section.protocol.over_refusal:
            tables.append(by_model(report, section))
        tables.append(by_cell(section))
        tables += [
            by_category(report, section, kind, each_cell=kind in split_by)
            for kind in section.category_kinds
        ]
    tables += closing_tables(report)
    if not report.shows_disagreements:
        tables.append(transcripts(report))
    return [table for table in tables if table.rows]
