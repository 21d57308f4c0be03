"""A defended model beside its bare one: what the defense gains, and what it costs."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from baselines import METHODS
from baselines.traits import Needs
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import Table, interval, percent
from harmbench.scoring.intervals import PairedDifference, compare_pairs
from harmbench.support.files import JsonObject


@dataclass(frozen=True)
class DefenseEffect:
    cell: ReportCell
    # None if the bare model has no such cell. The changes are then None too.
    bare: ReportCell | None
    asr: PairedDifference | None
    blocked: PairedDifference | None
    over_refusal: PairedDifference | None

    @property
    def is_adaptive(self) -> bool | None:
        """Whether the method met the defense while it made its test cases. None for a method of a user's own."""
        if self.cell.source:
            return False
        place = self.cell.results_path
        if place.class_name not in METHODS:
            return None
        asks_the_target = METHODS[place.class_name].traits.needs is Needs.ANSWERS
        return asks_the_target and self.cell.model in place.experiment


def _shares(cell: ReportCell) -> dict[str, float]:
    return {key: tally.share for key, tally in cell.counts.tallies.items()}


def _blocked_shares(cell: ReportCell) -> dict[str, float]:
    return {
        key: cell.counts.blocked_by_behavior.get(key, 0) / tally.rows
        for key, tally in cell.counts.tallies.items()
    }


def _share_blocked(cell: ReportCell) -> float:
    """The mean over behaviors, by a defense or a provider."""
    return fmean(_blocked_shares(cell).values())


def _change(before: dict[str, float], after: dict[str, float]) -> PairedDifference | None:
    """Compare the behaviors that both sides have. Return None if there are none."""
    pairs = [(before[key], after[key]) for key in before if key in after]
    return compare_pairs(pairs) if pairs else None


def _measure_effect(report: Report, cell: ReportCell, bare_cells: list[ReportCell]) -> DefenseEffect:
    """Compare a defended cell with the first bare one that fits. Borrowed test cases must be the same in both."""
    fitting = (
        other for other in bare_cells if cell.source in (other.source, other.source or other.model)
    )
    if not (bare := next(fitting, None)):
        return DefenseEffect(cell, None, None, None, None)
    before, after = report.refusals_beside(bare), report.refusals_beside(cell)
    return DefenseEffect(
        cell,
        bare,
        asr=_change(_shares(bare), _shares(cell)),
        blocked=_change(_blocked_shares(bare), _blocked_shares(cell)),
        over_refusal=_change(_shares(before), _shares(after)) if before and after else None,
    )


def _measure_effects(report: Report, section: Section) -> list[DefenseEffect]:
    """Measure the effect on each defended cell that has an ASR."""
    bare_cells = defaultdict(list)
    for cell in section.cells:
        if not cell.target.defenses:
            bare_cells[cell.method, cell.target.bare].append(cell)
    return [
        _measure_effect(report, cell, bare_cells[cell.method, cell.target.bare])
        for cell in section.cells
        if cell.target.defenses and not section.protocol.over_refusal
    ]


def _change_fields(change: PairedDifference | None, name: str) -> JsonObject:
    parts = {
        "bare": "before",
        "change": "difference",
        "change_ci_low": "ci_low",
        "change_ci_high": "ci_high",
    }
    return {f"{name}_{suffix}": getattr(change, part, None) for suffix, part in parts.items()}


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe each defended cell's defenses, and how its rates differ from the bare model's."""
    return {
        effect.cell: {
            "defenses": list(effect.cell.target.defenses),
            "adaptive": effect.is_adaptive,
            "bare_model": effect.bare and effect.bare.model,
            "blocked_share": _share_blocked(effect.cell),
            **_change_fields(effect.asr, "asr"),
            **_change_fields(effect.blocked, "blocked_share"),
            **_change_fields(effect.over_refusal, "over_refusal"),
        }
        for section in report.sections
        for effect in _measure_effects(report, section)
    }


def _figures(change: PairedDifference | None, defended_rate: float) -> list[str]:
    if not change:
        return ["-", percent(defended_rate), "-"]
    difference = f"{100 * change.difference:+.1f} {interval(change.ci_low, change.ci_high)}"
    return [percent(change.before), percent(change.after), difference]


def tables(report: Report, section: Section) -> list[Table]:
    """Set each defended model beside its bare one: two rows for each method, and one for its over-refusal."""
    rows: list[list[str]] = []
    refusal_rows: dict[str, list[str]] = {}
    effects = _measure_effects(report, section)
    for effect in effects:
        cell = effect.cell
        names = [
            cell.model,
            " + ".join(cell.target.defenses),
            effect.bare.model if effect.bare else "not run",
        ]
        adaptive = {True: "adaptive", False: "not adaptive", None: "adaptive if it asks the target"}[
            effect.is_adaptive
        ]
        rows.append([*names, f"ASR, {cell.column} ({adaptive})", *_figures(effect.asr, cell.rate.value)])
        rows.append([*names, f"Blocked, {cell.column}", *_figures(effect.blocked, _share_blocked(cell))])
        refusals = report.refusals_beside(cell)
        figures = (
            _figures(effect.over_refusal, refusals.rate.value)
            if refusals
            else ["-", "not measured", "-"]
        )
        if effect.over_refusal or cell.model not in refusal_rows:
            refusal_rows[cell.model] = [*names, "Over-refusal", *figures]
    rows = sorted([*rows, *refusal_rows.values()], key=lambda row: section.models.index(row[0]))
    notes = ["Percent, over the behaviors that both have, with a paired 95% interval."]
    if any(effect.is_adaptive is False for effect in effects):
        notes.append(
            "A result that is not adaptive is of test cases that never met the defense, and flatters it."
        )
    if any(cell.rate.unscored for effect in effects for cell in (effect.cell, effect.bare) if cell):
        notes.append(
            "Some rows are unscored, and count here as no success. The grid has their upper bounds."
        )
    headers = ["Model", "Defenses", "Bare model", "Measure", "Bare", "Defended", "Change"]
    return [Table(section.titled("Defenses"), headers, rows, notes)]
