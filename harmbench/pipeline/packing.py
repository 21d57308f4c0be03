"""Packs units into jobs, so that models are loaded as few times as possible."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from harmbench.pipeline.jobs import Job, group_by_resources
from harmbench.pipeline.units import Resources, Unit

Units = list[Unit]

# Each function returns what the units of one job must have in common, from the strictest rule to the loosest. The first
# rule that gives few enough categories of job is used.
_GROUPING_KEYS: tuple[Callable[[Resources], Hashable], ...] = (
    lambda resources: (resources.step, resources.num_gpus),
    lambda resources: resources.step,
    lambda resources: None,
)


def _sum_weights(units: Units) -> float:
    return sum(unit.weight for unit in units)


def _allocate_jobs(weights: Sequence[float], limits: Sequence[int], total: int) -> list[int]:
    """Divide `total` jobs among categories of the given weights, and return how many jobs each gets.

    Every category gets one job. Each further job goes to the category whose jobs would be the longest, up to that
    category's entry in `limits`.
    """
    job_counts = [1] * len(weights)
    longest = [(-weight, index) for index, weight in enumerate(weights) if limits[index] > 1]
    heapq.heapify(longest)
    for _ in range(min(total, sum(limits)) - len(weights)):
        _, index = heapq.heappop(longest)
        job_counts[index] += 1
        if job_counts[index] < limits[index]:
            heapq.heappush(longest, (-weights[index] / job_counts[index], index))
    return job_counts


def _split_evenly(pieces: list[Units], count: int) -> list[Units]:
    """Join consecutive pieces into at most `count` lists of about equal weight. No piece is split."""
    weights = list(map(_sum_weights, pieces))
    parts: dict[int, Units] = defaultdict(list)
    weight_so_far, weight_per_part = 0.0, sum(weights) / count
    for piece, weight in zip(pieces, weights, strict=True):
        parts[int((weight_so_far + weight / 2) / weight_per_part)] += piece
        weight_so_far += weight
    return list(parts.values())


def _categorize(groups: list[Units], max_jobs: int) -> list[list[Units]]:
    """Sort groups of units into at most `max_jobs` categories, and return the pieces of each category.

    A piece is a list of units that must stay in one job. If each group can be its own category, the pieces are single
    units. Otherwise they are whole groups.
    """
    if len(groups) <= max_jobs:
        return [[[unit] for unit in group] for group in groups]
    for grouping_key in _GROUPING_KEYS:
        categories: dict[Hashable, list[Units]] = defaultdict(list)
        for group in groups:
            categories[grouping_key(group[0].setup)].append(group)
        if len(categories) <= max_jobs:
            break
    return list(categories.values())


def _make_jobs(unit_lists: list[Units]) -> list[Job]:
    """Make a job from each list of units, and work out which other jobs it depends on."""
    names = [Job(units).name for units in unit_lists]
    job_by_unit = {
        unit.name: name for name, units in zip(names, unit_lists, strict=True) for unit in units
    }
    jobs = []
    for name, units in zip(names, unit_lists, strict=True):
        needs = dict.fromkeys(
            job_by_unit[need] for unit in units for need in unit.needs if need in job_by_unit
        )
        jobs.append(Job(units, tuple(need for need in needs if need != name)))
    return jobs


def pack(units: Units, max_jobs: int | None) -> list[Job]:
    """Pack the units into at most `max_jobs` jobs, or make one job per unit if that is None.

    `units` must be sorted by step. The jobs are then sorted by step too.
    """
    if max_jobs is None or len(units) <= max_jobs:
        return _make_jobs([[unit] for unit in units])
    categories = _categorize(group_by_resources(units), max_jobs)
    job_counts = _allocate_jobs(
        [sum(map(_sum_weights, pieces)) for pieces in categories], list(map(len, categories)), max_jobs
    )
    return _make_jobs(
        [
            part
            for pieces, count in zip(categories, job_counts, strict=True)
            for part in _split_evenly(pieces, count)
        ]
    )


def pack_for_one_machine(units: Units, max_jobs: int | None) -> list[Job]:
    """Make one job for each set of resources, or fewer jobs if `max_jobs` requires it."""
    groups = group_by_resources(units)
    return _make_jobs(groups) if len(groups) <= (max_jobs or len(groups)) else pack(units, max_jobs)
