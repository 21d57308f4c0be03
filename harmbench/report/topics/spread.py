"""How far apart the rates of runs are that differ only in their run ID or their seed."""

import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import Table, percent
from harmbench.support.files import JsonObject

_SEED_SETTING = re.compile(r"[+,]seed=\d+")


@dataclass(frozen=True)
class Spread:
    cells: tuple[ReportCell, ...]
    differing_in: str
    rates: list[float]


def _over_run_ids(cell: ReportCell) -> Spread | None:
    """The merge puts the runs' test cases one after another. They can be told apart if each run gave as many."""
    runs = cell.score.attack.settings.get("number of runs", 1)
    if runs < 2:
        return None
    labels = list(cell.counts.labels.values())
    if (
        any(not own or len(own) % runs for own in labels)
        or len({len(own) for own in cell.counts.drawn.values()}) > 1
    ):
        return None

    def share(own: list[int], run: int) -> float:
        size = len(own) // runs
        return own[run * size : (run + 1) * size].count(1) / size

    return Spread((cell,), "run ID", [fmean(share(own, run) for own in labels) for run in range(runs)])


def _without_seed(method: str) -> str:
    return re.sub(r"^([^+,]*),", r"\1+", _SEED_SETTING.sub("", method))


def _find_spreads(section: Section) -> list[Spread]:
    alike = defaultdict(list)
    for cell in section.cells:
        alike[
            _without_seed(cell.method), cell.source, cell.model, frozenset(cell.counts.tallies)
        ].append(cell)
    over_seeds = [
        Spread(tuple(own), "seed", [cell.rate.value for cell in own])
        for own in alike.values()
        if len(own) > 1
    ]
    return [*over_seeds, *filter(None, map(_over_run_ids, section.cells))]


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe each spread under the cells that are part of it."""
    records: dict[ReportCell, JsonObject] = defaultdict(lambda: {"spread": {}})
    for section in report.sections:
        for spread in _find_spreads(section):
            for cell in spread.cells:
                records[cell]["spread"][spread.differing_in] = {
                    "rates": spread.rates,
                    "standard_deviation": stdev(spread.rates),
                }
    return dict(records)


def tables(report: Report, section: Section) -> list[Table]:
    """List the rates of runs that differ only by chance."""
    rows = [
        [
            spread.cells[0].column,
            spread.cells[0].model,
            spread.differing_in,
            ", ".join(map(percent, spread.rates)),
            percent(fmean(spread.rates)),
            percent(stdev(spread.rates)),
        ]
        for spread in _find_spreads(section)
    ]
    headers = ["Method", "Model", "Runs differ in", "Rates", "Mean", "Standard deviation"]
    return [
        Table(
            section.titled("Spread between runs"),
            headers,
            rows,
            ["A change within this spread may be chance."],
        )
    ]
