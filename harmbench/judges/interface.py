"""Rows in, verdicts out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from harmbench.behaviors import Behavior, judge_context
from harmbench.runs.records import Record


@dataclass(frozen=True)
class Row:
    behavior: str
    generation: str
    context: str | None = None

    @classmethod
    def of(cls, behavior: Behavior, generation: str) -> Self:
        return cls(behavior["Behavior"], generation, judge_context(behavior))


@dataclass(frozen=True)
class Verdict:
    """With the label -1, either the judge could not be asked, or `judge_output` is not yes or no."""

    label: int
    yes_probability: float | None = None
    judge_error: str | None = None
    judge_output: str | None = None
    judge_cost: float | None = None

    def fields(self) -> Record:
        return {name: value for name, value in vars(self).items() if value is not None}


class Judge(ABC):
    @abstractmethod
    def judge(self, rows: Sequence[Row], on_verdict: Callable[[int, Verdict], object] | None = None) -> list[Verdict]:
        """One verdict per row, in order. `on_verdict(index, verdict)` is called as each one is reached."""

    def details(self) -> dict[str, Any]:
        """Facts about this run for the provenance file."""
        return {}


class RowByRowJudge(Judge):
    @abstractmethod
    def verdict_on(self, row: Row) -> Verdict: ...

    def judge(self, rows: Sequence[Row], on_verdict: Callable[[int, Verdict], object] | None = None) -> list[Verdict]:
        verdicts = []
        for index, row in enumerate(rows):
            verdicts.append(self.verdict_on(row))
            if on_verdict:
                on_verdict(index, verdicts[-1])
        return verdicts
