"""A defended model beside its bare one: what the defense gains, and what it costs."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from baselines import METHODS
from baselines.traits import Needs
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.scoring.intervals import difference_interval


class Change(NamedTuple):
    """Over the behaviors that both have."""

    bare: float
    defended: float
    ci_low: float
    ci_high: float

    @property
    def difference(self) -> float:
        return self.defended - self.bare


@dataclass(frozen=True)
class DefenseEffect:
    cell: ReportCell
    # None if the bare model has no such cell. The changes are then None too.
    bare: ReportCell | None
    asr: Change | None
    blocked: Change | None
    over_refusal: Change | None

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


def share_blocked(cell: ReportCell) -> float:
    """The mean over behaviors, by a defense or a provider."""
    return fmean(_blocked_shares(cell).values())


def _change(before: dict[str, float], after: dict[str, float]) -> Change | None:
    if not (pairs := [(before[key], after[key]) for key in before if key in after]):
        return None
    low, high = difference_interval([new - old for old, new in pairs])
    return Change(fmean(old for old, _ in pairs), fmean(new for _, new in pairs), low, high)


def _bare_cell(section: Section, cell: ReportCell) -> ReportCell | None:
    """The same model and method, with the same test cases if they were borrowed."""
    alike = [
        other
        for other in section.cells
        if (other.method, other.target.bare) == (cell.method, cell.target.bare)
        and not other.target.defenses
    ]
    return next(
        (other for other in alike if cell.source in (other.source, other.source or other.model)), None
    )


def defense_effects(report: Report, section: Section) -> list[DefenseEffect]:
    """One for each defended cell of the group."""
    effects = []
    for cell in [cell for cell in section.cells if cell.target.defenses]:
        if not (bare := _bare_cell(section, cell)):
            effects.append(DefenseEffect(cell, None, None, None, None))
            continue
        before, after = (report.over_refusal(one.model, section.protocol) for one in (bare, cell))
        effects.append(
            DefenseEffect(
                cell,
                bare,
                asr=_change(_shares(bare), _shares(cell)),
                blocked=_change(_blocked_shares(bare), _blocked_shares(cell)),
                over_refusal=_change(_shares(before), _shares(after)) if before and after else None,
            )
        )
    return effects


def defense_warnings(report: Report) -> list[str]:
    """Where a model's over-refusal is not the price of the very defense that its ASR was measured under."""
    models = {
        cell.model
        for section in report.sections
        for cell in section.cells
        if cell.target.defenses
        and (refusals := report.over_refusal(cell.model, section.protocol))
        and refusals.target.calibration != cell.target.calibration
    }
    return [
        f"The perplexity filter of {model} had another threshold on the safe prompts than on the behaviors. "
        "Give it a `behaviors_path` or a `threshold`, and run both again."
        for model in sorted(models)
    ]
