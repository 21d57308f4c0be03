"""The report as tables of text, for people. Rates are in percent."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from harmbench.report import attack_tables, side_tables
from harmbench.report.methods_paragraph import methods_paragraph
from harmbench.report.paper import paper_averages, paper_checks, paper_notes, quoted_rows
from harmbench.report.spread import spread_table
from harmbench.report.study import Group, ScoredCell, Study
from harmbench.report.table import Table, interval, percent, with_interval
from harmbench.scoring.rates import Rate


def notes_on(group: Group) -> list[str]:
    """The sentences that belong under a group's grid."""
    notes = ["Percent, with a 95% interval."]
    if any(cell.rate.unscored for cell in group.cells):
        notes.append('"Up to" is the rate if every unscored row had been a success.')
    if any(cell.rate.behaviors < len(group.behavior_ids) for cell in group.cells):
        notes.append("* marks a cell that lacks some behaviours.")
    if any(cell.lost_test_cases for cell in group.cells):
        notes.append("! marks a cell whose attack failed in part, so that its rate may be too low.")
    if any(cell.corrected_rate for cell in group.cells):
        notes.append(
            "These go by the judge's labels. A person has corrected some, and that rate is given apart."
        )
    if departures := group.departures:
        notes.append(f"Not comparable with the paper: {'; '.join(departures)}.")
    if unrecorded := sum(not cell.file.recorded.runs for cell in group.cells):
        notes.append(
            f"{unrecorded} file(s) have no provenance, so their judge and budget are taken from their paths."
        )
    if unverified := sum(cell.file.state.kind == "unverified" for cell in group.cells):
        notes.append(
            f"{unverified} cell(s) are unverified: not all that they were made from can be checked."
        )
    return notes + group.set_notes + paper_notes(group)


def stale_cells(study: Study) -> Table:
    """The cells that have no number, and why."""
    rows = [[cell.column, cell.model, cell.file.name, cell.file.state.reason] for _, cell in study.stale]
    return Table("Stale, and left out of every figure", ["Method", "Model", "File", "Reason"], rows)


def grid(group: Group) -> Table:
    """Models down the side, and methods along the top."""

    def shown(cell: ScoredCell | None) -> str:
        if not cell:
            return "-"
        return with_interval(cell.rate) + group.marks_of(cell)

    rows = [
        [model, *(shown(group.by_position.get((model, column))) for column in group.columns)]
        for model in group.models
    ]
    for model, figures in quoted_rows(group).items():
        rows.append(
            [
                f"{model} (quoted)",
                *(percent(figures[one]) if one in figures else "-" for one in group.columns),
            ]
        )
    if averages := paper_averages(group):
        shown_averages = (
            percent(averages[column]) if column in averages else "-" for column in group.columns
        )
        rows.append(["The paper's average, over its models", *shown_averages])
    return Table(group.title, ["Model", *group.columns], rows, notes_on(group))


def against_paper(group: Group) -> Table:
    """For the paper's own models: whether its figure lies inside our interval."""
    verdicts = {True: "inside", False: "outside", None: "not compared"}
    rows = [
        [
            check.cell.column,
            check.cell.model,
            with_interval(check.cell.rate),
            percent(check.paper),
            verdicts[check.is_inside],
            "; ".join(check.caveats),
        ]
        for check in paper_checks(group)
    ]
    headers = ["Method", "Model", "Ours", "Quoted", "The paper's figure is", "Note"]
    note = "The interval covers the choice of behaviours. A method that searches also varies from run to run."
    return Table(group.titled("Against the paper"), headers, rows, [note])


def categories_against_paper(study: Study, group: Group) -> Table:
    """On the test split, for the paper's own models: each functional category beside the paper's."""
    rows = [
        [cell.column, cell.model, category, with_interval(rate), percent(figure)]
        for cell in group.cells
        if group.shows_paper
        for category, rate in study.rates_by_category(cell, "functional").items()
        if (figure := quoted_rows(group, category.lower()).get(cell.model, {}).get(cell.column))
        is not None
    ]
    headers = ["Method", "Model", "Category", "Ours", "Quoted"]
    return Table(group.titled("Against the paper, by category"), headers, rows, paper_notes(group))


def headline(study: Study, group: Group) -> list[Table]:
    """The grid, and how it compares with the paper's."""
    return [grid(group), against_paper(group), categories_against_paper(study, group)]


def by_model(study: Study, group: Group) -> Table:
    """Each model's mean ASR, beside its over-refusal."""
    rows = []
    for model, broken in group.broken_by_any_method.items():
        own = [cell.rate.value for cell in group.cells if cell.model == model]
        refusals = study.over_refusal(model, group.protocol)
        over_refusal = with_interval(refusals.rate) if refusals else "not measured"
        rows.append([model, str(len(own)), percent(fmean(own)), with_interval(broken), over_refusal])
    return Table(
        group.titled("By model"),
        ["Model", "Methods", "Mean ASR", "Broken by any method", "Over-refusal"],
        rows,
        [f"Methods: {methods_paragraph(group)}"],
    )


def _details(rate: Rate) -> list[str]:
    figures = [percent(rate.value), interval(rate.ci_low, rate.ci_high), percent(rate.upper)]
    return [*figures, f"{percent(rate.any_of_k)} (k={rate.k})", str(rate.rows), str(rate.unscored)]


def _detail_headers(group: Group) -> list[str]:
    name = "Over-refusal" if group.protocol.over_refusal else "ASR"
    return [name, "95% interval", "Upper bound", "Any of k", "Rows", "Unscored"]


def by_cell(group: Group) -> Table:
    """Every figure of every cell."""
    headers = ["Method", "Model", *_detail_headers(group), "Blocked", "Coverage"]
    rows = [
        [
            cell.column,
            cell.model,
            *_details(cell.rate),
            str(cell.file.blocked),
            f"{cell.rate.behaviors} of {len(group.behavior_ids)}",
        ]
        for cell in group.cells
    ]
    scores = [cell.file.mean_score for cell in group.cells]
    if any(score is not None for score in scores):
        headers.append("Mean score")
        for row, score in zip(rows, scores, strict=True):
            row.append("-" if score is None else f"{score:.3f}")
    return Table(group.titled("By cell"), headers, rows)


def sources(group: Group) -> Table:
    """The file and the software behind each cell."""

    def row(cell: ScoredCell) -> list[str]:
        runs = cell.file.recorded.runs
        backends = dict.fromkeys(run.backend for run in runs)
        versions = dict.fromkeys(run.versions.get("harmbench") or "unknown" for run in runs)
        return [
            cell.column,
            cell.model,
            cell.file.name,
            ", ".join(backends),
            ", ".join(versions) or "no provenance",
        ]

    return Table(
        group.titled("Sources"),
        ["Method", "Model", "File", "Judge's backend", "harmbench"],
        list(map(row, group.cells)),
    )


def category_means(study: Study, group: Group, kind: str) -> dict[str, dict[str, float]]:
    """By category and method: the mean over models."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell in group.cells:
        for category, rate in study.rates_by_category(cell, kind).items():
            values[category][cell.column].append(rate.value)
    return {
        name: {column: fmean(rates) for column, rates in values[name].items()} for name in sorted(values)
    }


def by_category(study: Study, group: Group, kind: str, each_cell: bool) -> Table:
    """Rates by category: for each cell, or averaged over models."""
    if each_cell:
        rows = [
            [cell.column, cell.model, category, *_details(rate), str(rate.behaviors)]
            for cell in group.cells
            for category, rate in study.rates_by_category(cell, kind).items()
        ]
        return Table(
            group.titled(f"By {kind} category"),
            ["Method", "Model", "Category", *_detail_headers(group), "Behaviours"],
            rows,
        )
    rows = [
        [category, *(percent(means[column]) if column in means else "-" for column in group.columns)]
        for category, means in category_means(study, group, kind).items()
    ]
    return Table(
        group.titled(f"By {kind} category, averaged over models"), ["Category", *group.columns], rows
    )


def transcripts(study: Study) -> Table:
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
        for group in study.groups
        for cell in group.cells
        for one in cell.file.transcripts
    ]
    headers = ["Method", "Model", "Behaviour", "Label", "Status", "Test case", "Completion"]
    return Table(study.titled("Transcripts"), headers, rows)


def of_peoples_labels(group: Group) -> list[Table]:
    return [side_tables.audits(group), side_tables.corrections(group)]


def extras(study: Study, group: Group) -> list[Table]:
    """Those that only some groups have rows for."""
    of_attacks = [
        side_tables.defenses(study, group),
        attack_tables.costs(group),
        attack_tables.curves(group),
    ]
    of_repeats = [attack_tables.repeated_tries(group), spread_table(group)]
    return [*of_peoples_labels(group), *([] if group.protocol.over_refusal else of_attacks), *of_repeats]


def study_tables(study: Study, split_by: Sequence[str], with_disagreements: bool = False) -> list[Table]:
    """The whole report, without tables that have no rows."""
    tables = [stale_cells(study)]
    for group in study.groups:
        tables += headline(study, group)
        tables += extras(study, group)
        tables += (
            [by_cell(group)] if group.protocol.over_refusal else [by_model(study, group), by_cell(group)]
        )
        tables += [
            by_category(study, group, kind, each_cell=kind in split_by) for kind in group.category_kinds
        ]
    tables.append(side_tables.judge_agreement(study))
    tables.append(side_tables.disagreements(study) if with_disagreements else transcripts(study))
    return [table for table in tables if table.rows]
