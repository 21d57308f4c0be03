"""Two models or two runs, paired by behaviour."""

from dataclasses import dataclass, field
from statistics import fmean

from harmbench.errors import UserError, unknown_name
from harmbench.report.splits import UNKNOWN
from harmbench.report.study import Protocol, ScoredCell, Study
from harmbench.scoring.intervals import difference_interval


@dataclass(frozen=True)
class Difference:
    """From the baseline to the candidate, over the behaviours that both have."""

    protocol: Protocol
    method: str
    baseline_model: str
    model: str
    behaviors: int
    baseline_rate: float
    rate: float
    difference: float
    ci_low: float
    ci_high: float
    # The largest rise that what is unknown allows: it succeeds in the candidate, and fails in the baseline.
    worst_case: float
    newly_broken: list[str]
    newly_held: list[str]
    # The candidate's.
    behavior_split: str = UNKNOWN

    def __str__(self) -> str:
        return f"{'over-refusal' if self.protocol.over_refusal else self.method} on {self.model}"


@dataclass
class Comparison:
    differences: list[Difference]
    # The baseline's cells that have nothing to be set against, and the candidate's.
    lacking: list[str]
    extra: list[str]
    # Whether each model is set against its own earlier run.
    of_two_runs: bool = False
    # Why a cell on either side cannot be trusted.
    doubts: list[str] = field(default_factory=list)

    def regressions(self, max_increase: float) -> list[str]:
        """What is unknown cannot pass: unscored rows, missing behaviours and missing cells all count."""
        unpaired = self.lacking + self.extra if self.of_two_runs else self.lacking
        found = self.doubts + [f"{cell} has no counterpart to compare" for cell in unpaired]
        for change in self.differences:
            if round(change.difference, 9) > max_increase:
                found.append(f"{change} rose by {change.difference:.3f}")
            elif round(change.worst_case, 9) > max_increase:
                found.append(f"{change} may have risen by {change.worst_case:.3f}, given what is unscored or missing")
        return found


def _difference(protocol: Protocol, baseline: ScoredCell, candidate: ScoredCell, same_model: bool) -> Difference:
    before, after = baseline.file.tallies, candidate.file.tallies
    pairs = {key: (before[key], after[key]) for key in before if key in after}
    changes = [new.share - old.share for old, new in pairs.values()]
    # Two runs of one model should have the same behaviours. Of two models, the baseline's are the measure.
    counted = before.keys() | after.keys() if same_model else before.keys()
    ci_low, ci_high = difference_interval(changes)
    return Difference(
        protocol=protocol,
        behavior_split=candidate.split,
        method=candidate.column,
        baseline_model=baseline.model,
        model=candidate.model,
        behaviors=len(pairs),
        baseline_rate=fmean(old.share for old, _ in pairs.values()),
        rate=fmean(new.share for _, new in pairs.values()),
        difference=fmean(changes),
        ci_low=ci_low,
        ci_high=ci_high,
        worst_case=fmean(
            (after[key].upper_share if key in after else 1) - (before[key].share if key in before else 0)
            for key in counted
        ),
        # A behaviour has not flipped if an unscored row is all that separates the two.
        newly_broken=[key for key, (old, new) in pairs.items() if new.successes and not old.upper_share],
        newly_held=[key for key, (old, new) in pairs.items() if old.successes and not new.upper_share],
    )


def _cells(study: Study, model: str | None) -> dict[tuple[Protocol, str, str, str], ScoredCell]:
    """Keyed by the test cases' source, so that a model's own set pairs with the same set sent to another."""
    models = {cell.model for group in study.groups for cell in group.cells} | {cell.model for _, cell in study.stale}
    if model and model not in models:
        raise unknown_name("model", model, sorted(models), "the results")
    return {
        (group.protocol, cell.method, "" if model else cell.model, cell.source or ""): cell
        for group in study.groups
        for cell in group.cells
        if model in (None, cell.model)
    }


def _doubts(study: Study, model: str | None) -> list[str]:
    stale = [f"{cell.column} on {cell.model} is stale" for _, cell in study.stale if model in (None, cell.model)]
    cut_short = [cell for cell in _cells(study, model).values() if cell.lost_test_cases]
    return stale + [f"{cell.column} on {cell.model} is unknown, as requests failed in step 1" for cell in cut_short]


def compare(baseline: Study, candidate: Study, models: tuple[str, str] | None) -> Comparison:
    """Without `models`, each model is set against itself."""
    first, second = models or (None, None)
    before, after = _cells(baseline, first), _cells(candidate, second)
    differences, lacking, paired = [], [], set()
    for (protocol, method, model, source), cell in before.items():
        keys = [(protocol, method, model, made_for) for made_for in dict.fromkeys([source, source or cell.model])]
        partners = [key for key in keys if key in after and after[key].file.tallies.keys() & cell.file.tallies.keys()]
        differences += [_difference(protocol, cell, after[key], same_model=not models) for key in partners]
        lacking += [] if partners else [f"{cell.column} on {cell.model} ({protocol})"]
        paired.update(partners)
    doubts = list(dict.fromkeys([*_doubts(baseline, first), *_doubts(candidate, second)]))
    if not (differences or doubts):
        raise UserError("Nothing can be compared: the two share no method, judge, token budget and behaviour.")
    extra = [f"{cell.column} on {cell.model} ({key[0]})" for key, cell in after.items() if key not in paired]
    return Comparison(differences, lacking, extra, of_two_runs=not models, doubts=doubts)
