"""The paper's ASR for each of its models and methods, on all 400 text behaviors and on the test split."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Section
from harmbench.report.load.splits import UNKNOWN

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


@dataclass(frozen=True)
class PaperCheck:
    cell: ReportCell
    paper: float
    # Whether the paper's figure lies inside our interval. None where the two cannot be set against each other.
    is_inside: bool | None
    caveats: list[str]


def paper_checks(section: Section) -> list[PaperCheck]:
    """One for each cell that the paper has too. The validation split stands for all the behaviors, and says so."""
    checks, quoted = [], quoted_rows(section)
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
        is_inside = None if obstacles else cell.rate.ci_low <= figure <= cell.rate.ci_high
        checks.append(PaperCheck(cell, figure, is_inside, obstacles + caveats))
    return checks
