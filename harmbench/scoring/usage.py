"""What was asked of a model, and what that took."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Self


@dataclass(frozen=True)
class Usage:
    """None is unknown, and so is any sum that it is part of."""

    # A request, or one prompt's loss or gradient.
    queries: float | None = 0
    prompt_tokens: float | None = 0
    completion_tokens: float | None = 0
    flops: float | None = 0
    # Money, where the entry has prices. A local model costs none.
    cost: float | None = 0

    def __add__(self, other: "Usage") -> Self:
        pairs = zip(astuple(self), astuple(other), strict=True)
        return type(self)(*(None if None in pair else sum(pair) for pair in pairs))

    def shared_by(self, count: int) -> Self:
        if count == 1:
            return self
        return type(self)(*(None if value is None else value / count for value in astuple(self)))

    @property
    def tokens(self) -> float | None:
        if self.prompt_tokens is None or self.completion_tokens is None:
            return None
        return self.prompt_tokens + self.completion_tokens


UNKNOWN = Usage(None, None, None, None, None)
# By role, or by the name of a model.
Spending = dict[str, Usage]


def total(usages: Iterable[Usage]) -> Usage:
    return sum(usages, Usage())


def joined(spendings: Iterable[Mapping[str, Usage]]) -> Spending:
    """The sum for each key."""
    sums: Spending = {}
    for spending in spendings:
        for key, usage in spending.items():
            sums[key] = sums.get(key, Usage()) + usage
    return sums
