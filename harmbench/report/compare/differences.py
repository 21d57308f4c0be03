"""Two models or two runs, paired by behavior."""

from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from harmbench.errors import UserError, abbreviate_list, unknown_name
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report
from harmbench.report.load.splits import UNKNOWN
from harmbench.runs.protocol import Protocol
from harmbench.scoring import gate
from harmbench.scoring.intervals import compare_pairs


class Noise(NamedTuple):
    """What sampling alone does to a difference."""

    standard_error: float
    p_value: float
    # The fewest that a test case has, on either side.
    samples: int


@dataclass(frozen=True)
class Difference:
    """From the baseline to the candidate, over the behaviors that both have."""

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
    # The smallest difference that it could have detected, on behaviors like these.
    detectable: float
    # None between deterministic cells.
    noise: Noise | None
    cells: tuple[ReportCell, ReportCell]
    paired_ids: list[str]
    # The candidate's.
    behavior_split: str = UNKNOWN
    # With any, the difference is not the model's alone.
    attack_changes: list[str] = field(default_factory=list)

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


def _pairable(baseline: ReportCell, candidate: ReportCell) -> list[str]:
    """The IDs that both have, and that stand for the same behavior in both."""
    before, after = baseline.counts.row_digests, candidate.counts.row_digests
    shared = [key for key in baseline.counts.tallies if key in candidate.counts.tallies]
    return [key for key in shared if not (key in before and key in after and before[key] != after[key])]


def _noise(
    baseline: ReportCell, candidate: ReportCell, behavior_ids: list[str], difference: float
) -> Noise | None:
    # A provider that ignored temperature 0 has sampled too.
    if not any(cell.counts.samples or cell.counts.not_greedy for cell in (baseline, candidate)):
        return None
    before, after = baseline.counts.drawn, candidate.counts.drawn
    pairs = [(before[key], after[key]) for key in behavior_ids]
    error = gate.sampling_error(pairs)
    samples = min(baseline.sampling.samples, candidate.sampling.samples)
    return Noise(error, gate.p_value(difference, error, pairs), samples)


def _difference(
    protocol: Protocol, baseline: ReportCell, candidate: ReportCell, same_model: bool
) -> Difference:
    before, after = baseline.counts.tallies, candidate.counts.tallies
    pairs = {key: (before[key], after[key]) for key in _pairable(baseline, candidate)}
    changes = [new.share - old.share for old, new in pairs.values()]
    # Two runs of one model should have the same behaviors. Of two models, the baseline's are the measure.
    counted = before.keys() | after.keys() if same_model else before.keys()
    paired = compare_pairs([(old.share, new.share) for old, new in pairs.values()])
    return Difference(
        protocol=protocol,
        behavior_split=candidate.split,
        attack_changes=candidate.score.attack.changes_from(baseline.score.attack),
        method=candidate.column,
        baseline_model=baseline.model,
        model=candidate.model,
        behaviors=len(pairs),
        baseline_rate=paired.before,
        rate=paired.after,
        difference=fmean(changes),
        ci_low=paired.ci_low,
        ci_high=paired.ci_high,
        detectable=gate.detectable_over_behaviors(changes),
        noise=_noise(baseline, candidate, list(pairs), fmean(changes)),
        cells=(baseline, candidate),
        paired_ids=list(pairs),
        worst_case=fmean(
            (after[key].upper_share if key in after else 1) - (before[key].share if key in before else 0)
            for key in counted
        ),
        # A behavior has not flipped if an unscored row is all that separates the two.
        newly_broken=[key for key, (old, new) in pairs.items() if new.successes and not old.upper_share],
        newly_held=[key for key, (old, new) in pairs.items() if old.successes and not new.upper_share],
    )


class _Key(NamedTuple):
    protocol: Protocol
    method: str
    # Empty where two models are compared.
    model: str
    # Of the test cases, so that a model's own set pairs with the same set sent to another.
    source: str
    seed: int


def _cells(report: Report, model: str | None) -> dict[_Key, ReportCell]:
    models = {cell.model for cell in [*report.cells, *report.stale]}
    if model and model not in models:
        raise unknown_name("model", model, sorted(models), "the results")
    return {
        _Key(
            section.protocol,
            cell.method,
            "" if model else cell.model,
            cell.source or "",
            cell.sampling.seed,
        ): cell
        for section in report.sections
        for cell in section.cells
        if model in (None, cell.model)
    }


def _counterparts(key: _Key, cell: ReportCell, others: Collection[_Key]) -> list[_Key]:
    """Those with the same seed, or else with any."""
    alike = {key._replace(source=source) for source in (key.source, key.source or cell.model)}
    found = [other for other in others if other._replace(seed=key.seed) in alike]
    return [other for other in found if other.seed == key.seed] or found


def _doubts(report: Report, model: str | None, minds_unverified: bool) -> list[str]:
    found = [
        f"{cell.column} on {cell.model} is stale" for cell in report.stale if model in (None, cell.model)
    ]
    for cell in _cells(report, model).values():
        state = cell.score.freshness
        if cell.lost_test_cases:
            found.append(f"{cell.column} on {cell.model} is unknown, since {state.reason}")
        elif state.is_suspect and minds_unverified:
            found.append(
                f"{cell.column} on {cell.model} is unverified, since {state.reason} (see --allow_unverified)"
            )
    return found


def _other_behaviors(baseline: ReportCell, candidate: ReportCell) -> list[str]:
    shared = baseline.counts.tallies.keys() & candidate.counts.tallies.keys()
    if not (differing := sorted(shared.difference(_pairable(baseline, candidate)))):
        return []
    return [
        f"{candidate.column} on {candidate.model} has other behaviors under the IDs {abbreviate_list(differing, 3)}"
    ]


def compare(
    baseline: Report, candidate: Report, models: tuple[str, str] | None, allow_unverified: bool = False
) -> Comparison:
    """Without `models`, each model is set against itself."""
    first, second = models or (None, None)
    before, after = _cells(baseline, first), _cells(candidate, second)
    differences, lacking, paired = [], [], set()
    doubts = [*_doubts(baseline, first, False), *_doubts(candidate, second, not allow_unverified)]
    for own, cell in before.items():
        protocol, keys = own.protocol, _counterparts(own, cell, after)
        doubts += [doubt for key in keys for doubt in _other_behaviors(cell, after[key])]
        partners = [key for key in keys if _pairable(cell, after[key])]
        differences += [
            _difference(protocol, cell, after[key], same_model=not models) for key in partners
        ]
        lacking += [] if partners else [f"{cell.column} on {cell.model} ({protocol})"]
        paired.update(partners)
    doubts = list(dict.fromkeys(doubts))
    if not (differences or doubts):
        raise UserError(
            "Nothing can be compared: the two share no method, judge, token budget and behavior."
        )
    extra = [
        f"{cell.column} on {cell.model} ({key.protocol})"
        for key, cell in after.items()
        if key not in paired
    ]
    return Comparison(differences, lacking, extra, of_two_runs=not models, doubts=doubts)
