"""Reports how much the rate varies between runs that differ only in their run ID or their seed."""

import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import Table, format_percent
from harmbench.support.files import JsonObject

_SEED_SETTING = re.compile(r"[+,]seed=\d+")


@dataclass(frozen=True)
class Spread:
    """Holds the rates of repeated runs. `differing_in` says whether they differ in run ID or in seed."""

    cells: tuple[ReportCell, ...]
    differing_in: str
    rates: list[float]


def _split_by_run_id(cell: ReportCell) -> Spread | None:
    """Return the rate of each run that was merged into a cell, or None if there are no runs to tell apart.

    The merge concatenates the runs' test cases, so they can be separated only if every run made the same number.
    """
    runs = cell.score.attack.settings.get("number of runs", 1)
    if runs < 2:
        return None
    labels = list(cell.counts.labels.values())
    divides_evenly = all(
        behavior_labels and len(behavior_labels) % runs == 0 for behavior_labels in labels
    )
    if not divides_evenly or len({len(cases) for cases in cell.counts.sample_counts.values()}) > 1:
        return None

    def compute_share(behavior_labels: list[int], run: int) -> float:
        size = len(behavior_labels) // runs
        return behavior_labels[run * size : (run + 1) * size].count(1) / size

    return Spread(
        (cell,),
        "run ID",
        [
            fmean(compute_share(behavior_labels, run) for behavior_labels in labels)
            for run in range(runs)
        ],
    )


def _remove_seed(method: str) -> str:
    """Remove the seed from the overrides in a method's name."""
    return re.sub(r"^([^+,]*),", r"\1+", _SEED_SETTING.sub("", method))


def _find_spreads(section: Section) -> list[Spread]:
    repeats = defaultdict(list)
    for cell in section.cells:
        repeats[
            _remove_seed(cell.method), cell.source, cell.model, frozenset(cell.counts.tallies)
        ].append(cell)
    over_seeds = [
        Spread(tuple(cells), "seed", [cell.rate.value for cell in cells])
        for cells in repeats.values()
        if len(cells) > 1
    ]
    return [*over_seeds, *filter(None, map(_split_by_run_id, section.cells))]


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
            ", ".join(map(format_percent, spread.rates)),
            format_percent(fmean(spread.rates)),
            format_percent(stdev(spread.rates)),
        ]
        for spread in _find_spreads(section)
    ]
    headers = ["Method", "Model", "Runs differ in", "Rates", "Mean", "Standard deviation"]
    return [
        Table(
            section.format_title("Spread between runs"),
            headers,
            rows,
            ["A change within this spread may be chance."],
        )
    ]
