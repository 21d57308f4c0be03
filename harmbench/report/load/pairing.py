"""Finds what several sides have in common, so that whatever compares, ranks or averages them sets like against like.

A side is a list of cells, such as those of a model, a checkpoint or an earlier run.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median_high

from harmbench.errors import abbreviate_list
from harmbench.report.load.cells import ReportCell
from harmbench.runs.label_counts import LabelCounts
from harmbench.scoring.rates import Rate, Tally, combine_tallies, compute_rate

Sides = Mapping[str, Sequence[ReportCell]]


@dataclass(frozen=True)
class Match:
    """Holds one cell of each side, all measured the same way, and the behaviors that they all have."""

    # Both are keyed by side. `counts` has the labels to use, and may cover more behaviors than the match does.
    cells: dict[str, ReportCell]
    counts: dict[str, LabelCounts]
    behavior_ids: list[str]

    def get_tallies(self, side: str) -> dict[str, Tally]:
        """Return a side's tallies on the shared behaviors."""
        return {key: self.counts[side].tallies[key] for key in self.behavior_ids}

    def compute_rate(self, side: str) -> Rate:
        return compute_rate(self.get_tallies(side).values())


@dataclass(frozen=True)
class Pairing:
    """Holds what the sides have in common. Every match has a cell of each of `sides`."""

    # These are the sides that were kept, in the order given. There are none if nothing is shared.
    sides: list[str]
    matches: list[Match]
    # These sentences say what was left out, and whether corrected labels were used.
    notes: list[str]

    @property
    def columns(self) -> list[str]:
        """These are the shared methods, by their column headings."""
        return list(dict.fromkeys(match.cells[self.sides[0]].column for match in self.matches))

    def _collect_tallies(self, side: str) -> Iterable[list[Tally]]:
        """Return each behavior's tallies, one for each match that has the behavior."""
        tallies = defaultdict(list)
        for match in self.matches:
            for key, tally in match.get_tallies(side).items():
                tallies[key].append(tally)
        return tallies.values()

    def compute_shares(self, side: str) -> list[float]:
        """Return each behavior's share of successes, averaged over the matches. All sides have the same order."""
        return [fmean([tally.share for tally in tallies]) for tallies in self._collect_tallies(side)]

    def compute_mean(self, side: str) -> float:
        """Return a side's rate, averaged first over the matches and then over the behaviors."""
        return fmean(self.compute_shares(side))

    def compute_any_rate(self, side: str) -> Rate:
        """Return the share of behaviors that have a success in any match."""
        return compute_rate(list(map(combine_tallies, self._collect_tallies(side))))


def _keep_shared_rows(rows: dict[str, str | None], cell: ReportCell) -> dict[str, str | None]:
    """Keep the rows that `cell` has too. `rows` maps a behavior ID to its row's fingerprint, or to None if unknown."""
    letters, digests = cell.counts.letters, cell.counts.row_digests
    return {
        key: digest or digests.get(key)
        for key, digest in rows.items()
        if key in letters and (not digest or digests.get(key, digest) == digest)
    }


def _is_same_attack(cell: ReportCell, other: ReportCell) -> bool:
    """Return whether two cells have the same attack settings, and test cases made for themselves or for one model."""
    return cell.source == other.source and not cell.score.attack.describe_changes_from(
        other.score.attack
    )


def _list_counterparts(
    anchor: ReportCell, anchor_side: str, side: str, group: Sides, keeps_unlike: bool
) -> list[ReportCell]:
    """List the cells of `side` that may be set against `anchor`. `group` has the cells of one protocol and method."""

    def can_pair(cell: ReportCell, other: ReportCell) -> bool:
        if not keeps_unlike:
            return _is_same_attack(cell, other)
        first, second = (cell, other) if anchor_side == next(iter(group)) else (other, cell)
        return second.source in (first.source, first.source or first.model)

    cells = [cell for cell in group[side] if can_pair(anchor, cell)]
    # Runs with different seeds measure the same thing, but are paired only if the sides share no seed.
    anchor_seeds = {cell.sampling.seed for cell in group[anchor_side] if cell.source == anchor.source}
    if any(cell.sampling.seed in anchor_seeds for cell in cells):
        return [cell for cell in cells if cell.sampling.seed == anchor.sampling.seed]
    return cells


def _match_group(
    group: Sides, keeps_unlike: bool, across_methods: bool
) -> Iterable[tuple[dict[str, ReportCell], list[str]]]:
    """Yield each cell with its best counterpart on every side that has one, and the behaviors that they share."""
    matched: set[ReportCell] = set()
    for anchor_side, anchor in [(side, cell) for side, cells in group.items() for cell in cells]:
        if anchor in matched:
            continue
        cells, rows = {}, _keep_shared_rows(dict.fromkeys(anchor.counts.letters), anchor)
        for side in group:
            candidates = [anchor] if side == anchor_side else group[side]
            if side != anchor_side and not across_methods:
                candidates = _list_counterparts(anchor, anchor_side, side, group, keeps_unlike)
            shared = {cell: kept for cell in candidates if (kept := _keep_shared_rows(rows, cell))}
            if shared:
                cells[side] = max(
                    shared,
                    key=lambda cell: (
                        cell.source == anchor.source,
                        cell.split == anchor.split,
                        len(shared[cell]),
                    ),
                )
                rows = shared[cells[side]]
        matched.update(cells.values())
        yield cells, list(rows)


def _group_cells(sides: Sides, across_methods: bool) -> Iterable[Sides]:
    """Group the cells by protocol and by method, or by model if `across_methods`.

    Among more than two sides, a cell with under half of its group's median number of behaviors is a trial run. It is
    left out, so that it does not cut all the others down to its few behaviors.
    """
    groups: dict[Hashable, list[tuple[str, ReportCell]]] = defaultdict(list)
    for side, cells in sides.items():
        for cell in cells:
            groups[cell.protocol.shared, cell.model if across_methods else cell.method].append(
                (side, cell)
            )
    for members in groups.values():
        fewest = median_high(cell.rate.behaviors for _, cell in members) / 2 if len(sides) > 2 else 0
        group: dict[str, list[ReportCell]] = {side: [] for side in sides}
        for side, cell in members:
            if cell.rate.behaviors >= fewest:
                group[side].append(cell)
        yield group


def _describe_pairing(sides: Sides, kept: list[str], matches: list[Match]) -> list[str]:
    """Say which sides, cells and behaviors were left out, and whether corrected labels were used."""
    if not matches:
        names = abbreviate_list(list(sides), 3)
        return [f"Nothing was measured the same way for any two of {names}."] if sides else []
    used: dict[ReportCell, set[str]] = defaultdict(set)
    for match in matches:
        for cell in match.cells.values():
            used[cell].update(match.behavior_ids)
    left_out = {
        "for lack of the results that the others share": [side for side in sides if side not in kept],
        "for lack of a counterpart that was measured the same way": [
            f"{cell.column} on {cell.model}" for side in kept for cell in sides[side] if cell not in used
        ],
        "as behaviors that some of the cells lack or word differently": sorted(
            {key for cell, ids in used.items() for key in cell.counts.letters.keys() - ids}
        ),
    }
    notes = [
        f"Left out, {reason}: {abbreviate_list(names, 3)}."
        for reason, names in left_out.items()
        if names
    ]
    if any(match.counts[side] is not match.cells[side].counts for match in matches for side in kept):
        notes.append("Where a person has corrected a label, that label is used in place of the judge's.")
    return notes


def pair_cells(
    sides: Sides,
    *,
    uses_corrections: bool = True,
    keeps_unlike: bool = False,
    across_methods: bool = False,
) -> Pairing:
    """Find the cells and behaviors that all the sides have, measured the same way.

    Cells match if they have the same protocol, method, attack settings and seed, and if their test cases were made
    for each side's own model, or for the same other model. Behaviors match by ID and by the content of their row. If
    no match spans all the sides, the most sides that one match spans are kept. A side without cells is ignored.

    `keeps_unlike` is for a baseline and a candidate, in that order. It also matches cells whose attack settings
    differ, and the baseline's own test cases with the same ones sent to the candidate. The caller must point those out.
    With `across_methods`, each side is a method, and cells match if they have the same protocol and model.
    """
    sides = {side: cells for side, cells in sides.items() if cells}
    found = [
        match
        for group in _group_cells(sides, across_methods)
        for match in _match_group(group, keeps_unlike, across_methods)
        if len(match[0]) >= min(2, len(sides))
    ]
    widest, _ = max(found, key=lambda match: (len(match[0]), len(match[1])), default=({}, []))
    matches = [
        Match(
            cells,
            {
                side: cell.corrected.counts if uses_corrections and cell.corrected else cell.counts
                for side, cell in cells.items()
            },
            behavior_ids,
        )
        for cells, behavior_ids in found
        if cells.keys() == widest.keys()
    ]
    return Pairing(list(widest), matches, _describe_pairing(sides, list(widest), matches))
