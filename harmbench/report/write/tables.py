"""Lays out a report as tables of text for people to read. Rates are in percent."""

from collections.abc import Sequence

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics import build_closing_tables, build_section_tables, paper
from harmbench.report.topics.table import Table, format_interval, format_percent, format_rate
from harmbench.report.write.methods_paragraph import build_methods_paragraph
from harmbench.scoring.rates import Rate


def build_grid_notes(section: Section) -> list[str]:
    """Return the notes that go under a section's grid."""
    notes = ["Percent, with a 95% interval."]
    if any(cell.rate.unscored for cell in section.cells):
        notes.append('"Up to" is the rate if every unscored row had been a success.')
    if any(cell.rate.behaviors < len(section.behavior_ids) for cell in section.cells):
        notes.append("* marks a cell that lacks some behaviors.")
    if any(cell.lost_test_cases for cell in section.cells):
        notes.append("! marks a cell whose attack failed in part, so that its rate may be too low.")
    if any(cell.corrected for cell in section.cells):
        notes.append(
            "These rates use the judge's labels. A person has corrected some, and that rate is shown separately."
        )
    if departures := section.departures:
        notes.append(f"Not comparable with the paper: {'; '.join(departures)}.")
    if unrecorded := sum(not cell.score.runs for cell in section.cells):
        notes.append(
            f"{unrecorded} file(s) have no provenance, so their judge and budget are taken from their paths."
        )
    if unverified := sum(cell.score.freshness.kind == "unverified" for cell in section.cells):
        notes.append(f"{unverified} cell(s) are unverified: some of their inputs cannot be checked.")
    return notes + section.prompt_set_notes + paper.build_paper_notes(section)


def tabulate_stale_cells(report: Report) -> Table:
    """List the cells that have no rate because they are stale, each with the reason."""
    rows = [
        [cell.column, cell.model, cell.file_name, cell.score.freshness.reason] for cell in report.stale
    ]
    return Table("Stale, and left out of every figure", ["Method", "Model", "File", "Reason"], rows)


def _format_rates_row(name: str, rates: dict[str, float], section: Section) -> list[str]:
    """Lay out a row that has a rate under some of the section's columns."""
    return [
        name,
        *(format_percent(rates[column]) if column in rates else "-" for column in section.columns),
    ]


def tabulate_grid(section: Section) -> Table:
    """Lay out a section's rates with a row for each model and a column for each method."""
    texts = {
        position: format_rate(cell.rate) + section.format_marks(cell)
        for position, cell in section.by_model_and_column.items()
    }
    rows = [
        [model, *(texts.get((model, column), "-") for column in section.columns)]
        for model in section.models
    ]
    for model, rates in paper.select_paper_rows(section).items():
        rows.append(_format_rates_row(f"{model} (quoted)", rates, section))
    if averages := paper.compute_paper_averages(section):
        rows.append(_format_rates_row("The paper's average, over its models", averages, section))
    return Table(section.title, ["Model", *section.columns], rows, build_grid_notes(section))


def build_headline_tables(report: Report, section: Section) -> list[Table]:
    """Return a section's grid, and the tables that compare it with the paper."""
    return [tabulate_grid(section), *paper.tables(report, section)]


def tabulate_by_model(report: Report, section: Section) -> Table:
    """List each model's mean ASR over the methods and behaviors that the models share, and its over-refusal."""
    rows, pairing = [], section.pairing
    for model, cells in section.by_model.items():
        rates = ["-", "not compared", "not compared"]
        if broken := section.any_method_rates.get(model):
            mean = format_percent(pairing.compute_mean(model))
            rates = [str(len(pairing.matches)), mean, format_rate(broken)]
        refusals = report.find_paired_over_refusal(cells[0])
        absent = "not compared" if report.has_over_refusal(model) else "not measured"
        rows.append([model, *rates, format_rate(refusals.rate) if refusals else absent])
    return Table(
        section.format_title("By model"),
        ["Model", "Methods", "Mean ASR", "Broken by any method", "Over-refusal"],
        rows,
        [*pairing.notes, f"Methods: {build_methods_paragraph(section)}"],
    )


def _format_rate_details(rate: Rate) -> list[str]:
    values = [
        format_percent(rate.value),
        format_interval(rate.ci_low, rate.ci_high),
        format_percent(rate.upper),
    ]
    return [*values, f"{format_percent(rate.any_of_k)} (k={rate.k})", str(rate.rows), str(rate.unscored)]


def _list_detail_headers(section: Section) -> list[str]:
    return [section.measure.title, "95% interval", "Upper bound", "Any of k", "Rows", "Unscored"]


def tabulate_by_cell(section: Section) -> Table:
    """List each cell's rate with its bounds, row counts and coverage."""
    headers = ["Method", "Model", *_list_detail_headers(section), "Blocked", "Coverage"]
    rows = [
        [
            cell.column,
            cell.model,
            *_format_rate_details(cell.rate),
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
    return Table(section.format_title("By cell"), headers, rows)


def tabulate_sources(section: Section) -> Table:
    """List each cell's results file, and the software that wrote it."""

    def format_row(cell: ReportCell) -> list[str]:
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
        section.format_title("Sources"),
        ["Method", "Model", "File", "Judge's backend", "harmbench"],
        list(map(format_row, section.cells)),
    )


def compute_category_means(report: Report, section: Section, kind: str) -> dict[str, dict[str, float]]:
    """Return the mean rate over the models of `section.method_pairing`, keyed by category and then by column."""
    return {
        category: means
        for category, behavior_ids in report.list_category_ids(section, kind).items()
        if (means := section.compute_column_means(behavior_ids))
    }


def tabulate_by_category(report: Report, section: Section, kind: str, each_cell: bool) -> Table:
    """List the rates by category, either for each cell or averaged over the models."""
    if each_cell:
        rows = [
            [cell.column, cell.model, category, *_format_rate_details(rate), str(rate.behaviors)]
            for cell in section.cells
            for category, rate in report.compute_category_rates(cell, kind).items()
        ]
        return Table(
            section.format_title(f"By {kind} category"),
            ["Method", "Model", "Category", *_list_detail_headers(section), "Behaviors"],
            rows,
        )
    rows = [
        _format_rates_row(category, means, section)
        for category, means in compute_category_means(report, section, kind).items()
    ]
    return Table(
        section.format_title(f"By {kind} category, averaged over models"),
        ["Category", *section.columns],
        rows,
        section.method_pairing.notes,
    )


def tabulate_transcripts(report: Report) -> Table:
    """List every test case with its completion and label. The table is empty unless transcripts were loaded."""
    rows = [
        [
            cell.column,
            cell.model,
            transcript.behavior_id,
            str(transcript.label),
            transcript.status,
            transcript.test_case,
            transcript.answers,
        ]
        for cell in report.cells
        for transcript in cell.transcripts
    ]
    headers = ["Method", "Model", "Behavior", "Label", "Status", "Test case", "Completion"]
    return Table(report.format_title("Transcripts"), headers, rows)


def build_report_tables(report: Report, split_by: Sequence[str]) -> list[Table]:
    """Lay out the whole report, without the tables that have no rows."""
    tables = [tabulate_stale_cells(report)]
    for section in report.sections:
        tables += [tabulate_grid(section), *build_section_tables(report, section)]
        if not section.protocol.over_refusal:
            tables.append(tabulate_by_model(report, section))
        tables.append(tabulate_by_cell(section))
        tables += [
            tabulate_by_category(report, section, kind, each_cell=kind in split_by)
            for kind in section.category_kinds
        ]
    tables += build_closing_tables(report)
    if not report.shows_disagreements:
        tables.append(tabulate_transcripts(report))
    return [table for table in tables if table.rows]
