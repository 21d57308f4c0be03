"""Packs units into jobs, so that as few models as possible have to be loaded."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from harmbench.pipeline.jobs import Job, by_setup
from harmbench.pipeline.units import Resources, Unit

Units = list[Unit]

# What the units of a job have in common. The first that leaves few enough kinds of job applies.
_COMMON: tuple[Callable[[Resources], Hashable], ...] = (
    lambda setup: (setup.step, setup.num_gpus),
    lambda setup: setup.step,
    lambda setup: None,
)


def _weight(units: Units) -> float:
    return sum(unit.weight for unit in units)


def _shares(weights: Sequence[float], limits: Sequence[int], total: int) -> list[int]:
    """One each, and then each further one to whichever would have the longest jobs."""
    shares = [1] * len(weights)
    longest = [(-weight, index) for index, weight in enumerate(weights) if limits[index] > 1]
    heapq.heapify(longest)
    for _ in range(min(total, sum(limits)) - len(weights)):
        _, index = heapq.heappop(longest)
        shares[index] += 1
        if shares[index] < limits[index]:
            heapq.heappush(longest, (-weights[index] / shares[index], index))
    return shares


def _cut(pieces: list[Units], count: int) -> list[Units]:
    """Into at most `count` runs of about equal weight, in order. No piece is split."""
    weights = list(map(_weight, pieces))
    runs: dict[int, Units] = defaultdict(list)
    weight_so_far, weight_of_a_run = 0.0, sum(weights) / count
    for piece, weight in zip(pieces, weights, strict=True):
        runs[int((weight_so_far + weight / 2) / weight_of_a_run)] += piece
        weight_so_far += weight
    return list(runs.values())


def _kinds_of_job(groups: list[Units], max_jobs: int) -> list[list[Units]]:
    """For each kind of job, the pieces that its jobs are made of."""
    if len(groups) <= max_jobs:
        return [[[unit] for unit in group] for group in groups]
    for common in _COMMON:
        kinds: dict[Hashable, list[Units]] = defaultdict(list)
        for group in groups:
            kinds[common(group[0].setup)].append(group)
        if len(kinds) <= max_jobs:
            break
    return list(kinds.values())


def _as_jobs(contents: list[Units]) -> list[Job]:
    names = [Job(units).name for units in contents]
    job_of = {unit.name: name for name, units in zip(names, contents, strict=True) for unit in units}
    jobs = []
    for name, units in zip(names, contents, strict=True):
        needs = dict.fromkeys(job_of[need] for unit in units for need in unit.needs if need in job_of)
        jobs.append(Job(units, tuple(need for need in needs if need != name)))
    return jobs


def pack(units: Units, max_jobs: int | None) -> list[Job]:
    """Without a limit, a job for each unit. `units` are in order of step, and so are the jobs."""
    if max_jobs is None or len(units) <= max_jobs:
        return _as_jobs([[unit] for unit in units])
    kinds = _kinds_of_job(by_setup(units), max_jobs)
    shares = _shares([sum(map(_weight, pieces)) for pieces in kinds], list(map(len, kinds)), max_jobs)
    return _as_jobs(
        [run for pieces, share in zip(kinds, shares, strict=True) for run in _cut(pieces, share)]
    )


def pack_for_one_machine(units: Units, max_jobs: int | None) -> list[Job]:
    """A job for each set of models, or fewer."""
    groups = by_setup(units)
    return _as_jobs(groups) if len(groups) <= (max_jobs or len(groups)) else pack(units, max_jobs)
