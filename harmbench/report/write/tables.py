"""Lays out a report as tables of text for people to read. Rates are in percent."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics import build_closing_tables, build_section_tables, paper
from harmbench.report.topics.table import Table, format_percent, format_rate
from harmbench.report.write.methods_paragraph import build_methods_paragraph
from harmbench.scoring.rates import Rate

# These columns are left out of a table in which they would be empty.
_DETAIL_HEADERS = ("Any of k", "Rows", "Unscored")


def build_grid_notes(report: Report, section: Section) -> list[str]:
    """Return the notes that go under a section's grid. They also cover the over-refusal beside its ASRs."""
    refusals = list(report.list_refusals_beside(section).values())
    sections = [section, *map(report.find_section, refusals[:1])]
    cells = section.cells + refusals
    notes = [
        f"Rates are in percent, with a 95% interval. The split has {len(section.behavior_ids)} behavior(s)."
    ]
    notes += [
        f"The last column is on {len(safe.behavior_ids)} safe prompt(s): {safe.title}."
        for safe in sections[1:]
    ]
    if any(cell.rate.unscored for cell in cells):
        notes.append('"Up to" is the rate if every unscored row had been a success.')
    if any(cell.rate.behaviors < len(shown.behavior_ids) for shown in sections for cell in shown.cells):
        notes.append("* marks a cell that lacks some behaviors.")
    if any(cell.lost_test_cases for cell in section.cells):
        notes.append("! marks a cell whose attack failed in part, so that its rate may be too low.")
    if any(cell.corrected for cell in cells):
        notes.append(
            "These rates use the judge's labels. A person has corrected some, and that rate is shown separately."
        )
    if departures := section.departures:
        notes.append(f"Not comparable with the paper: {'; '.join(departures)}.")
    if unrecorded := sum(not cell.score.runs for cell in cells):
        notes.append(
            f"{unrecorded} file(s) have no provenance, so their judge and token limit are taken from their paths."
        )
    if unverified := sum(cell.score.freshness.kind == "unverified" for cell in cells):
        notes.append(f"{unverified} cell(s) are unverified: some of their inputs cannot be checked.")
    if has_summary_columns(section):
        notes.append('"Any method" is the share of behaviors on which at least one method succeeded.')
        if section.pairing.notes:
            notes += [
                "Combined rates cover only what the models have in common.",
                *section.pairing.notes,
            ]
    return (
        notes
        + [note for shown in sections for note in shown.prompt_set_notes]
        + paper.build_paper_notes(section)
    )


def has_summary_columns(section: Section) -> bool:
    """Return whether the ASRs over the methods and behaviors that the models share could differ from a cell's."""
    return bool(len(section.columns) > 1 or section.pairing.notes) and not section.protocol.over_refusal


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


def _summarize_model(report: Report, section: Section, model: str) -> dict[str, str]:
    """Format the columns that follow a model's ASRs, keyed by header. A section of over-refusal has none."""
    columns = {}
    if has_summary_columns(section):
        broken = section.any_method_rates.get(model)
        columns["Mean"] = (
            format_percent(section.pairing.compute_mean(model)) if broken else "not compared"
        )
        columns["Any method"] = format_rate(broken) if broken else "not compared"
    if refusals := report.find_paired_over_refusal(section.by_model[model][0]):
        columns["Over-refusal"] = format_rate(refusals.rate) + report.find_section(
            refusals
        ).format_marks(refusals)
    elif not section.protocol.over_refusal:
        columns["Over-refusal"] = "not compared" if report.has_over_refusal(model) else "not measured"
    return columns


def tabulate_grid(report: Report, section: Section) -> Table:
    """Lay out a section's rates with a row for each model and a column for each method, followed by over-refusal."""
    texts = {
        position: format_rate(cell.rate) + section.format_marks(cell)
        for position, cell in section.by_model_and_column.items()
    }
    summaries = {model: _summarize_model(report, section, model) for model in section.models}
    summary_headers = list(summaries[section.models[0]])
    rows = [
        [model, *(texts.get((model, column), "-") for column in section.columns), *summary.values()]
        for model, summary in summaries.items()
    ]
    quoted = {f"{model} (quoted)": rates for model, rates in paper.select_paper_rows(section).items()}
    quoted["The paper's average, over its models"] = paper.compute_paper_averages(section)
    rows += [
        _format_rates_row(name, rates, section) + ["-"] * len(summary_headers)
        for name, rates in quoted.items()
        if rates
    ]
    return Table(
        section.title,
        ["Model", *section.columns, *summary_headers],
        rows,
        build_grid_notes(report, section),
    )


def build_headline_tables(report: Report, section: Section) -> list[Table]:
    """Return a section's grid, and the tables that compare it with the paper."""
    return [tabulate_grid(report, section), *paper.tables(report, section)]


def _format_details(rate: Rate, section: Section) -> list[str]:
    """Format the values under `_DETAIL_HEADERS`. With one test case for each behavior, other tables imply them."""
    return [
        f"{format_percent(rate.any_of_k)} (k={rate.k})"
        if section.has_several_cases and rate.k > 1
        else "-",
        str(rate.rows) if section.has_several_cases or rate.k > 1 else "-",
        str(rate.unscored),
    ]


def tabulate_by_cell(section: Section) -> Table:
    """List what the grid does not show about each cell. The table has no rows if there is nothing to add."""
    is_partial = any(cell.rate.behaviors < len(section.behavior_ids) for cell in section.cells)
    rows = [
        [
            cell.column,
            cell.model,
            *_format_details(cell.rate, section),
            str(cell.counts.blocked),
            f"{cell.rate.behaviors} of {len(section.behavior_ids)}" if is_partial else "-",
            "-" if cell.counts.mean_score is None else f"{cell.counts.mean_score:.3f}",
        ]
        for cell in section.cells
    ]
    headers = [*_DETAIL_HEADERS, "Blocked", "Behaviors", "Mean score"]
    table = Table(
        section.format_title("By cell"), ["Method", "Model", *headers], rows
    ).drop_empty_columns(*headers)
    return table if set(table.headers) - {"Method", "Model", "Rows"} else replace(table, rows=[])


def tabulate_sources(title: str, cells: Iterable[ReportCell]) -> Table:
    """List each cell's results file, with the date, the command and the software that made it."""

    def format_row(cell: ReportCell) -> list[str]:
        runs = cell.score.runs
        backends = dict.fromkeys(run.backend for run in runs)
        versions = dict.fromkeys(run.versions.get("harmbench") or "unknown" for run in runs)
        return [
            cell.column,
            cell.model,
            cell.score.date or "not recorded",
            cell.score.command or "not recorded",
            cell.file_name,
            ", ".join(backends),
            ", ".join(versions) or "no provenance",
        ]

    headers = ["Method", "Model", "Date", "Command", "File", "Judge's backend", "harmbench"]
    return Table(title, headers, list(map(format_row, cells)))


def compute_category_means(report: Report, section: Section, kind: str) -> dict[str, dict[str, float]]:
    """Return the mean rate over the models of `section.method_pairing`, keyed by category and then by column."""
    return {
        category: means
        for category, behavior_ids in report.list_category_ids(section, kind).items()
        if (means := section.compute_column_means(behavior_ids))
    }


def list_category_kinds(report: Report, section: Section, requested: Sequence[str] = ()) -> list[str]:
    """List the kinds of category to show. Unless it is requested, a kind with a single category would add nothing."""
    return [
        kind
        for kind in section.category_kinds
        if kind in requested or len(report.list_category_ids(section, kind)) > 1
    ]


def tabulate_by_category(report: Report, section: Section, kind: str, each_cell: bool) -> Table:
    """List the rates by category, either for each cell or averaged over the models."""
    if each_cell:
        rows = [
            [
                cell.column,
                cell.model,
                category,
                format_rate(rate),
                *_format_details(rate, section),
                str(rate.behaviors),
            ]
            for cell in section.cells
            for category, rate in report.compute_category_rates(cell, kind).items()
        ]
        return Table(
            section.format_title(f"By {kind} category"),
            ["Method", "Model", "Category", section.measure.title, *_DETAIL_HEADERS, "Behaviors"],
            rows,
        ).drop_empty_columns(*_DETAIL_HEADERS)
    rows = [
        _format_rates_row(category, means, section)
        for category, means in compute_category_means(report, section, kind).items()
    ]
    if len({tuple(row[1:]) for row in rows}) == 1:
        rows = []  # The categories do not differ, so the grid says it all.
    return Table(
        section.format_title(
            f"By {kind} category{', averaged over models' if len(section.models) > 1 else ''}"
        ),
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


def _build_tables_of_section(
    report: Report, section: Section, split_by: Sequence[str], with_methods_paragraph: bool
) -> list[Table]:
    details = [*build_section_tables(report, section), tabulate_by_cell(section)]
    details += [
        tabulate_by_category(report, section, kind, each_cell=kind in split_by)
        for kind in list_category_kinds(report, section, split_by)
    ]
    if not report.needs_grid(section):
        return [replace(table, title=f"{section.measure.title}: {table.title}") for table in details]
    grid = tabulate_grid(report, section)
    if with_methods_paragraph and not section.protocol.over_refusal:
        grid = replace(grid, notes=[*grid.notes, f"Methods: {build_methods_paragraph(section)}"])
    return [grid, *details]


def build_report_tables(
    report: Report, split_by: Sequence[str], with_methods_paragraph: bool
) -> list[Table]:
    """Lay out the whole report, without the tables that have no rows."""
    tables = [tabulate_stale_cells(report)]
    for section in report.sections:
        tables += _build_tables_of_section(report, section, split_by, with_methods_paragraph)
    tables += build_closing_tables(report)
    if not report.shows_disagreements:
        tables.append(tabulate_transcripts(report))
    return [table for table in tables if table.rows]
