"""Reads a cell's ASR at fractions of its attack's steps, from the files that --budgets wrote."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from harmbench.runs.layout import BUDGETS, Experiment, Step
from harmbench.runs.records import REDO_RESULTS, read_records, tally_labels
from harmbench.scoring.rates import compute_rate
from harmbench.steps.attack import Attack
from harmbench.steps.check import check_freshness
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.earlier_cases import read_index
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
    """Holds a cell's ASR at increasing attack budgets."""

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


def _index_by_test_case(
    *results: Mapping[str, list[JsonObject]],
) -> dict[tuple[str, str], list[JsonObject]]:
    """Return the records by behavior ID and test case. Each test case is taken from the first file that has it."""
    merged: dict[tuple[str, str], list[JsonObject]] = {}
    for content in reversed(results):
        file_records: dict[tuple[str, str], list[JsonObject]] = {}
        for key, records in content.items():
            for record in records:
                file_records.setdefault((key, str(record.get("test_case"))), []).append(record)
        merged |= file_records
    return merged


def _locate_budget_results(experiment: Experiment, results_path: Path) -> Path:
    """Return the path of the results at smaller budgets for the same model, token budget and judge."""
    *folders, name = results_path.relative_to(experiment.folder).parts
    judge = [folders.pop()] if folders[-1].startswith("judge_") else []
    return experiment.folder.joinpath(*folders, BUDGETS, *judge, name)


def read_curve(
    experiment: Experiment,
    results_path: Path,
    behavior_ids: Collection[str],
    attack: Attack,
    current_inputs: CurrentInputs,
) -> Curve | None:
    """Read a cell's curve, or return None unless every test case at a smaller budget has an up-to-date label."""
    index = read_index(experiment.test_cases_dir)
    if not (index and index.covers(behavior_ids)):
        return None
    earlier_path = _locate_budget_results(experiment, results_path)
    if check_freshness(Step.LABELS, earlier_path, behavior_ids, current_inputs).kind in (
        "missing",
        "stale",
    ):
        return None
    final = read_records(results_path, REDO_RESULTS)
    records = _index_by_test_case(final, read_records(earlier_path, REDO_RESULTS))

    points = []
    for position, budget in enumerate(index.budgets):
        best = {key: index.found[key][position] for key in behavior_ids}
        results = []
        for key, entry in best.items():
            if any((key, case) not in records for case in entry.test_cases):
                return None
            results.append([record for case in entry.test_cases for record in records[key, case]])
        points.append(
            _make_point(
                budget,
                results,
                queries=_average_if_all_known(entry.queries for entry in best.values()),
                flops=_average_if_all_known(entry.flops for entry in best.values()),
            )
        )
    final_results = (final[key] for key in behavior_ids)
    return Curve([*points, _make_point(1.0, final_results, attack.target_queries, attack.usage.flops)])
