"""Reads a cell's ASR against the share of its search's steps, from the files that --budgets has left."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from harmbench.runs.layout import BUDGETS, Experiment, Step
from harmbench.runs.records import REDO_RESULTS, read_records, tally
from harmbench.scoring.rates import rate_of
from harmbench.steps.attack import Attack
from harmbench.steps.check import state_of
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.earlier_cases import read_index
from harmbench.support.files import JsonObject


@dataclass(frozen=True)
class Point:
    budget: float
    asr: float
    ci_low: float
    ci_high: float
    unscored: int
    # Means over behaviors.
    queries: float | None
    flops: float | None


@dataclass(frozen=True)
class Curve:
    # The last is the cell's own.
    points: list[Point]

    @property
    def is_still_rising(self) -> bool:
        """Whether the last stretch of the search did better than all that came before."""
        *earlier, last = self.points
        return last.asr < 1 and round(last.asr - max(point.asr for point in earlier), 9) > 0


def _mean(values: Iterable[float | None]) -> float | None:
    given = list(values)
    known = [value for value in given if value is not None]
    return fmean(known) if len(known) == len(given) else None


def _point(
    budget: float, results: Iterable[list[JsonObject]], queries: float | None, flops: float | None
) -> Point:
    rate = rate_of(list(map(tally, results)))
    return Point(budget, rate.value, rate.ci_low, rate.ci_high, rate.unscored, queries, flops)


def _by_text(*results: Mapping[str, list[JsonObject]]) -> dict[tuple[str, str], list[JsonObject]]:
    """Each test case's records, from the first file that has any."""
    found: dict[tuple[str, str], list[JsonObject]] = {}
    for content in reversed(results):
        own: dict[tuple[str, str], list[JsonObject]] = {}
        for key, records in content.items():
            for record in records:
                own.setdefault((key, str(record.get("test_case"))), []).append(record)
        found |= own
    return found


def _earlier_results(experiment: Experiment, results_path: Path) -> Path:
    """The same model's, token budget's and judge's."""
    *folders, name = results_path.relative_to(experiment.folder).parts
    judge = [folders.pop()] if folders[-1].startswith("judge_") else []
    return experiment.folder.joinpath(*folders, BUDGETS, *judge, name)


def curve_of(
    experiment: Experiment,
    results_path: Path,
    behavior_ids: Collection[str],
    attack: Attack,
    current_inputs: CurrentInputs,
) -> Curve | None:
    """None unless every earlier test case of these behaviors has a label that still holds."""
    index = read_index(experiment.test_cases_dir)
    if not (index and index.covers(behavior_ids)):
        return None
    earlier_path = _earlier_results(experiment, results_path)
    if state_of(Step.LABELS, earlier_path, behavior_ids, current_inputs).kind in ("missing", "stale"):
        return None
    final = read_records(results_path, REDO_RESULTS)
    records = _by_text(final, read_records(earlier_path, REDO_RESULTS))

    points = []
    for position, budget in enumerate(index.budgets):
        found = {key: index.found[key][position] for key in behavior_ids}
        if any((key, case) not in records for key, own in found.items() for case in own.test_cases):
            return None
        results = [
            [one for case in own.test_cases for one in records[key, case]] for key, own in found.items()
        ]
        costs = _mean(own.queries for own in found.values()), _mean(own.flops for own in found.values())
        points.append(_point(budget, results, *costs))
    whole = (final[key] for key in behavior_ids)
    return Curve([*points, _point(1.0, whole, attack.target_queries, attack.usage.flops)])
