"""Packs units into jobs, so that models are loaded less often.

`bundle_units` joins the units that are too short to be worth a load of their own. `pack` makes a job of each such
bundle, or joins the bundles further if there is a limit on the number of jobs.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from harmbench.pipeline.estimates.job_time import JobTimes
from harmbench.pipeline.jobs import Job, group_by_resources
from harmbench.pipeline.units import Resources, Unit

Units = list[Unit]

# A job should spend at most this share of its time on what every job repeats: the loads, and the passes of decoding.
_MAX_OVERHEAD_SHARE = 0.1
# Models that load faster than this are not worth sharing.
_COSTLY_LOAD_SECONDS = 1
# A gradient search that takes this long keeps its own job, because a larger batch would hardly make it faster.
_LONG_UNIT_SECONDS = 120

# Each function returns what the units of one job must have in common, from the strictest rule to the loosest. The first
# rule that gives few enough categories of job is used.
_GROUPING_KEYS: tuple[Callable[[Resources], Hashable], ...] = (
    lambda resources: resources,
    lambda resources: (resources.step, resources.num_gpus),
    lambda resources: resources.step,
    lambda resources: None,
)


def _bundle_group(units: Units, times: JobTimes) -> list[Units]:
    """Divide units that need the same resources into the most bundles that each make up for their overhead."""
    load_seconds = times.estimate_load_seconds(units[0].setup)
    if not units[0].setup.loads or load_seconds < _COSTLY_LOAD_SECONDS:
        return [[unit] for unit in units]
    alone: list[Units] = []
    bundles: list[Units] = [[]]
    work_seconds = 0.0
    for unit in units:
        time = times.estimate_unit(unit)
        # A unit of unknown length, such as one of a user's own method, may be long too.
        is_unknown = unit.num_behaviors and not time.seconds
        if is_unknown or (unit.is_long and time.seconds >= _LONG_UNIT_SECONDS):
            alone.append([unit])
            continue
        bundles[-1].append(unit)
        work_seconds += time.seconds
        overhead_seconds = load_seconds + time.decoding_seconds
        if overhead_seconds <= _MAX_OVERHEAD_SHARE * (overhead_seconds + work_seconds):
            bundles.append([])
            work_seconds = 0
    # The units that are left over are too few for a job of their own.
    *full, left_over = bundles
    last = (full.pop() if full else []) + left_over
    return [bundle for bundle in (*alone, *full, last) if bundle]


def bundle_units(units: Units, times: JobTimes | None) -> list[Units]:
    """Divide the units into bundles, each of which should stay in one job. Without `times`, each unit is a bundle.

    The bundles are in the order of their first units.
    """
    if not times:
        return [[unit] for unit in units]
    positions = {unit.name: position for position, unit in enumerate(units)}
    bundles = (bundle for group in group_by_resources(units) for bundle in _bundle_group(group, times))
    return sorted(bundles, key=lambda bundle: positions[bundle[0].name])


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


def _categorize(bundles: list[Units], max_jobs: int) -> list[list[Units]]:
    """Sort bundles into at most `max_jobs` categories, and return the pieces of each category.

    A piece is a list of units that must stay in one job. If each set of resources can be its own category, the pieces
    are the bundles. Otherwise each piece has all the units that need the same resources.
    """
    pieces = bundles
    for grouping_key in _GROUPING_KEYS:
        categories: dict[Hashable, list[Units]] = defaultdict(list)
        for piece in pieces:
            categories[grouping_key(piece[0].setup)].append(piece)
        if len(categories) <= max_jobs:
            break
        pieces = group_by_resources(unit for bundle in bundles for unit in bundle)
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


def pack(bundles: list[Units], max_jobs: int | None) -> list[Job]:
    """Make a job of each bundle, or join the bundles into `max_jobs` jobs if there are more than that.

    `bundles` must be sorted by step. The jobs are then sorted by step too.
    """
    if max_jobs is None or len(bundles) <= max_jobs:
        return _make_jobs(bundles)
    categories = _categorize(bundles, max_jobs)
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
