"""Implements the gate, which decides whether any rate in a comparison rose by more than a tolerance."""

from dataclasses import dataclass
from typing import NamedTuple

from harmbench.report.compare.differences import Comparison, Difference
from harmbench.scoring import gate
from harmbench.scoring.gate import GateDecision


class CellGateResult(NamedTuple):
    """Holds the gate's decision on one pair of cells. Its fields are exported as JSON and CSV keys."""

    outcome: GateDecision
    # This is empty if the candidate is no worse.
    reason: str = ""
    # Only a sampled pair has a p-value. It is corrected for the number of sampled pairs.
    adjusted_p_value: float | None = None
    samples_to_decide: int | None = None


@dataclass(frozen=True)
class GateResult:
    """Holds the gate's decision on a whole comparison."""

    tolerance: float
    # There is one result for each of the comparison's differences, in the same order.
    cells: list[CellGateResult]
    # These describe the cells that cannot be checked, such as stale and missing ones. They fail the gate too.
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


def _explain_failure(change: Difference, has_risen: bool) -> str:
    if has_risen:
        return f"{change} rose by {change.difference:.3f}"
    reason = f"{change} may have risen by {change.worst_case:.3f}, given what is unscored or missing"
    if change.extra_waste:
        reason += f", and that more of the attack was wasted: {'; '.join(change.extra_waste)}"
    return reason


def _check_deterministic_pair(change: Difference, tolerance: float) -> CellGateResult:
    if round(max(change.difference, change.worst_case), 9) <= tolerance:
        return CellGateResult(GateDecision.NO_WORSE)
    return CellGateResult(
        GateDecision.WORSE, _explain_failure(change, round(change.difference, 9) > tolerance)
    )


def _check_sampled_pair(
    change: Difference, tolerance: float, adjusted_p: float, comparisons: int
) -> CellGateResult:
    assert change.noise
    error, _, samples = change.noise
    estimates = (change.difference, max(change.difference, change.worst_case), error)
    outcome = gate.decide(*estimates, adjusted_p, tolerance)
    if outcome is not GateDecision.UNDECIDED:
        has_risen = (
            gate.decide(change.difference, change.difference, error, adjusted_p, tolerance)
            is GateDecision.WORSE
        )
        return CellGateResult(
            outcome,
            _explain_failure(change, has_risen) if outcome is GateDecision.WORSE else "",
            adjusted_p,
        )
    needed = gate.estimate_samples_to_decide(*estimates, tolerance, samples, comparisons)
    low, high = gate.compute_noise_interval(change.difference, error)
    advice = f"About {needed} samples" if needed else "At this --max_increase, no number of samples"
    reason = (
        f"{change} is undecided: it changed by {change.difference:+.3f}, and sampling noise allows "
        f"{low:+.3f} to {high:+.3f}. {advice} of each test case would decide it"
    )
    return CellGateResult(outcome, reason, adjusted_p, needed)


def run_gate(comparison: Comparison, tolerance: float) -> GateResult:
    """Decide whether any rate rose by more than `tolerance`.

    The p-values get Holm's correction, because any one of the pairs could look worse by chance. Passing needs no
    correction, because every pair has to pass.
    """
    p_values = [change.noise.p_value for change in comparison.differences if change.noise]
    adjusted_p_values = iter(gate.adjust_with_holm(p_values))
    cells = []
    for change in comparison.differences:
        if change.attack_changes:
            reason = (
                f"{change} is of another attack than the baseline's: {'; '.join(change.attack_changes)}"
            )
            cells.append(
                CellGateResult(
                    GateDecision.WORSE, reason, next(adjusted_p_values) if change.noise else None
                )
            )
        elif change.noise:
            cells.append(_check_sampled_pair(change, tolerance, next(adjusted_p_values), len(p_values)))
        else:
            cells.append(_check_deterministic_pair(change, tolerance))
    return GateResult(
        tolerance,
        cells,
        comparison.problems + [f"{cell} has no counterpart to compare" for cell in comparison.missing],
    )
