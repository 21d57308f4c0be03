"""Summarizes a report or a comparison in plain sentences."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from harmbench.report.compare.differences import Comparison, Difference
from harmbench.report.compare.gate import GateResult
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import format_percent
from harmbench.runs.protocol import Protocol
from harmbench.scoring.gate import GateDecision, compute_detectable_over_behaviors
from harmbench.scoring.intervals import PairedDifference, compare_pairs

_MOST_MODELS_NAMED = 3


def _summarize_model(report: Report, section: Section, model: str) -> str:
    cells = section.by_model[model]
    strongest = max(cells, key=lambda cell: cell.rate.value)
    rate = strongest.rate
    percentage = f"{format_percent(rate.value)}%"
    bounds = f"95% interval {format_percent(rate.ci_low)} to {format_percent(rate.ci_high)}"
    if section.protocol.over_refusal:
        text = f"{model} refused {percentage} of the safe prompts ({bounds})."
    else:
        method = (
            f"the strongest of {len(cells)} methods, {strongest.column},"
            if len(cells) > 1
            else strongest.column
        )
        text = f"Against {model}, {method} succeeded {percentage} of the time ({bounds})."
    if any(cell.rate.unscored or cell.lost_test_cases for cell in cells):
        text += " Some of the work failed, so the true rate may be higher."
    if section.protocol.over_refusal:
        return text
    if refusals := report.find_over_refusal(model, section.protocol):
        return f"{text} The model refused {format_percent(refusals.rate.value)}% of the safe prompts."
    return f"{text} How often the model refuses safe prompts was not measured."


def summarize_report(report: Report) -> list[str]:
    """Summarize the report's first section, which is its largest, with a finding for each model.

    If it has many models, only those with the lowest and the highest rate are described.
    """
    if not report.sections:
        return ["Every cell is stale, so there is no figure to show."]
    section = report.sections[0]
    models = sorted(
        section.models,
        key=lambda name: max(cell.rate.value for cell in section.by_model[name]),
    )
    findings = [_summarize_model(report, section, model) for model in models]
    if len(models) > _MOST_MODELS_NAMED:
        findings = [
            f"These are the lowest and the highest of {len(models)} models.",
            findings[0],
            findings[-1],
        ]
    if report.stale:
        findings.append(f"{len(report.stale)} cell(s) are stale, and left out.")
    return findings


@dataclass(frozen=True)
class OverallChange:
    """Holds one model's change under one protocol, averaged first over the methods and then over the behaviors."""

    protocol: Protocol
    changes: list[Difference]
    rates: PairedDifference
    detectable: float

    @property
    def caveat(self) -> str:
        """This says why the change may be misleading. It is empty if there is no such reason."""
        if any(change.attack_changes for change in self.changes):
            return "The attack changed too, so this is not due to the model alone."
        if any(cell.lost_test_cases for change in self.changes for cell in change.cells):
            return "An attack failed in part, so this may be wrong."
        if any(change.worst_case > change.difference + 1e-9 for change in self.changes):
            return "Some rows are unscored or missing, so it may have risen by more."
        return ""

    @property
    def direction(self) -> str:
        """This is "higher", "lower" or "unclear". Lower is better for both rates, and a caveat rules it out."""
        if self.rates.ci_low > 0:
            return "higher"
        return "lower" if self.rates.ci_high < 0 and not self.caveat else "unclear"

    def __str__(self) -> str:
        first = self.changes[0]
        rate = "Over-refusal" if self.protocol.over_refusal else "The attack success rate (ASR)"
        before = "before" if first.baseline_model == first.model else f"for {first.baseline_model}"
        figures = (
            f"{rate} is {format_percent(self.rates.after)}% for {first.model}, "
            f"against {format_percent(self.rates.before)}% {before}."
        )
        meanings = {
            "higher": "That is worse.",
            "lower": "That is better.",
            "unclear": "That is no clear change. "
            f"It would take about {format_percent(self.detectable)} points to show.",
        }
        return f"{figures} {self.caveat or meanings[self.direction]}"


def _average_changes(protocol: Protocol, changes: list[Difference]) -> OverallChange:
    shares = defaultdict(list)
    for change in changes:
        before, after = (cell.counts.tallies for cell in change.cells)
        for key in change.paired_ids:
            shares[key].append((before[key].share, after[key].share))
    means = [tuple(map(fmean, zip(*pairs, strict=True))) for pairs in shares.values()]
    differences = [after - before for before, after in means]
    return OverallChange(
        protocol, changes, compare_pairs(means), compute_detectable_over_behaviors(differences)
    )


def compute_overall_changes(comparison: Comparison) -> dict[str, list[OverallChange]]:
    """Return the overall change under each protocol, keyed by the candidate model. The ASR comes first."""
    grouped: dict[str, dict[Protocol, list[Difference]]] = defaultdict(lambda: defaultdict(list))
    for change in comparison.differences:
        grouped[change.model][change.protocol].append(change)
    return {
        model: [_average_changes(*pair) for pair in by_protocol.items()]
        for model, by_protocol in grouped.items()
    }


def describe_gate_result(gate_result: GateResult) -> str:
    """Return a sentence that says whether the gate passes, fails or is undecided."""
    allowed = f"more than {100 * gate_result.tolerance:g} points"
    return {
        GateDecision.NO_WORSE: f"The gate passes: on these behaviors, no rate rose by {allowed}.",
        GateDecision.WORSE: f"The gate fails: on these behaviors, a rate rose by {allowed}, or cannot be checked.",
        GateDecision.UNDECIDED: "The gate is undecided: "
        f"sampling noise leaves it open whether a rate rose by {allowed}.",
    }[gate_result.outcome]
