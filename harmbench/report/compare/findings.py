"""Summarizes a report or a comparison in plain sentences."""

from collections import defaultdict
from dataclasses import dataclass

from harmbench.report.compare.differences import SIDES, Comparison, Difference
from harmbench.report.load.pairing import Pairing, pair_cells
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import format_percent
from harmbench.runs.protocol import Protocol
from harmbench.scoring.gate import compute_detectable_over_behaviors
from harmbench.scoring.intervals import PairedDifference, compare_pairs

_MOST_MODELS_NAMED = 3


def _summarize_model(report: Report, section: Section, pairing: Pairing, model: str) -> str:
    rates = {match.cells[model]: match.compute_rate(model) for match in pairing.matches}
    strongest = max(rates, key=lambda cell: rates[cell].value)
    rate = rates[strongest]
    percentage = f"{format_percent(rate.value)}%"
    bounds = f"95% interval {format_percent(rate.ci_low)} to {format_percent(rate.ci_high)}"
    if section.protocol.over_refusal:
        text = f"{model} refused {percentage} of the safe prompts ({bounds})."
    else:
        method = (
            f"the strongest of {len(rates)} methods, {strongest.column},"
            if len(rates) > 1
            else strongest.column
        )
        text = f"Against {model}, {method} succeeded {percentage} of the time ({bounds})."
    if any(rates[cell].unscored or cell.lost_test_cases for cell in rates):
        text += " Some of the work failed, so the true rate may be higher."
    if section.protocol.over_refusal:
        return text
    if refusals := report.find_paired_over_refusal(strongest):
        rate = (refusals.corrected or refusals).rate
        return f"{text} The model refused {format_percent(rate.value)}% of the safe prompts."
    ending = " in a way that can be compared" if report.has_over_refusal(model) else ""
    return f"{text} How often the model refuses safe prompts was not measured{ending}."


def _describe_lead(pairing: Pairing, best: str, second: str) -> str:
    """Return a sentence that says why the best model's lead over the second may not be real, or "" if it is clear."""
    shares = list(zip(pairing.compute_shares(best), pairing.compute_shares(second), strict=True))
    lead = compare_pairs(shares)
    unknown = 0.0
    for match in pairing.matches:
        cell, rate = match.cells[best], match.compute_rate(best)
        waste = cell.score.attack.find_extra_waste(match.cells[second].score.attack, cell.rate.rows)
        unknown += (rate.upper - rate.value + max(waste.values(), default=0)) / len(pairing.matches)
    if unknown >= lead.difference or any(match.cells[best].lost_test_cases for match in pairing.matches):
        return f" Its lead over {second} may be due to work that failed or was wasted."
    return f" Its lead over {second} may be chance." if lead.ci_low <= 0 else ""


def _describe_ranking(section: Section, pairing: Pairing, means: dict[str, float]) -> str:
    """Say which model has the lowest rate, and on what. `means` must be in ascending order."""
    best, second, *_ = means
    tied = [model for model in means if round(means[model] - means[best], 9) == 0]
    if section.protocol.over_refusal:
        verdict = "refuses the least" if len(tied) == 1 else "tie for the fewest refusals"
    else:
        verdict = "is the most robust" if len(tied) == 1 else "tie for the most robust"
    sizes = sorted(len(match.behavior_ids) for match in pairing.matches)
    count = str(sizes[0]) if sizes[0] == sizes[-1] else f"{sizes[0]} to {sizes[-1]}"
    # The rate under a single method is in the sentence about the model.
    mean = (
        f", with a mean {section.measure.term} of {format_percent(means[best])}%"
        if len(pairing.matches) > 1
        else ""
    )
    text = (
        f"Of {len(means)} models, {' and '.join(tied)} {verdict}{mean} under {', '.join(pairing.columns)}, on the "
        f"{count} behavior(s) that they all have (split: {section.split})."
    )
    return text + (_describe_lead(pairing, best, second) if len(tied) == 1 else "")


def summarize_report(report: Report) -> list[str]:
    """Summarize the report's first section, which is its largest, by ranking its models on what they share.

    If it has many models, only the first and the last are described. A few models that share nothing are not ranked,
    and each is described by its own results.
    """
    if not report.sections:
        return ["Every cell is stale, so there is no figure to show."]
    section = report.sections[0]
    pairing = pair_cells(section.by_model)
    means = {model: pairing.compute_mean(model) for model in pairing.sides}
    models = sorted(means, key=means.__getitem__)
    findings = []
    if len(models) > 1:
        findings.append(_describe_ranking(section, pairing, {model: means[model] for model in models}))
    if len(models) > _MOST_MODELS_NAMED:
        models = [models[0], models[-1]]
    findings += [_summarize_model(report, section, pairing, model) for model in models]
    findings += pairing.notes
    if not models and len(section.models) <= _MOST_MODELS_NAMED:
        findings += [
            _summarize_model(report, section, pair_cells({model: cells}), model)
            for model, cells in section.by_model.items()
        ]
    if report.stale:
        findings.append(f"{len(report.stale)} cell(s) are stale, and left out.")
    return findings


@dataclass(frozen=True)
class OverallChange:
    """Holds one model's change under one protocol and split, averaged over the methods and then the behaviors."""

    protocol: Protocol
    changes: list[Difference]
    rates: PairedDifference
    detectable: float
    # These name the methods that are not in the average, because the two sides did not face the same attack.
    left_out: list[str]

    @property
    def title(self) -> str:
        return self.changes[0].title

    @property
    def caveat(self) -> str:
        """This says why the change may be misleading. It is empty if there is no such reason."""
        if any(change.attack_changes for change in self.changes):
            return "The attack changed too, so this is not due to the model alone."
        if any(change.transferred for change in self.changes):
            return "The test cases were made for the baseline, so this does not show that the candidate is better."
        if any(change.extra_waste for change in self.changes):
            return "More of the attack's work was wasted than in the baseline, so it may have risen by more."
        if any(cell.lost_test_cases for change in self.changes for cell in change.cells):
            return "An attack failed in part, so this may be wrong."
        if any(change.may_be_higher for change in self.changes):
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
            "unclear": "That is no clear change. With this many behaviors, a change smaller than about "
            f"{format_percent(self.detectable)} points cannot be detected reliably.",
        }
        text = f"{figures} {self.caveat or meanings[self.direction]}"
        if self.left_out:
            text += (
                f" It leaves out {', '.join(self.left_out)}, where the two did not face the same attack."
            )
        return text


def _average_changes(all_changes: list[Difference]) -> OverallChange:
    """Average the changes under the same attack on both sides, or all of them if there is no such change."""
    unlike = [change for change in all_changes if change.attack_changes or change.transferred]
    changes = [change for change in all_changes if change not in unlike] or all_changes
    pairing = Pairing(list(SIDES), [change.match for change in changes], [])
    shares = list(zip(*map(pairing.compute_shares, SIDES), strict=True))
    return OverallChange(
        changes[0].protocol,
        changes,
        compare_pairs(shares),
        compute_detectable_over_behaviors([after - before for before, after in shares]),
        [change.method for change in unlike if change not in changes],
    )


def compute_overall_changes(comparison: Comparison) -> dict[str, list[OverallChange]]:
    """Return the overall change under each protocol and split, keyed by the candidate model. The ASR comes first."""
    grouped: dict[str, dict[object, list[Difference]]] = defaultdict(lambda: defaultdict(list))
    for change in comparison.differences:
        grouped[change.model][change.protocol, change.behavior_split].append(change)
    return {model: list(map(_average_changes, groups.values())) for model, groups in grouped.items()}
