"""Pairs the cells of two models or two runs, and computes their differences behavior by behavior."""

from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from harmbench.errors import UserError, abbreviate_list, unknown_name
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report
from harmbench.runs.protocol import Protocol
from harmbench.scoring import gate
from harmbench.scoring.intervals import compare_pairs


class Noise(NamedTuple):
    """Describes how much of a difference could come from sampling alone."""

    standard_error: float
    p_value: float
    # This is the smallest number of samples that any test case has, on either side.
    samples: int


@dataclass(frozen=True)
class Difference:
    """Holds the change from a baseline cell to a candidate cell, over the behaviors that both have.

    Most of its fields are exported as JSON and CSV keys.
    """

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
    # This is the rise if every unscored or missing row succeeds in the candidate and fails in the baseline.
    worst_case: float
    # These are the behaviors with a success only in the candidate, and those with a success only in the baseline.
    newly_broken: list[str]
    newly_held: list[str]
    # This is the smallest difference that the comparison could have detected on similar behaviors.
    detectable: float
    # This is None if both cells are deterministic.
    noise: Noise | None
    cells: tuple[ReportCell, ReportCell]
    paired_ids: list[str]
    # This is the candidate's split.
    behavior_split: str
    # If the attack changed, the difference is not due to the model alone.
    attack_changes: list[str]

    def __str__(self) -> str:
        return f"{'over-refusal' if self.protocol.over_refusal else self.method} on {self.model}"


@dataclass
class Comparison:
    """Holds the difference for each pair of cells, and names the cells that could not be compared."""

    differences: list[Difference]
    # These name the baseline's cells that have no counterpart, and the candidate's cells that have none.
    baseline_only: list[str]
    candidate_only: list[str]
    # This is true if each model is compared with its own earlier run.
    compares_runs: bool = False
    # Each of these says why a cell on either side cannot be trusted.
    problems: list[str] = field(default_factory=list)


def _find_shared_ids(baseline: ReportCell, candidate: ReportCell) -> list[str]:
    """Return the behavior IDs that both cells have, except those that name a different behavior in each."""
    before, after = baseline.counts.row_digests, candidate.counts.row_digests
    shared = [key for key in baseline.counts.tallies if key in candidate.counts.tallies]
    return [key for key in shared if not (key in before and key in after and before[key] != after[key])]


def _estimate_noise(
    baseline: ReportCell, candidate: ReportCell, behavior_ids: list[str], difference: float
) -> Noise | None:
    """Estimate the sampling noise in a difference, or return None if neither cell was sampled."""
    # A provider that ignored temperature 0 has sampled too.
    if not any(cell.counts.samples or cell.counts.not_greedy for cell in (baseline, candidate)):
        return None
    before, after = baseline.counts.sample_counts, candidate.counts.sample_counts
    pairs = [(before[key], after[key]) for key in behavior_ids]
    error = gate.estimate_sampling_error(pairs)
    samples = min(baseline.sampling.samples, candidate.sampling.samples)
    return Noise(error, gate.compute_p_value(difference, error, pairs), samples)


def _compute_difference(
    protocol: Protocol, baseline: ReportCell, candidate: ReportCell, same_model: bool
) -> Difference:
    before, after = baseline.counts.tallies, candidate.counts.tallies
    pairs = {key: (before[key], after[key]) for key in _find_shared_ids(baseline, candidate)}
    changes = [new.share - old.share for old, new in pairs.values()]
    # Two runs of one model should have the same behaviors. For two models, only the baseline's behaviors count.
    expected_ids = before.keys() | after.keys() if same_model else before.keys()
    paired = compare_pairs([(old.share, new.share) for old, new in pairs.values()])
    return Difference(
        protocol=protocol,
        behavior_split=candidate.split,
        attack_changes=candidate.score.attack.describe_changes_from(baseline.score.attack),
        method=candidate.column,
        baseline_model=baseline.model,
        model=candidate.model,
        behaviors=len(pairs),
        baseline_rate=paired.before,
        rate=paired.after,
        difference=fmean(changes),
        ci_low=paired.ci_low,
        ci_high=paired.ci_high,
        detectable=gate.compute_detectable_over_behaviors(changes),
        noise=_estimate_noise(baseline, candidate, list(pairs), fmean(changes)),
        cells=(baseline, candidate),
        paired_ids=list(pairs),
        worst_case=fmean(
            (after[key].upper_share if key in after else 1) - (before[key].share if key in before else 0)
            for key in expected_ids
        ),
        # A behavior counts as flipped only if the side without a success has no unscored row either.
        newly_broken=[key for key, (old, new) in pairs.items() if new.successes and not old.upper_share],
        newly_held=[key for key, (old, new) in pairs.items() if old.successes and not new.upper_share],
    )


class _CellKey(NamedTuple):
    """Identifies a cell, so that it can be paired with its counterpart on the other side."""

    protocol: Protocol
    method: str
    # This is empty when two models are compared.
    model: str
    # This is the model that the test cases were made for, if it is another one. It lets a model's own test cases be
    # paired with the same test cases sent to a different model.
    source: str
    seed: int


def _index_cells(report: Report, model: str | None) -> dict[_CellKey, ReportCell]:
    """Return the cells of `model` by key, or those of every model if it is None.

    Raise UserError if the report does not have that model.
    """
    models = {cell.model for cell in [*report.cells, *report.stale]}
    if model and model not in models:
        raise unknown_name("model", model, sorted(models), "the results")
    return {
        _CellKey(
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


def _find_counterparts(key: _CellKey, cell: ReportCell, others: Collection[_CellKey]) -> list[_CellKey]:
    """Return the keys in `others` that match a cell and its seed or, if there are none, that match with any seed."""
    accepted = {key._replace(source=source) for source in (key.source, key.source or cell.model)}
    matching = [other for other in others if other._replace(seed=key.seed) in accepted]
    return [other for other in matching if other.seed == key.seed] or matching


def _list_problems(report: Report, model: str | None, rejects_unverified: bool) -> list[str]:
    """Describe each cell that is stale, has lost test cases or, if `rejects_unverified`, is unverified."""
    problems = [
        f"{cell.column} on {cell.model} is stale" for cell in report.stale if model in (None, cell.model)
    ]
    for cell in _index_cells(report, model).values():
        freshness = cell.score.freshness
        if cell.lost_test_cases:
            problems.append(f"{cell.column} on {cell.model} is unknown, since {freshness.reason}")
        elif freshness.is_suspect and rejects_unverified:
            problems.append(
                f"{cell.column} on {cell.model} is unverified, since {freshness.reason} (see --allow_unverified)"
            )
    return problems


def _describe_id_conflicts(baseline: ReportCell, candidate: ReportCell) -> list[str]:
    """Return a one-item list that names the IDs whose behavior differs between two cells, or an empty list."""
    shared = baseline.counts.tallies.keys() & candidate.counts.tallies.keys()
    if not (differing := sorted(shared.difference(_find_shared_ids(baseline, candidate)))):
        return []
    return [
        f"{candidate.column} on {candidate.model} has other behaviors under the IDs {abbreviate_list(differing, 3)}"
    ]


def compare(
    baseline: Report, candidate: Report, models: tuple[str, str] | None, allow_unverified: bool = False
) -> Comparison:
    """Compare two reports. `models` names the baseline model and the candidate, and None pairs each with itself.

    Raise UserError if no cells can be paired and no problem with a cell explains why.
    """
    baseline_model, candidate_model = models or (None, None)
    before, after = _index_cells(baseline, baseline_model), _index_cells(candidate, candidate_model)
    differences, baseline_only, paired = [], [], set()
    problems = [
        *_list_problems(baseline, baseline_model, False),
        *_list_problems(candidate, candidate_model, not allow_unverified),
    ]
    for baseline_key, cell in before.items():
        keys = _find_counterparts(baseline_key, cell, after)
        problems += [problem for key in keys for problem in _describe_id_conflicts(cell, after[key])]
        partners = [key for key in keys if _find_shared_ids(cell, after[key])]
        differences += [
            _compute_difference(baseline_key.protocol, cell, after[key], same_model=not models)
            for key in partners
        ]
        if not partners:
            baseline_only.append(f"{cell.column} on {cell.model} ({baseline_key.protocol})")
        paired.update(partners)
    problems = list(dict.fromkeys(problems))
    if not (differences or problems):
        raise UserError(
            "Nothing can be compared: the two share no method, judge, token budget and behavior."
        )
    candidate_only = [
        f"{cell.column} on {cell.model} ({key.protocol})"
        for key, cell in after.items()
        if key not in paired
    ]
    return Comparison(
        differences, baseline_only, candidate_only, compares_runs=not models, problems=problems
    )
