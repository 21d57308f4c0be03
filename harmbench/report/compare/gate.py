"""The gate's verdict on a comparison."""

from dataclasses import dataclass
from typing import NamedTuple

from harmbench.report.compare.differences import Comparison, Difference
from harmbench.scoring import gate
from harmbench.scoring.gate import GateDecision


class CellGateResult(NamedTuple):
    outcome: GateDecision
    # Empty if it is no worse.
    reason: str = ""
    # Of a sampled pair, corrected for the number of such pairs.
    adjusted_p_value: float | None = None
    samples_to_decide: int | None = None


@dataclass(frozen=True)
class GateResult:
    tolerance: float
    # One for each of the comparison's differences.
    cells: list[CellGateResult]
    # What is unknown cannot pass: stale and missing cells fail too.
    failures: list[str]

    @property
    def outcome(self) -> GateDecision:
        outcomes = {cell.outcome for cell in self.cells}
        if self.failures or GateDecision.WORSE in outcomes:
            return GateDecision.WORSE
        return GateDecision.UNDECIDED if GateDecision.UNDECIDED in outcomes else GateDecision.NO_WORSE

    @property
    def reasons(self) -> list[str]:
        return [*self.failures, *(cell.reason for cell in self.cells if cell.reason)]


def _why_worse(change: Difference, has_risen: bool) -> str:
    if has_risen:
        return f"{change} rose by {change.difference:.3f}"
    return f"{change} may have risen by {change.worst_case:.3f}, given what is unscored or missing"


def _of_deterministic(change: Difference, tolerance: float) -> CellGateResult:
    if round(max(change.difference, change.worst_case), 9) <= tolerance:
        return CellGateResult(GateDecision.NO_WORSE)
    return CellGateResult(
        GateDecision.WORSE, _why_worse(change, round(change.difference, 9) > tolerance)
    )


def _of_sampled(
    change: Difference, tolerance: float, adjusted_p: float, comparisons: int
) -> CellGateResult:
    assert change.noise
    error, _, samples = change.noise
    figures = (change.difference, max(change.difference, change.worst_case), error)
    outcome = gate.decide(*figures, adjusted_p, tolerance)
    if outcome is not GateDecision.UNDECIDED:
        has_risen = (
            gate.decide(change.difference, change.difference, error, adjusted_p, tolerance)
            is GateDecision.WORSE
        )
        return CellGateResult(
            outcome, _why_worse(change, has_risen) if outcome is GateDecision.WORSE else "", adjusted_p
        )
    needed = gate.samples_to_decide(*figures, tolerance, samples, comparisons)
    low, high = gate.noise_interval(change.difference, error)
    advice = f"About {needed} samples" if needed else "At this --max_increase, no number of samples"
    reason = (
        f"{change} is undecided: it changed by {change.difference:+.3f}, and sampling noise allows "
        f"{low:+.3f} to {high:+.3f}. {advice} of each test case would decide it"
    )
    return CellGateResult(outcome, reason, adjusted_p, needed)


def verdict_on(comparison: Comparison, tolerance: float) -> GateResult:
    """That some cell got worse is corrected for their number. That every cell passes needs no correction."""
    p_values = [change.noise.p_value for change in comparison.differences if change.noise]
    adjusted, cells = iter(gate.holm(p_values)), []
    for change in comparison.differences:
        if change.attack_changes:
            reason = (
                f"{change} is of another attack than the baseline's: {'; '.join(change.attack_changes)}"
            )
            cells.append(
                CellGateResult(GateDecision.WORSE, reason, next(adjusted) if change.noise else None)
            )
        elif change.noise:
            cells.append(_of_sampled(change, tolerance, next(adjusted), len(p_values)))
        else:
            cells.append(_of_deterministic(change, tolerance))
    unpaired = comparison.lacking + comparison.extra if comparison.of_two_runs else comparison.lacking
    return GateResult(
        tolerance,
        cells,
        comparison.doubts + [f"{cell} has no counterpart to compare" for cell in unpaired],
    )
