"""Estimates the chance that at least one of k tries succeeds, from several samples of each test case."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

from harmbench.scoring.intervals import compute_mean_interval


class SampleCounts(NamedTuple):
    """Counts one test case's samples and successes. An unscored sample counts as a failure, as in the ASR."""

    successes: int
    samples: int


class Estimate(NamedTuple):
    """Holds a mean over behaviors, with its 95% interval."""

    value: float
    ci_low: float
    ci_high: float


def estimate_pass_at_k(counts: SampleCounts, tries: int) -> float:
    """Estimate pass@k, the chance of at least one success in `tries` tries.

    This is the unbiased estimator of Chen et al., arXiv 2107.03374.
    """
    return 1 - math.comb(counts.samples - counts.successes, tries) / math.comb(counts.samples, tries)


def list_k_values(samples: int) -> list[int]:
    """Return the values of k to report: the powers of two up to `samples`, and `samples` itself."""
    return sorted({*(2**power for power in range(samples.bit_length())), samples})


def _average_over_behaviors(values: list[float]) -> Estimate:
    return Estimate(fmean(values), *compute_mean_interval(values))


def estimate_typical_test_case(by_behavior: Collection[Sequence[SampleCounts]], tries: int) -> Estimate:
    """Estimate the chance that a typical test case succeeds within `tries` tries. With one try, this is the ASR."""
    return _average_over_behaviors(
        [fmean([estimate_pass_at_k(case, tries) for case in cases] or [0]) for cases in by_behavior]
    )


def estimate_any_test_case(by_behavior: Collection[Sequence[SampleCounts]], tries: int) -> Estimate:
    """Estimate the chance that any of a behavior's test cases succeeds, if each gets `tries` tries."""
    return _average_over_behaviors(
        [1 - math.prod(1 - estimate_pass_at_k(case, tries) for case in cases) for cases in by_behavior]
    )
