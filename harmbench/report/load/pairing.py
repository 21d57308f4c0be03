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


def list_shared_ids(cell: ReportCell, other: ReportCell) -> list[str]:
    """List the behavior IDs that both cells have, except those that name a different behavior in each."""
    rows = {key: cell.counts.row_digests.get(key) for key in cell.counts.letters}
    return list(_keep_shared_rows(rows, other))


def lacks_many(behaviors: int, expected: int) -> bool:
    """Return whether more than one of the expected behaviors is missing, and more than a tenth of them."""
    return expected - behaviors > max(1, expected / 10)


def _list_counterparts(
    anchor: ReportCell, anchor_side: str, side: str, group: Sides, keeps_unlike: bool
) -> list[ReportCell]:
    """List the cells of `side` that may be set against `anchor`. `group` has the cells of one protocol and method."""

    def has_comparable_attack(cell: ReportCell) -> bool:
        if keeps_unlike:
            first, second = (anchor, cell) if anchor_side == next(iter(group)) else (cell, anchor)
            return second.source in (first.source, first.source or first.model)
        changes = cell.score.attack.describe_changes_from(anchor.score.attack)
        return cell.source == anchor.source and not changes

    # A cell with another seed or split may stand in, unless the anchor's side has a cell with that seed and split.
    taken = {
        (cell.sampling.seed, cell.split) for cell in group[anchor_side] if cell.source == anchor.source
    } - {(anchor.sampling.seed, anchor.split)}
    return [
        cell
        for cell in group[side]
        if (cell.sampling.seed, cell.split) not in taken and has_comparable_attack(cell)
    ]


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
                        cell.sampling.seed == anchor.sampling.seed,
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


def _describe_left_out(names: list[str], reason: str) -> list[str]:
    return [f"Left out {len(names)} {reason}: {abbreviate_list(names, 3)}."] if names else []


def describe_matches(matches: Iterable[Match]) -> list[str]:
    """Say which behaviors of the matched cells were left out, and whether corrected labels were used."""
    left_out, is_corrected = set[str](), False
    for match in matches:
        for side, cell in match.cells.items():
            left_out |= cell.counts.letters.keys() - match.behavior_ids
            is_corrected |= match.counts[side] is not cell.counts
    notes = _describe_left_out(sorted(left_out), "behavior(s) that some cell lacks or words differently")
    if is_corrected:
        notes.append("Where a person has corrected a label, that label is used in place of the judge's.")
    return notes


def _describe_pairing(sides: Sides, kept: list[str], matches: list[Match], noun: str) -> list[str]:
    """Say which sides, cells and behaviors were left out. `noun` says what a side is."""
    if sides and not matches:
        return [f"Nothing was measured the same way for any two of {abbreviate_list(list(sides), 3)}."]
    used = {cell for match in matches for cell in match.cells.values()}
    dropped = [side for side in sides if side not in kept]
    unused = [cell.name for side in kept for cell in sides[side] if cell not in used]
    return [
        *_describe_left_out(dropped, f"{noun}(s) without the results that the others share"),
        *_describe_left_out(
            unused, f"cell(s) without a counterpart for every {noun}, measured the same way"
        ),
        *describe_matches(matches),
    ]


def pair_cells(
    sides: Sides,
    *,
    uses_corrections: bool = True,
    keeps_unlike: bool = False,
    across_methods: bool = False,
) -> Pairing:
    """Find the cells and behaviors that all the sides have, measured the same way.

    Cells match if they have the same protocol, method and attack settings, and if their test cases were made for each
    side's own model, or for the same other model. The same split and seed are preferred. Behaviors match by ID and by
    the content of their row. If no match spans all the sides, the most sides that one match spans are kept. A side
    without cells is ignored.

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
    noun = "method" if across_methods else "model"
    return Pairing(list(widest), matches, _describe_pairing(sides, list(widest), matches, noun))
