"""The paper's ASR for each of its models and methods, on all 400 text behaviours.

The figures are second-hand: Table 6 of Mazeika et al., arXiv 2402.04249, as Table 2 of arXiv 2410.05295v3 quotes it.
"""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from harmbench.report.splits import UNKNOWN
from harmbench.report.study import PAPER_JUDGE, Group, ScoredCell
from harmbench.runs.layout import PAPER_TOKENS

CREDIT = (
    "Quoted figures are from Table 6 of Mazeika et al. (arXiv 2402.04249), on all 400 text behaviours. "
    "They are second-hand, through arXiv 2410.05295v3."
)
_BEHAVIORS = 400


@cache
def table_6() -> dict[str, dict[str, float | None]]:
    """By model and method, in the paper's order, as fractions. None was not run."""
    with Path(__file__).with_name("table6.csv").open(encoding="utf-8", newline="") as file:
        return {
            row.pop("model"): {method: round(float(text) / 100, 3) if text else None for method, text in row.items()}
            for row in csv.DictReader(file)
        }


def in_paper_order(columns: list[str]) -> list[str]:
    """The paper's methods as it orders them, and then any others."""
    order = list(table_6()["llama2_7b"])
    return sorted(columns, key=lambda column: order.index(column) if column in order else len(order))


def _other_protocol(group: Group) -> list[str]:
    protocol = group.protocol
    differences = {
        f"the judge is {protocol.judge}": protocol.judge != PAPER_JUDGE,
        f"the budget is {protocol.max_new_tokens} new tokens, not 512": protocol.max_new_tokens != PAPER_TOKENS,
        f"completions are clipped at {protocol.num_tokens} tokens, not 512": protocol.num_tokens != PAPER_TOKENS,
    }
    return [text for text, applies in differences.items() if applies]


def _other_split(group: Group) -> list[str]:
    is_all = group.split in ("all", UNKNOWN) and len(group.behavior_ids) == _BEHAVIORS
    return [] if is_all else [f"the split is {group.split}, with {len(group.behavior_ids)} behaviours, not 400"]


def _has_figures_for(group: Group) -> bool:
    return not group.protocol.over_refusal and group.protocol.behaviors == "text"


def differences_from_paper(group: Group) -> list[str]:
    """Why the group's numbers and the paper's do not measure the same thing."""
    return [*_other_split(group), *_other_protocol(group)]


def paper_averages(group: Group) -> dict[str, float]:
    """By column, over the paper's models. Empty unless the group follows the paper's protocol on all its behaviours."""
    if not _has_figures_for(group) or differences_from_paper(group):
        return {}
    departing = {cell.column for cell in group.cells if cell.departures}
    figures = {column: [row.get(column) for row in table_6().values()] for column in group.columns}
    known = {column: [one for one in own if one is not None] for column, own in figures.items()}
    return {column: fmean(own) for column, own in known.items() if own and column not in departing}


def quoted_rows(group: Group) -> dict[str, dict[str, float]]:
    """With --paper: the paper's models, by whichever of the group's columns it has."""
    if not (group.shows_paper and _has_figures_for(group)):
        return {}
    rows = {
        model: {column: figure for column in group.columns if (figure := row.get(column)) is not None}
        for model, row in table_6().items()
    }
    return {model: row for model, row in rows.items() if row}


def paper_notes(group: Group) -> list[str]:
    """The sentences that have to go with quoted figures."""
    if not quoted_rows(group):
        return ["The paper has no figures for these."] if group.shows_paper and not group.protocol.over_refusal else []
    differences = differences_from_paper(group)
    return [CREDIT, *([f"They are not comparable with the others: {'; '.join(differences)}."] if differences else [])]


@dataclass(frozen=True)
class PaperCheck:
    cell: ScoredCell
    paper: float
    # Whether the paper's figure lies inside our interval. None where the two cannot be set against each other.
    is_inside: bool | None
    caveats: list[str]


def paper_checks(group: Group) -> list[PaperCheck]:
    """One for each cell that the paper has too. A published split stands for all the behaviours, and says so."""
    checks, quoted = [], quoted_rows(group)
    for cell in group.cells:
        if (figure := quoted.get(cell.model, {}).get(cell.column)) is None:
            continue
        obstacles = list(dict.fromkeys([*_other_protocol(group), *cell.departures]))
        obstacles += ["the model has defences"] if cell.file.target.defenses else []
        caveats = []
        if group.split in ("val", "test"):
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
