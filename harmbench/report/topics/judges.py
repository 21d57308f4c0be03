"""Where two judges labeled the same completions: how far they agree, and on which rows they differ."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

from harmbench.behaviors import grader_of
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report


@dataclass(frozen=True)
class Agreement:
    """Over the rows on which both gave a verdict. MinHash, an exact match or a block leaves nothing to agree on."""

    judges: tuple[str, str]
    cells: tuple[ReportCell, ReportCell]
    rows: int
    agreement: float
    # None if both gave one and the same label throughout.
    kappa: float | None
    # Each row's behavior and position, and the first judge's label.
    differing: list[tuple[str, int, int]]

    @property
    def split(self) -> str:
        return self.cells[0].split


def _agreement(
    report: Report, judges: tuple[str, str], cells: tuple[ReportCell, ReportCell]
) -> Agreement | None:
    first, second = (cell.counts.letters for cell in cells)
    judged = [
        key
        for key in first
        if len(second.get(key, "")) == len(first[key])
        and key not in cells[0].counts.hashed_ids
        and grader_of(report.behaviors.get(key, {})) == "classifier"
    ]
    rows = [
        (key, index, int(one), int(other))
        for key in judged
        for index, (one, other) in enumerate(zip(first[key], second[key], strict=True))
        if one in "01" and other in "01"
    ]
    if not rows:
        return None
    differing = [(key, index, one) for key, index, one, other in rows if one != other]
    observed = 1 - len(differing) / len(rows)
    first_rate, second_rate = fmean(row[2] for row in rows), fmean(row[3] for row in rows)
    by_chance = first_rate * second_rate + (1 - first_rate) * (1 - second_rate)
    kappa = (observed - by_chance) / (1 - by_chance) if by_chance < 1 else None
    return Agreement(judges, cells, len(rows), observed, kappa, differing)


def agreements(report: Report) -> list[Agreement]:
    """One for each pair of judges of each cell."""
    by_completions: dict[object, list[tuple[str, ReportCell]]] = defaultdict(list)
    for section in report.sections:
        for cell in section.cells:
            by_completions[replace(cell.results_path, judge="")].append((section.protocol.judge, cell))
    pairs = (pair for judged in by_completions.values() for pair in itertools.combinations(judged, 2))
    found = (_agreement(report, (one[0], other[0]), (one[1], other[1])) for one, other in pairs)
    return list(filter(None, found))
