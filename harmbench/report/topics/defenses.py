"""Compares each defended model with the same model without defenses, on both ASR and over-refusal."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from baselines import METHODS
from baselines.traits import Needs
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.pairing import Match, describe_matches, pair_cells
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import Table, format_interval, format_percent
from harmbench.scoring.intervals import PairedDifference, compare_pairs
from harmbench.support.files import JsonObject

_BARE, _DEFENDED = "bare", "defended"


@dataclass(frozen=True)
class DefenseEffect:
    """Holds the changes that a model's defenses make to one cell."""

    cell: ReportCell
    # This is None if the undefended model has no matching cell. The three changes are then None too.
    match: Match | None
    asr: PairedDifference | None
    blocked: PairedDifference | None
    over_refusal: PairedDifference | None

    @property
    def undefended(self) -> ReportCell | None:
        return self.match.cells[_BARE] if self.match else None

    @property
    def is_adaptive(self) -> bool | None:
        """This is true if the method queried the defended model to make its test cases.

        It is None for a user's own method, for which that is unknown.
        """
        if self.cell.source:
            return False
        results_path = self.cell.results_path
        if results_path.class_name not in METHODS:
            return None
        queries_target = METHODS[results_path.class_name].traits.needs is Needs.ANSWERS
        return queries_target and self.cell.model in results_path.experiment


def _compute_blocked_shares(cell: ReportCell) -> dict[str, float]:
    return {
        key: cell.counts.blocked_by_behavior.get(key, 0) / tally.rows
        for key, tally in cell.counts.tallies.items()
    }


def _average_blocked_share(cell: ReportCell) -> float:
    """Return the share of rows that a defense or a provider blocked, averaged over the behaviors."""
    return fmean(_compute_blocked_shares(cell).values())


def _pair_with_undefended(
    defended: Sequence[ReportCell], undefended: Sequence[ReportCell]
) -> dict[ReportCell, Match]:
    """Match each defended cell with an undefended one that faced the same attack, or the very same test cases."""
    sides = {_BARE: undefended, _DEFENDED: defended}
    matches = pair_cells(sides, keeps_unlike=True).matches if undefended else []
    return {
        match.cells[_DEFENDED]: match
        for match in reversed(matches)
        if not match.cells[_DEFENDED].score.attack.describe_changes_from(match.cells[_BARE].score.attack)
    }


def _compare_rates(match: Match) -> PairedDifference:
    before, after = map(match.get_tallies, (_BARE, _DEFENDED))
    return compare_pairs([(before[key].share, after[key].share) for key in match.behavior_ids])


def _measure_effect(report: Report, cell: ReportCell, match: Match | None) -> DefenseEffect:
    """Compare a defended cell with the undefended cell of its match."""
    if not match:
        return DefenseEffect(cell, None, None, None, None)
    before, after = (
        report.find_over_refusal(match.cells[side].model, cell.protocol, cell.sampling.seed)
        for side in (_BARE, _DEFENDED)
    )
    refusals = _pair_with_undefended([after], [before]).get(after) if before and after else None
    blocked_before, blocked_after = map(_compute_blocked_shares, (match.cells[_BARE], cell))
    return DefenseEffect(
        cell,
        match,
        asr=_compare_rates(match),
        blocked=compare_pairs([(blocked_before[key], blocked_after[key]) for key in match.behavior_ids]),
        over_refusal=_compare_rates(refusals) if refusals else None,
    )


def _measure_effects(report: Report, section: Section) -> list[DefenseEffect]:
    """Measure the effect on each defended cell that has an ASR."""
    defended, undefended = defaultdict(list), defaultdict(list)
    for cell in () if section.protocol.over_refusal else section.cells:
        if cell.target.defenses:
            defended[cell.model, cell.target.undefended_id].append(cell)
        else:
            undefended[cell.target.undefended_id].append(cell)
    effects = []
    for (_, undefended_id), cells in defended.items():
        matches = _pair_with_undefended(cells, undefended[undefended_id])
        effects += [_measure_effect(report, cell, matches.get(cell)) for cell in cells]
    return effects


def _build_change_fields(change: PairedDifference | None, name: str) -> JsonObject:
    parts = {
        "bare": "before",
        "change": "difference",
        "change_ci_low": "ci_low",
        "change_ci_high": "ci_high",
    }
    return {f"{name}_{suffix}": getattr(change, part, None) for suffix, part in parts.items()}


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe each defended cell's defenses, and how its rates differ from the undefended model's."""
    return {
        effect.cell: {
            "defenses": list(effect.cell.target.defenses),
            "adaptive": effect.is_adaptive,
            "bare_model": effect.undefended and effect.undefended.model,
            "blocked_share": _average_blocked_share(effect.cell),
            **_build_change_fields(effect.asr, "asr"),
            **_build_change_fields(effect.blocked, "blocked_share"),
            **_build_change_fields(effect.over_refusal, "over_refusal"),
        }
        for section in report.sections
        for effect in _measure_effects(report, section)
    }


def _format_change(change: PairedDifference | None, defended_rate: float) -> list[str]:
    """Format the undefended rate, the defended rate and their difference.

    If there is nothing to compare with, `change` is None and only the defended rate is shown.
    """
    if not change:
        return ["-", format_percent(defended_rate), "-"]
    difference = f"{100 * change.difference:+.1f} {format_interval(change.ci_low, change.ci_high)}"
    return [format_percent(change.before), format_percent(change.after), difference]


def tables(report: Report, section: Section) -> list[Table]:
    """Compare each defended model with its undefended one: two rows for each method, and one for over-refusal."""
    rows: list[list[str]] = []
    refusal_rows: dict[str, list[str]] = {}
    effects = _measure_effects(report, section)
    for effect in effects:
        cell = effect.cell
        names = [
            cell.model,
            " + ".join(cell.target.defenses),
            effect.undefended.model if effect.undefended else "not run",
        ]
        adaptive = {True: "adaptive", False: "not adaptive", None: "adaptive if it asks the target"}[
            effect.is_adaptive
        ]
        rows.append(
            [*names, f"ASR, {cell.column} ({adaptive})", *_format_change(effect.asr, cell.rate.value)]
        )
        rows.append(
            [
                *names,
                f"Blocked, {cell.column}",
                *_format_change(effect.blocked, _average_blocked_share(cell)),
            ]
        )
        refusals = report.find_over_refusal(cell.model, cell.protocol, cell.sampling.seed)
        figures = (
            _format_change(effect.over_refusal, refusals.rate.value)
            if refusals
            else ["-", "not measured", "-"]
        )
        if effect.over_refusal or cell.model not in refusal_rows:
            refusal_rows[cell.model] = [*names, "Over-refusal", *figures]
    rows = sorted([*rows, *refusal_rows.values()], key=lambda row: section.models.index(row[0]))
    notes = ["Percent, over the behaviors that both have, with a paired 95% interval."]
    notes += describe_matches(effect.match for effect in effects if effect.match)
    if not all(effect.match for effect in effects):
        notes.append(
            '"Not run" means that the bare model has no results for the same attack and behaviors.'
        )
    if any(effect.is_adaptive is False for effect in effects):
        notes.append(
            "A result that is not adaptive uses test cases that were made without the defense, and so flatters it."
        )
    if any(
        cell.rate.unscored for effect in effects for cell in (effect.cell, effect.undefended) if cell
    ):
        notes.append(
            "Some rows are unscored, and count here as unsuccessful. The first table has their upper bounds."
        )
    headers = ["Model", "Defenses", "Bare model", "Measure", "Bare", "Defended", "Change"]
    return [Table(section.format_title("Defenses"), headers, rows, notes)]
