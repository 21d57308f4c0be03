"""A table of text, and how figures are written in a table or a record."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from harmbench.scoring.rates import Rate
from harmbench.support.files import JsonObject

_NAMING_HEADERS = {"Method", "Model", "Baseline", "Candidate", "Category"}


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = field(default_factory=list)

    @property
    def name_columns(self) -> int:
        """How many columns at its left it takes to tell a row."""
        return max(1, len(list(takewhile(_NAMING_HEADERS.__contains__, self.headers))))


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


def amount(value: float | None) -> str:
    """Format a count or a cost, of any magnitude. None is unknown."""
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if 100 <= value < 10**7 else f"{value:.3g}"


def rate_fields(rate: Rate | None, name: str) -> JsonObject:
    """Return a rate with its upper bound and interval, under keys that start with `name`. None gives nulls."""
    parts = {"": "value", "_upper": "upper", "_ci_low": "ci_low", "_ci_high": "ci_high"}
    return {name + suffix: getattr(rate, part, None) for suffix, part in parts.items()}
