"""Computes 95% confidence intervals over behaviors, because the test cases of one behavior are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)


def compute_wilson_interval(rate: float, trials: float) -> tuple[float, float]:
    """Return Wilson's 95% interval for a rate that was observed in this many trials."""
    center = rate + _Z**2 / (2 * trials)
    margin = _Z * math.sqrt(rate * (1 - rate) / trials + (_Z / (2 * trials)) ** 2)
    scale = 1 + _Z**2 / trials
    return (
        0.0 if rate == 0 else (center - margin) / scale,
        1.0 if rate == 1 else (center + margin) / scale,
    )


def compute_effective_size(shares: Sequence[float]) -> float:
    """Return the number of independent trials that these per-behavior shares are worth.

    If every share is 0 or 1, each counts as one trial. The less the shares vary, the more trials they count as.
    """
    # One imagined success and one imagined failure keep a few similar shares from claiming great precision.
    padded = [*shares, 0.0, 1.0]
    center = fmean(padded)
    variance = fmean([(share - center) ** 2 for share in padded])
    return len(shares) * center * (1 - center) / variance


def compute_mean_interval(shares: Sequence[float]) -> tuple[float, float]:
    """Return Wilson's interval for the mean of per-behavior shares, at their effective sample size."""
    return compute_wilson_interval(fmean(shares), compute_effective_size(shares))


def compute_difference_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Return the 95% interval for the mean of paired differences.

    As in Bonett and Price's interval, one imagined flip in each direction is added to the data.
    """
    padded = [*differences, -1.0, 1.0]
    center, mean = fmean(padded), fmean(differences)
    margin = _Z * math.sqrt(fmean((difference - center) ** 2 for difference in padded) / len(padded))
    return max(-1.0, min(mean, center - margin)), min(1.0, max(mean, center + margin))


class PairedDifference(NamedTuple):
    """Holds two rates over the same behaviors, with the interval of the change from the first to the second."""

    before: float
    after: float
    ci_low: float
    ci_high: float

    @property
    def difference(self) -> float:
        return self.after - self.before


def compare_pairs(pairs: Sequence[tuple[float, ...]]) -> PairedDifference:
    """Compare two rates, given each behavior's share before and after."""
    before, after = map(fmean, zip(*pairs, strict=True))
    return PairedDifference(
        before, after, *compute_difference_interval([new - old for old, new in pairs])
    )
