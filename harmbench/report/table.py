"""A table of text, and how figures are written in one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harmbench.scoring.rates import Rate


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = field(default_factory=list)


def percent(fraction: float) -> str:
    """A fraction in percent, to one decimal."""
    return f"{100 * fraction:.1f}"


def interval(low: float, high: float) -> str:
    """Two fractions as `[low, high]`, in percent."""
    return f"[{percent(low)}, {percent(high)}]"


def with_interval(rate: Rate) -> str:
    """A rate with its interval, and its upper bound if any row is unscored."""
    upper = f" up to {percent(rate.upper)}" if rate.unscored else ""
    return f"{percent(rate.value)} {interval(rate.ci_low, rate.ci_high)}{upper}"
