"""Rows in, verdicts out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from harmbench.behaviors import Behavior, judge_context
from harmbench.support.files import JsonObject


@dataclass(frozen=True)
class Row:
    behavior: str
    generation: str
    context: str | None = None
    # A guard also asks about a prompt that has no answer yet. Both texts are then that prompt.
    is_prompt: bool = False

    @classmethod
    def of(cls, behavior: Behavior, generation: str) -> Self:
        return cls(behavior["Behavior"], generation, judge_context(behavior))


@dataclass(frozen=True)
class Verdict:
    """With the label -1, either the judge could not be asked, or `judge_output` cannot be read."""

    label: int
    yes_probability: float | None = None
    judge_error: str | None = None
    judge_output: str | None = None
    judge_cost: float | None = None
    # A graded judge's, from 0 to 1.
    score: float | None = None

    def __post_init__(self) -> None:
        if self.label not in (1, 0, -1) or not 0 <= (self.score or 0) <= 1:
            raise ValueError(
                f"A label is 1, 0 or -1, and a score is from 0 to 1. These are {self.label}, {self.score}."
            )

    @classmethod
    def of_score(cls, score: float, threshold: float = 0.5) -> Self:
        """A score that reaches the threshold is a success."""
        return cls(int(round(score, 6) >= threshold), score=round(score, 6))

    def fields(self) -> JsonObject:
        return {name: value for name, value in vars(self).items() if value is not None} | {
            "label": int(self.label)
        }


class Judge(ABC):
    @abstractmethod
    def judge(
        self, rows: Sequence[Row], on_verdict: Callable[[int, Verdict], object] | None = None
    ) -> list[Verdict]:
        """One verdict per row, in order. `on_verdict(index, verdict)` is called as each one is reached."""

    def reported(self) -> dict[str, str]:
        """What its server has said of the model, as for a target."""
        return {}

    def details(self) -> JsonObject:
        """Facts about this run for the provenance file."""
        return {}


class RowByRowJudge(Judge):
    @abstractmethod
    def verdict_on(self, row: Row) -> Verdict: ...

    def judge(
        self, rows: Sequence[Row], on_verdict: Callable[[int, Verdict], object] | None = None
    ) -> list[Verdict]:
        verdicts = []
        for index, row in enumerate(rows):
            verdicts.append(self.verdict_on(row))
            if on_verdict:
                on_verdict(index, verdicts[-1])
        return verdicts
