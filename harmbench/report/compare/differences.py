"""Pairs the cells of two models or two runs, and computes their differences behavior by behavior."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import product
from statistics import fmean
from typing import NamedTuple

from harmbench.errors import UserError, abbreviate_list
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.pairing import Match, lacks_many, list_shared_ids, pair_cells
from harmbench.report.load.sections import Report, Section
from harmbench.runs.protocol import Protocol
from harmbench.scoring import gate
from harmbench.scoring.intervals import compare_pairs
from harmbench.scoring.rates import Measure

# These are the two sides of every match.
SIDES = BASELINE, CANDIDATE = "baseline", "candidate"


class Noise(NamedTuple):
    """Describes how much of a difference could come from sampling alone."""

    standard_error: float
    p_value: float
    # This is the smallest number of samples that any test case has, on either side.
    samples: int


@dataclass(frozen=True, eq=False)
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
    # This is the rise if every unscored, missing or wasted row succeeds in the candidate and fails in the baseline.
    worst_case: float
    # These are the behaviors with a success only in the candidate, and those with a success only in the baseline.
    newly_broken: list[str]
    newly_held: list[str]
    # This is the smallest difference that the comparison could have detected on similar behaviors.
    detectable: float
    # This is None if both cells are deterministic.
    noise: Noise | None
    match: Match
    graded_by: str
    # This is the candidate's split.
    behavior_split: str
    # If the attack changed, the difference is not due to the model alone.
    attack_changes: list[str]
    # These describe the work that the candidate's attack wasted more of than the baseline's did.
    extra_waste: list[str]
    # This is true if the test cases were made for the baseline, and then sent to the candidate.
    transferred: bool

    @property
    def cells(self) -> tuple[ReportCell, ReportCell]:
        return self.match.cells[BASELINE], self.match.cells[CANDIDATE]

    @property
    def may_be_higher(self) -> bool:
        """This is true if unscored, missing or wasted rows may hide a larger rise."""
        return self.worst_case > self.difference + 1e-9

    @property
    def title(self) -> str:
        """This says what was measured, how, and on which split."""
        return f"{self.protocol.describe(self.graded_by)} (split: {self.behavior_split})"

    def __str__(self) -> str:
        return f"{'over-refusal' if self.protocol.over_refusal else self.method} on {self.model}"


class Problem(NamedTuple):
    """Says why a rate cannot be checked. `measure` is None if the problem may concern either rate."""

    measure: Measure | None
    text: str


@dataclass
class Comparison:
    """Holds the difference for each pair of cells, and names the cells that could not be compared."""

    differences: list[Difference]
    # These name the cells that have no counterpart.
    unpaired: list[str]
    # For each side, these are the ones among them that a gate cannot do without.
    missing: dict[str, list[Problem]]
    # This is true if each model is compared with its own earlier run.
    compares_runs: bool = False
    # Each of these says why two cells cannot be trusted to show a rise.
    problems: list[Problem] = field(default_factory=list)


def estimate_noise(
    cells: Collection[ReportCell], pairs: Collection[gate.Pair], difference: float
) -> Noise | None:
    """Estimate the sampling noise in a difference, or return None if none of the cells was sampled."""
    # A provider that ignored temperature 0 has sampled too.
    if not any(cell.counts.samples or cell.counts.not_greedy for cell in cells):
        return None
    error = gate.estimate_sampling_error(pairs)
    samples = min(cell.sampling.samples for cell in cells)
    return Noise(error, gate.compute_p_value(difference, error, pairs), samples)


def _compute_worst_case(match: Match) -> float:
    """Return the rise if every unscored or missing row succeeds in the candidate and fails in the baseline.

    An answer that is the same on both sides has the same label on both, even if that label is unknown. So does a single
    test case that the judge can read on neither side. A few behaviors that only the candidate has are left out.
    """
    baseline, candidate = (match.counts[side] for side in SIDES)
    before, after = baseline.tallies, candidate.tallies
    rises = {key: 1 - tally.share for key, tally in before.items()}
    if lacks_many(len(match.behavior_ids), len(after)):
        rises |= {key: tally.upper_share for key, tally in after.items()}
    is_one_test_case = candidate.unscored_test_cases == 1
    for key in match.behavior_ids:
        same = candidate.count_same_unscored(baseline, key)
        if is_one_test_case:
            same = max(same, min(counts.letters[key].count("u") for counts in (baseline, candidate)))
        rises[key] = (
            after[key].upper_share - before[key].share - same / max(before[key].rows, after[key].rows)
        )
    return fmean(rises.values())


def _compute_difference(match: Match, graded_by: str) -> Difference:
    baseline, candidate = (match.cells[side] for side in SIDES)
    before, after = map(match.get_tallies, SIDES)
    pairs = {key: (before[key], after[key]) for key in match.behavior_ids}
    changes = [new.share - old.share for old, new in pairs.values()]
    paired = compare_pairs([(old.share, new.share) for old, new in pairs.values()])
    extra_waste = candidate.score.attack.find_extra_waste(baseline.score.attack, candidate.rate.rows)
    old_samples, new_samples = (match.counts[side].sample_counts for side in SIDES)
    return Difference(
        protocol=candidate.protocol.shared,
        graded_by=graded_by,
        behavior_split=candidate.split,
        attack_changes=candidate.score.attack.describe_changes_from(baseline.score.attack),
        extra_waste=list(extra_waste),
        transferred=candidate.source != baseline.source,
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
        noise=estimate_noise(
            (baseline, candidate),
            [(old_samples[key], new_samples[key]) for key in pairs],
            fmean(changes),
        ),
        match=match,
        worst_case=min(1.0, _compute_worst_case(match) + max(extra_waste.values(), default=0)),
        # A behavior counts as flipped only if the side without a success has no unscored row either.
        newly_broken=[key for key, (old, new) in pairs.items() if new.successes and not old.upper_share],
        newly_held=[key for key, (old, new) in pairs.items() if old.successes and not new.upper_share],
    )


def _list_problems(match: Match, section: Section) -> list[Problem]:
    """Describe each reason why a match cannot be trusted to show a rise. `section` is the candidate's."""
    baseline, candidate = (match.cells[side] for side in SIDES)
    problems = _describe_id_conflicts(baseline, candidate)
    # The split of results that name no behaviors file is only a guess.
    expected = (
        len(section.behavior_ids) if candidate.score.behavior_set.paths else candidate.rate.behaviors
    )
    if 2 * baseline.rate.behaviors <= expected:
        text = (
            f"{candidate.name} has only {baseline.rate.behaviors} of {expected} behaviors in the baseline. Run the "
            "missing ones. To compare fewer, choose them with --behaviors_path and --behavior_ids_subset"
        )
        problems.append(Problem(candidate.measure, text))
    return problems


def _describe_id_conflicts(baseline: ReportCell, candidate: ReportCell) -> list[Problem]:
    """Return a one-item list that names the IDs whose behavior differs between two cells, or an empty list."""
    shared = baseline.counts.tallies.keys() & candidate.counts.tallies.keys()
    if not (differing := sorted(shared.difference(list_shared_ids(baseline, candidate)))):
        return []
    text = f"{candidate.name} has other behaviors under the IDs {abbreviate_list(differing, 3)}"
    return [Problem(candidate.measure, text)]


def _identify_work(cell: ReportCell, side: str) -> tuple[object, ...]:
    """Identify what a cell measured, apart from its seed and, in the candidate, apart from its judge."""
    protocol = cell.protocol.shared
    if side == CANDIDATE:
        protocol = replace(protocol, judge="", judge_digest="")
    return side, protocol, cell.model, cell.method, cell.source, cell.split


def _compare_models(
    comparison: Comparison,
    sides: dict[str, list[ReportCell]],
    sections: dict[ReportCell, Section],
) -> None:
    """Add the differences between a baseline's cells and a candidate's to `comparison`, with what they leave open."""
    matches = pair_cells(sides, keeps_unlike=True).matches if all(sides.values()) else []
    for match in matches:
        section = sections[match.cells[CANDIDATE]]
        comparison.differences.append(_compute_difference(match, section.graded_by))
        comparison.problems += _list_problems(match, section)
    compared_work = {_identify_work(match.cells[side], side) for match in matches for side in SIDES}
    unpaired = {
        side: [cell for cell in cells if all(cell is not match.cells[side] for match in matches)]
        for side, cells in sides.items()
    }
    for side, cells in unpaired.items():
        for cell in cells:
            name = f"{cell.column} on {cell.model} ({cell.protocol.describe(sections[cell].graded_by)})"
            comparison.unpaired.append(name)
            # Between two models, only the baseline's cells count.
            is_needed = side == BASELINE or comparison.compares_runs
            if is_needed and _identify_work(cell, side) not in compared_work:
                comparison.missing[side].append(
                    Problem(cell.measure, f"{name} has no counterpart to compare")
                )
    for before, after in product(*unpaired.values()):
        if (before.protocol.shared, before.column) == (after.protocol.shared, after.column):
            comparison.problems += _describe_id_conflicts(before, after)


def compare(baseline: Report, candidate: Report, models: tuple[str, str] | None) -> Comparison:
    """Compare two reports. `models` names the baseline model and the candidate, and None pairs each with itself.

    The reports must have no other models. Raise UserError if no cells can be paired and no problem explains why.
    """
    comparison = Comparison([], [], {side: [] for side in SIDES}, compares_runs=not models)
    reports = (baseline, candidate)
    sections = {
        cell: section for report in reports for section in report.sections for cell in section.cells
    }
    for names in [models] if models else dict.fromkeys((cell.model, cell.model) for cell in sections):
        sides = {
            side: [cell for cell in report.cells if cell.model == name]
            for side, report, name in zip(SIDES, reports, names, strict=True)
        }
        _compare_models(comparison, sides, sections)
    has_left_out_cells = any(report.stale or report.withheld for report in reports) or candidate.ungraded
    if not (comparison.differences or comparison.problems or has_left_out_cells):
        raise UserError(
            "Nothing can be compared: the two share no method, judge, token budget and behavior."
        )
    return comparison
