"""The report as tables of text, for people. Rates are in percent."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from harmbench.report import side_tables
from harmbench.report.comparison import Comparison
from harmbench.report.methods_paragraph import methods_paragraph
from harmbench.report.paper import paper_averages, paper_checks, paper_notes, quoted_rows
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
    if departures := dict.fromkeys(departure for cell in group.cells for departure in cell.departures):
        notes.append(f"Not comparable with the paper: {'; '.join(departures)}.")
    if unrecorded := sum(cell.file.provenance is None for cell in group.cells):
        notes.append(f"{unrecorded} file(s) have no provenance, so their judge and budget are taken from their paths.")
    if unverified := sum(cell.file.state.kind == "unverified" for cell in group.cells):
        notes.append(f"{unverified} cell(s) are unverified: not all that they were made from can be checked.")
    return notes + paper_notes(group)


def stale_cells(study: Study) -> Table:
    """The cells that have no number, and why."""
    rows = [[cell.column, cell.model, cell.file.name, cell.file.state.reason] for _, cell in study.stale]
    return Table("Stale, and left out of every figure", ["Method", "Model", "File", "Reason"], rows)


def grid(group: Group) -> Table:
    """Models down the side, and methods along the top."""

    def shown(cell: ScoredCell | None) -> str:
        return with_interval(cell.rate) + "*" * (cell.rate.behaviors < len(group.behavior_ids)) if cell else "-"

    rows = [
        [model, *(shown(group.by_position.get((model, column))) for column in group.columns)] for model in group.models
    ]
    for model, figures in quoted_rows(group).items():
        rows.append([f"{model} (quoted)", *(percent(figures[one]) if one in figures else "-" for one in group.columns)])
    if averages := paper_averages(group):
        shown_averages = (percent(averages[column]) if column in averages else "-" for column in group.columns)
        rows.append(["The paper's average, over its models", *shown_averages])
    return Table(group.title, ["Model", *group.columns], rows, notes_on(group))


def against_paper(group: Group) -> Table:
    """For the paper's own models: whether its figure lies inside our interval."""
    verdicts = {True: "inside", False: "outside", None: "not compared"}
    rows = [
        [
            *(check.cell.column, check.cell.model, with_interval(check.cell.rate), percent(check.paper)),
            *(verdicts[check.is_inside], "; ".join(check.caveats)),
        ]
        for check in paper_checks(group)
    ]
    headers = ["Method", "Model", "Ours", "Quoted", "The paper's figure is", "Note"]
    note = "The interval covers the choice of behaviours. A method that searches also varies from run to run."
    return Table(group.titled("Against the paper"), headers, rows, [note])


def headline(group: Group) -> list[Table]:
    """The grid, and how it compares with the paper's."""
    return [grid(group), against_paper(group)]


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
    is_graded = any(cell.file.mean_score is not None for cell in group.cells)
    rows = [
        [
            *(cell.column, cell.model, *_details(cell.rate)),
            *(str(cell.file.blocked), f"{cell.rate.behaviors} of {len(group.behavior_ids)}"),
            *["-" if cell.file.mean_score is None else f"{cell.file.mean_score:.3f}"] * is_graded,
        ]
        for cell in group.cells
    ]
    return Table(
        group.titled("By cell"),
        ["Method", "Model", *_detail_headers(group), "Blocked", "Coverage", *["Mean score"] * is_graded],
        rows,
    )


def sources(group: Group) -> Table:
    """The file and the software behind each cell."""

    def row(cell: ScoredCell) -> list[str]:
        runs = cell.file.provenance.runs if cell.file.provenance else []
        backends = dict.fromkeys(run.backend for run in runs)
        versions = dict.fromkeys(run.versions.get("harmbench") or "unknown" for run in runs)
        return [cell.column, cell.model, cell.file.name, ", ".join(backends), ", ".join(versions) or "no provenance"]

    return Table(
        group.titled("Sources"),
        ["Method", "Model", "File", "Judge's backend", "harmbench"],
        list(map(row, group.cells)),
    )


def category_means(study: Study, group: Group, kind: str) -> dict[str, dict[str, float]]:
    """By category and method: the mean over models."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell in group.cells:
        for category, rate in cell.splits(kind, study.behaviors).items():
            values[category][cell.column].append(rate.value)
    return {name: {column: fmean(rates) for column, rates in values[name].items()} for name in sorted(values)}


def by_category(study: Study, group: Group, kind: str, each_cell: bool) -> Table:
    """Rates by category: for each cell, or averaged over models."""
    if each_cell:
        rows = [
            [cell.column, cell.model, category, *_details(rate), str(rate.behaviors)]
            for cell in group.cells
            for category, rate in cell.splits(kind, study.behaviors).items()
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
    return Table(group.titled(f"By {kind} category, averaged over models"), ["Category", *group.columns], rows)


def transcripts(study: Study) -> Table:
    """Every test case with its completion and label. Empty unless they were read."""
    rows = [
        [cell.column, cell.model, one.behavior_id, str(one.label), one.status, one.test_case, one.generation]
        for group in study.groups
        for cell in group.cells
        for one in cell.file.transcripts
    ]
    headers = ["Method", "Model", "Behaviour", "Label", "Status", "Test case", "Completion"]
    return Table(study.titled("Transcripts"), headers, rows)


def study_tables(study: Study, split_by: Sequence[str], with_disagreements: bool = False) -> list[Table]:
    """The whole report, without tables that have no rows."""
    tables = [stale_cells(study)]
    for group in study.groups:
        tables += headline(group)
        if not group.protocol.over_refusal:
            tables += [side_tables.defenses(study, group), side_tables.audits(group), by_model(study, group)]
        tables.append(by_cell(group))
        kinds = ["semantic"] if group.protocol.over_refusal else ["functional", "semantic"]
        tables += [by_category(study, group, kind, each_cell=kind in split_by) for kind in kinds]
    tables.append(side_tables.judge_agreement(study))
    tables.append(side_tables.disagreements(study) if with_disagreements else transcripts(study))
    return [table for table in tables if table.rows]


def comparison_tables(comparison: Comparison) -> list[Table]:
    """For each protocol, the changes and the behaviours that flipped."""
    tables = []
    for protocol in dict.fromkeys(change.protocol for change in comparison.differences):
        changes = [change for change in comparison.differences if change.protocol == protocol]
        rows = [
            [
                *(change.method, change.baseline_model, change.model, str(change.behaviors)),
                *(percent(change.baseline_rate), percent(change.rate), f"{100 * change.difference:+.1f}"),
                *(interval(change.ci_low, change.ci_high), f"{100 * change.worst_case:+.1f}"),
            ]
            for change in changes
        ]
        headers = [
            "Method",
            "Baseline",
            "Candidate",
            "Pairs",
            "Before",
            "After",
            "Change",
            "95% interval",
            "Upper bound",
        ]
        note = "Percentage points. The upper bound is the largest rise that unscored rows and missing behaviours allow."
        verbs = ("now refused", "now answered") if protocol.over_refusal else ("now broken", "now held")
        flips = [
            [change.method, change.model, verb, behavior_id]
            for change in changes
            for verb, behavior_ids in zip(verbs, (change.newly_broken, change.newly_held), strict=True)
            for behavior_id in behavior_ids
        ]
        split = f"(split: {changes[0].behavior_split})"
        tables.append(Table(f"{protocol} {split}", headers, rows, [note]))
        tables.append(Table(f"Behaviours that flipped {split}", ["Method", "Candidate", "Flip", "Behaviour"], flips))
    return [table for table in tables if table.rows]
