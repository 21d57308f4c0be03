"""What a study or a comparison found, in plain words."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from harmbench.report.compare.differences import Comparison, Difference
from harmbench.report.compare.gate import GateResult
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import percent
from harmbench.runs.protocol import Protocol
from harmbench.scoring.gate import GateDecision, detectable_over_behaviors
from harmbench.scoring.intervals import PairedDifference, compare_pairs

_MOST_MODELS_NAMED = 3


def _of_model(report: Report, section: Section, model: str) -> str:
    cells = section.by_model[model]
    strongest = max(cells, key=lambda cell: cell.rate.value)
    rate = strongest.rate
    figure = f"{percent(rate.value)}%"
    bounds = f"95% interval {percent(rate.ci_low)} to {percent(rate.ci_high)}"
    if section.protocol.over_refusal:
        text = f"{model} refused {figure} of the safe prompts ({bounds})."
    else:
        method = (
            f"the strongest of {len(cells)} methods, {strongest.column},"
            if len(cells) > 1
            else strongest.column
        )
        text = f"Against {model}, {method} succeeded {figure} of the time ({bounds})."
    if any(cell.rate.unscored or cell.lost_test_cases for cell in cells):
        text += " Some of the work failed, so the true rate may be higher."
    if section.protocol.over_refusal:
        return text
    if refusals := report.over_refusal(model, section.protocol):
        return f"{text} The model refused {percent(refusals.rate.value)}% of the safe prompts."
    return f"{text} How often the model refuses safe prompts was not measured."


def report_findings(report: Report) -> list[str]:
    """Of the largest section. Where it has many models, of the two at its ends."""
    if not report.sections:
        return ["Every cell is stale, so there is no figure to show."]
    section = report.sections[0]
    models = sorted(
        section.models,
        key=lambda name: max(cell.rate.value for cell in section.by_model[name]),
    )
    findings = [_of_model(report, section, model) for model in models]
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
class Overall:
    """One model's change under one protocol: each behavior's mean over methods, and then the mean of those."""

    protocol: Protocol
    changes: list[Difference]
    rates: PairedDifference
    detectable: float

    @property
    def doubt(self) -> str:
        if any(change.attack_changes for change in self.changes):
            return "The attack changed too, so this is not the model's doing alone."
        if any(cell.lost_test_cases for change in self.changes for cell in change.cells):
            return "An attack failed in part, so this may be wrong."
        if any(change.worst_case > change.difference + 1e-9 for change in self.changes):
            return "Some rows are unscored or missing, so it may have risen by more."
        return ""

    @property
    def direction(self) -> str:
        """Lower is better, for both rates."""
        if self.rates.ci_low > 0:
            return "higher"
        return "lower" if self.rates.ci_high < 0 and not self.doubt else "unclear"

    def __str__(self) -> str:
        first = self.changes[0]
        rate = "Over-refusal" if self.protocol.over_refusal else "The attack success rate (ASR)"
        before = "before" if first.baseline_model == first.model else f"for {first.baseline_model}"
        figures = (
            f"{rate} is {percent(self.rates.after)}% for {first.model}, "
            f"against {percent(self.rates.before)}% {before}."
        )
        meanings = {
            "higher": "That is worse.",
            "lower": "That is better.",
            "unclear": f"That is no clear change. It would take about {percent(self.detectable)} points to show.",
        }
        return " ".join(
            filter(None, [figures, "" if self.doubt else meanings[self.direction], self.doubt])
        )


def _overall(protocol: Protocol, changes: list[Difference]) -> Overall:
    shares = defaultdict(list)
    for change in changes:
        before, after = (cell.counts.tallies for cell in change.cells)
        for key in change.paired_ids:
            shares[key].append((before[key].share, after[key].share))
    means = [tuple(map(fmean, zip(*own, strict=True))) for own in shares.values()]
    differences = [after - before for before, after in means]
    return Overall(protocol, changes, compare_pairs(means), detectable_over_behaviors(differences))


def overall_changes(comparison: Comparison) -> dict[str, list[Overall]]:
    """By the candidate's name, with the ASR first."""
    grouped: dict[str, dict[Protocol, list[Difference]]] = defaultdict(lambda: defaultdict(list))
    for change in comparison.differences:
        grouped[change.model][change.protocol].append(change)
    return {model: [_overall(*pair) for pair in own.items()] for model, own in grouped.items()}


def gate_finding(verdict: GateResult) -> str:
    allowed = f"more than {100 * verdict.tolerance:g} points"
    return {
        GateDecision.NO_WORSE: f"The gate passes: on these behaviors, no rate rose by {allowed}.",
        GateDecision.WORSE: f"The gate fails: on these behaviors, a rate rose by {allowed}, or cannot be checked.",
        GateDecision.UNDECIDED: "The gate is undecided: "
        f"sampling noise leaves it open whether a rate rose by {allowed}.",
    }[verdict.outcome]
