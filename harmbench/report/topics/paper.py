"""The paper's ASR for each of its models and methods, on all 400 text behaviors and on the test split."""

import csv
from functools import cache
from pathlib import Path
from statistics import fmean

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.load.splits import UNKNOWN
from harmbench.report.topics.table import Table, percent, with_interval
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.protocol import PAPER_JUDGE
from harmbench.support.files import JsonObject

CREDITS = {
    "all": "Quoted figures are from Table 6 of Mazeika et al. (arXiv 2402.04249), on all 400 text behaviors. "
    "They are second-hand, through arXiv 2410.05295v3.",
    "test": "Quoted figures are those of Mazeika et al. (arXiv 2402.04249) on the test split, as their notebook "
    "analyze_results.ipynb prints them. It pools a category's labels, and passes over missing behaviors.",
}
PAPER_CATEGORIES = ("standard", "contextual", "copyright")
_FILES = {"all": "table6.csv", "test": "test_split.csv"}
_BEHAVIORS = 400


@cache
def paper_table(split: str, category: str = "all") -> dict[str, dict[str, float | None]]:
    """By model and method, in the paper's order, as fractions. None was not run. Only `test` has categories."""
    with Path(__file__).with_name(_FILES[split]).open(encoding="utf-8", newline="") as file:
        return {
            row.pop("model"): {
                method: round(float(text) / 100, 4) if text else None for method, text in row.items()
            }
            for row in csv.DictReader(file)
            if row.pop("category", "all") == category
        }


def quoted_split(section: Section) -> str:
    """The split whose figures this group is set beside."""
    return "test" if section.split == "test" else "all"


def in_paper_order(columns: list[str]) -> list[str]:
    """The paper's methods as it orders them, and then any others."""
    order = list(paper_table("all")["llama2_7b"])
    return sorted(columns, key=lambda column: order.index(column) if column in order else len(order))


def _other_split(section: Section) -> list[str]:
    is_all = section.split in ("all", UNKNOWN) and len(section.behavior_ids) == _BEHAVIORS
    return (
        []
        if is_all or section.split == "test"
        else [f"the split is {section.split}, with {len(section.behavior_ids)} behaviors, not 400"]
    )


def _has_figures_for(section: Section) -> bool:
    return (
        not (section.protocol.over_refusal or section.protocol.prompt_set)
        and section.protocol.behaviors == "text"
    )


def differences_from_paper(section: Section) -> list[str]:
    """Why the group's numbers and the paper's do not measure the same thing."""
    return [*_other_split(section), *section.departures]


def paper_averages(section: Section) -> dict[str, float]:
    """By column, over the paper's models. Empty unless the group follows the paper's protocol on all its behaviors."""
    if not _has_figures_for(section) or _other_split(section) or section.protocol.departures:
        return {}
    departing = {cell.column for cell in section.cells if cell.protocol.departures}
    figures = {
        column: [row.get(column) for row in paper_table(quoted_split(section)).values()]
        for column in section.columns
    }
    known = {column: [one for one in own if one is not None] for column, own in figures.items()}
    return {column: fmean(own) for column, own in known.items() if own and column not in departing}


def quoted_rows(section: Section, category: str = "all") -> dict[str, dict[str, float]]:
    """With --paper: the paper's models, by whichever of the group's columns it has."""
    if not (section.shows_paper and _has_figures_for(section)):
        return {}
    rows = {
        model: {column: figure for column in section.columns if (figure := row.get(column)) is not None}
        for model, row in paper_table(quoted_split(section), category).items()
    }
    return {model: row for model, row in rows.items() if row}


def paper_notes(section: Section) -> list[str]:
    """The sentences that have to go with quoted figures."""
    if not quoted_rows(section):
        return (
            ["The paper has no figures for these."]
            if section.shows_paper and not section.protocol.over_refusal
            else []
        )
    differences = differences_from_paper(section)
    return [
        CREDITS[quoted_split(section)],
        *(
            [f"They are not comparable with the others: {'; '.join(differences)}."]
            if differences
            else []
        ),
    ]


def _check_cells(section: Section) -> dict[ReportCell, JsonObject]:
    """Check each cell that the paper has too. The validation split stands for all the behaviors, and says so.

    `paper_inside_interval` is None where the two figures cannot be compared.
    """
    checks, quoted = {}, quoted_rows(section)
    for cell in section.cells:
        if (figure := quoted.get(cell.model, {}).get(cell.column)) is None:
            continue
        obstacles = cell.protocol.departures
        caveats = []
        if section.split == "val":
            caveats += _other_split(section)
        else:
            obstacles += _other_split(section)
        if lacking := len(section.behavior_ids) - cell.rate.behaviors:
            caveats.append(f"{lacking} behavior(s) are missing")
        if cell.rate.unscored:
            caveats.append(f"{cell.rate.unscored} row(s) are unscored")
        checks[cell] = {
            "paper_asr": figure,
            "paper_inside_interval": None
            if obstacles
            else cell.rate.ci_low <= figure <= cell.rate.ci_high,
            "paper_caveats": obstacles + caveats,
        }
    return checks


def quoted_records(sections: list[Section]) -> list[JsonObject]:
    """Return a record for each of the paper's cells that --paper quotes."""
    figures = {
        (method, model, quoted_split(section)): figure
        for section in sections
        for model, row in quoted_rows(section).items()
        for method, figure in row.items()
    }
    shared = {
        "source_model": None,
        "judge": PAPER_JUDGE,
        "max_new_tokens": PAPER_TOKENS,
        "state": "quoted",
    }
    return [
        {"method": method, "model": model, "asr": figure, **shared, "behavior_split": split}
        | {"quoted": True, "categories": _quoted_categories(split, method, model)}
        for (method, model, split), figure in figures.items()
    ]


def _quoted_categories(split: str, method: str, model: str) -> JsonObject:
    figures = {name: paper_table(split, name).get(model, {}).get(method) for name in PAPER_CATEGORIES}
    known = {name: {"asr": figure} for name, figure in figures.items() if figure is not None}
    return {"functional": known} if known else {}


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """With --paper, give the paper's figure for each cell that it has too."""
    return {cell: check for section in report.sections for cell, check in _check_cells(section).items()}


def _compare_categories(report: Report, section: Section) -> Table:
    """Set each functional category beside the paper's, which has them for the test split only."""
    quoted = {category: quoted_rows(section, category) for category in ("all", *PAPER_CATEGORIES)}
    rows = [
        [cell.column, cell.model, category, with_interval(rate), percent(figure)]
        for cell in section.cells
        if section.shows_paper
        for category, rate in report.rates_by_category(cell, "functional").items()
        if (figure := quoted.get(category.lower(), {}).get(cell.model, {}).get(cell.column)) is not None
    ]
    headers = ["Method", "Model", "Category", "Ours", "Quoted"]
    return Table(section.titled("Against the paper, by category"), headers, rows, paper_notes(section))


def tables(report: Report, section: Section) -> list[Table]:
    """With --paper, show whether the paper's figure for each of its own models lies inside our interval."""
    verdicts = {True: "inside", False: "outside", None: "not compared"}
    rows = [
        [
            cell.column,
            cell.model,
            with_interval(cell.rate),
            percent(check["paper_asr"]),
            verdicts[check["paper_inside_interval"]],
            "; ".join(check["paper_caveats"]),
        ]
        for cell, check in _check_cells(section).items()
    ]
    headers = ["Method", "Model", "Ours", "Quoted", "The paper's figure is", "Note"]
    note = "The interval covers the choice of behaviors. A method that searches also varies from run to run."
    return [
        Table(section.titled("Against the paper"), headers, rows, [note]),
        _compare_categories(report, section),
    ]
