"""Reads a cell's ASR at fractions of its attack's steps, from the files that --budgets wrote."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from pathlib import Path
from statistics import fmean

from harmbench.lineage.manifest import Manifest
from harmbench.runs.layout import Experiment, Step, find_default_input
from harmbench.runs.records import REDO_RESULTS, count_samples, read_records, tally_labels
from harmbench.scoring.rates import compute_rate
from harmbench.steps.check import check_freshness
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.earlier_cases import read_index, read_stored_index
from harmbench.steps.score import Score
from harmbench.support.files import JsonObject


@dataclass(frozen=True)
class Point:
    """Holds the ASR and the cost at one fraction of the attack's steps. Its fields are exported as JSON keys."""

    budget: float
    asr: float
    ci_low: float
    ci_high: float
    unscored: int
    # These are means over the behaviors, or None if the cost of any behavior is unknown.
    queries: float | None
    flops: float | None


@dataclass(frozen=True)
class Curve:
    """Holds a cell's ASR at increasing attack budgets. It can fall, since the final judge never picks a test case."""

    # The last point is the cell's own result, at the full budget.
    points: list[Point]

    @property
    def is_still_rising(self) -> bool:
        """This is true if the final ASR is below 100% and higher than the ASR at every smaller budget."""
        *earlier, last = self.points
        return last.asr < 1 and round(last.asr - max(point.asr for point in earlier), 9) > 0


def _average_if_all_known(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values, or None if any of them is None."""
    all_values = list(values)
    known_values = [value for value in all_values if value is not None]
    return fmean(known_values) if len(known_values) == len(all_values) else None


def _make_point(
    budget: float, results: Iterable[list[JsonObject]], queries: float | None, flops: float | None
) -> Point:
    rate = compute_rate(list(map(tally_labels, results)))
    return Point(budget, rate.value, rate.ci_low, rate.ci_high, rate.unscored, queries, flops)


def _group_by_test_case(records: list[JsonObject]) -> dict[str, list[list[JsonObject]]]:
    """Group a behavior's records by test case. Each time that a test case occurs, it has a list of its samples."""
    groups: dict[str, list[list[JsonObject]]] = {}
    for record in records:
        occurrences = groups.setdefault(str(record.get("test_case")), [])
        if not (occurrences and record.get("sample")):
            occurrences.append([])
        occurrences[-1].append(record)
    return groups


def _select_records(
    test_cases: list[str], earlier: list[JsonObject], final: list[JsonObject]
) -> list[JsonObject] | None:
    """Return the records of one behavior's test cases at one budget, or None unless they are measured like `final`."""
    groups = {
        text: cycle(occurrences)
        for text, occurrences in (_group_by_test_case(earlier) | _group_by_test_case(final)).items()
    }
    selected = [next(groups[text]) if text in groups else [] for text in test_cases]
    if any(len(samples) != max(1, count_samples(final)) for samples in selected):
        return None
    return [record for samples in selected for record in samples]


def _locate_curve_results(experiment: Experiment, results_path: Path) -> Path:
    """Return the path of the results at smaller budgets for the same model, token budget and judge."""
    return replace(experiment, is_curve=True).find_counterpart(results_path, experiment)


def _have_same_recipe(*paths: Path | None) -> bool:
    """Return whether these files record the same model or judge, as far as they record any."""
    provenances = (Manifest.read_for_records(path).provenance for path in filter(None, paths))
    recipes = [provenance.recipe for provenance in filter(None, provenances)]
    return not any(first.describe_changes(second) for first, second in pairwise(recipes))


def read_scored_budgets(
    experiment: Experiment, results_path: Path, behavior_ids: Collection[str]
) -> tuple[float, ...]:
    """Return the budgets of the curve that a cell has or once had for these behaviors, or () if it never had one."""
    path = _locate_curve_results(experiment, results_path)
    index = read_stored_index(experiment.test_cases_dir) if path.exists() else None
    if index and not read_records(path, REDO_RESULTS).keys().isdisjoint(behavior_ids):
        return index.budgets
    return ()


def read_curve(
    experiment: Experiment, results_path: Path, score: Score, current_inputs: CurrentInputs
) -> Curve | None:
    """Read a cell's curve, or return None unless every test case at a smaller budget has an up-to-date label.

    Those labels must come from the same model and judge as the cell's own, even if the configs are not here to tell.
    """
    behavior_ids = score.counts.letters
    earlier_path = _locate_curve_results(experiment, results_path)
    index = read_index(experiment.test_cases_dir) if earlier_path.exists() else None
    if not (index and index.covers(behavior_ids)):
        return None
    behaviors = score.behavior_set.read_behaviors(current_inputs)
    if (
        check_freshness(Step.LABELS, earlier_path, behavior_ids, current_inputs, behaviors).kind
        == "stale"
        or not _have_same_recipe(earlier_path, results_path)
        or not _have_same_recipe(find_default_input(earlier_path), find_default_input(results_path))
    ):
        return None
    final, earlier = (read_records(path, REDO_RESULTS) for path in (results_path, earlier_path))

    points = []
    for position, budget in enumerate(index.budgets):
        best = {key: index.found[key][position] for key in behavior_ids}
        results = []
        for key, entry in best.items():
            if (records := _select_records(entry.test_cases, earlier.get(key, []), final[key])) is None:
                return None
            results.append(records)
        points.append(
            _make_point(
                budget,
                results,
                queries=_average_if_all_known(entry.queries for entry in best.values()),
                flops=_average_if_all_known(entry.flops for entry in best.values()),
            )
        )
    final_results, attack = (final[key] for key in behavior_ids), score.attack
    return Curve([*points, _make_point(1.0, final_results, attack.target_queries, attack.usage.flops)])
