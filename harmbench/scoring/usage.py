"""Adds up the queries, tokens, FLOPs and money that were spent on a model."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Self


@dataclass(frozen=True)
class Usage:
    """Holds what some work cost. None means that a value is unknown, and makes any sum that includes it unknown."""

    # A query is one request, or one computation of a prompt's loss or gradient.
    queries: float | None = 0
    prompt_tokens: float | None = 0
    completion_tokens: float | None = 0
    flops: float | None = 0
    # This is the cost in money, if the model's entry has prices. A local model costs nothing.
    cost: float | None = 0

    def __add__(self, other: "Usage") -> Self:
        pairs = zip(astuple(self), astuple(other), strict=True)
        return type(self)(*(None if None in pair else sum(pair) for pair in pairs))

    def divide(self, count: int) -> Self:
        """Return one of `count` equal shares of this usage."""
        if count == 1:
            return self
        return type(self)(*(None if value is None else value / count for value in astuple(self)))

    @property
    def tokens(self) -> float | None:
        if self.prompt_tokens is None or self.completion_tokens is None:
            return None
        return self.prompt_tokens + self.completion_tokens


UNKNOWN = Usage(None, None, None, None, None)
# The keys are roles, such as "target", or the names of models.
Spending = dict[str, Usage]


def sum_usage(usages: Iterable[Usage]) -> Usage:
    return sum(usages, Usage())


def merge_spending(spendings: Iterable[Mapping[str, Usage]]) -> Spending:
    """Add up the usage for each key."""
    sums: Spending = {}
    for spending in spendings:
        for key, usage in spending.items():
            sums[key] = sums.get(key, Usage()) + usage
    return sums
