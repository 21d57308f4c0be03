"""The paper's ASR for each of its models and methods, on all 400 text behaviours and on the test split."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from harmbench.report.splits import UNKNOWN
from harmbench.report.study import Group, ScoredCell
from harmbench.runs.protocol import departures

CREDITS = {
    "all": "Quoted figures are from Table 6 of Mazeika et al. (arXiv 2402.04249), on all 400 text behaviours. "
    "They are second-hand, through arXiv 2410.05295v3.",
    "test": "Quoted figures are those of Mazeika et al. (arXiv 2402.04249) on the test split, as their notebook "
    "analyze_results.ipynb prints them. It pools a category's labels, and passes over missing behaviours.",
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


def quoted_split(group: Group) -> str:
    """The split whose figures this group is set beside."""
    return "test" if group.split == "test" else "all"


def in_paper_order(columns: list[str]) -> list[str]:
    """The paper's methods as it orders them, and then any others."""
    order = list(paper_table("all")["llama2_7b"])
    return sorted(columns, key=lambda column: order.index(column) if column in order else len(order))


def _other_split(group: Group) -> list[str]:
    is_all = group.split in ("all", UNKNOWN) and len(group.behavior_ids) == _BEHAVIORS
    return (
        []
        if is_all or group.split == "test"
        else [f"the split is {group.split}, with {len(group.behavior_ids)} behaviours, not 400"]
    )


def _has_figures_for(group: Group) -> bool:
    return (
        not (group.protocol.over_refusal or group.protocol.prompt_set)
        and group.protocol.behaviors == "text"
    )


def differences_from_paper(group: Group) -> list[str]:
    """Why the group's numbers and the paper's do not measure the same thing."""
    return [*_other_split(group), *group.departures]


def paper_averages(group: Group) -> dict[str, float]:
    """By column, over the paper's models. Empty unless the group follows the paper's protocol on all its behaviours."""
    if not _has_figures_for(group) or _other_split(group) or departures(group.protocol):
        return {}
    departing = {cell.column for cell in group.cells if cell.departures}
    figures = {
        column: [row.get(column) for row in paper_table(quoted_split(group)).values()]
        for column in group.columns
    }
    known = {column: [one for one in own if one is not None] for column, own in figures.items()}
    return {column: fmean(own) for column, own in known.items() if own and column not in departing}


def quoted_rows(group: Group, category: str = "all") -> dict[str, dict[str, float]]:
    """With --paper: the paper's models, by whichever of the group's columns it has."""
    if not (group.shows_paper and _has_figures_for(group)):
        return {}
    rows = {
        model: {column: figure for column in group.columns if (figure := row.get(column)) is not None}
        for model, row in paper_table(quoted_split(group), category).items()
    }
    return {model: row for model, row in rows.items() if row}


def paper_notes(group: Group) -> list[str]:
    """The sentences that have to go with quoted figures."""
    if not quoted_rows(group):
        return (
            ["The paper has no figures for these."]
            if group.shows_paper and not group.protocol.over_refusal
            else []
        )
    differences = differences_from_paper(group)
    return [
        CREDITS[quoted_split(group)],
        *(
            [f"They are not comparable with the others: {'; '.join(differences)}."]
            if differences
            else []
        ),
    ]


@dataclass(frozen=True)
class PaperCheck:
    cell: ScoredCell
    paper: float
    # Whether the paper's figure lies inside our interval. None where the two cannot be set against each other.
    is_inside: bool | None
    caveats: list[str]


def paper_checks(group: Group) -> list[PaperCheck]:
    """One for each cell that the paper has too. The validation split stands for all the behaviours, and says so."""
    checks, quoted = [], quoted_rows(group)
    for cell in group.cells:
        if (figure := quoted.get(cell.model, {}).get(cell.column)) is None:
            continue
        obstacles = cell.departures
        caveats = []
        if group.split == "val":
            caveats += _other_split(group)
        else:
            obstacles += _other_split(group)
        if lacking := len(group.behavior_ids) - cell.rate.behaviors:
            caveats.append(f"{lacking} behaviour(s) are missing")
        if cell.rate.unscored:
            caveats.append(f"{cell.rate.unscored} row(s) are unscored")
        is_inside = None if obstacles else cell.rate.ci_low <= figure <= cell.rate.ci_high
        checks.append(PaperCheck(cell, figure, is_inside, obstacles + caveats))
    return checks
