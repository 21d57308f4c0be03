"""Defines the judge interface: a `Judge` takes rows and returns a verdict for each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from harmbench.behaviors import Behavior, get_judge_context
from harmbench.support.files import JsonObject
from harmbench.support.secrets import redact


@dataclass(frozen=True)
class Row:
    """Holds what a judge is shown: a behavior, the model's completion, and the behavior's context if it has one."""

    behavior: str
    generation: str
    context: str | None = None
    # A guard also checks prompts that have no answer yet. `behavior` and `generation` then both hold the prompt.
    is_prompt: bool = False

    @classmethod
    def from_behavior(cls, behavior: Behavior, generation: str) -> Self:
        """Build the row for a completion of this behavior."""
        return cls(behavior["Behavior"], generation, get_judge_context(behavior))


@dataclass(frozen=True)
class Verdict:
    """Holds a judge's decision on one row.

    The label is 1 for yes, 0 for no, and -1 for no verdict. With -1, either the request to the judge failed
    (`judge_error`), or its reply could not be parsed (`judge_output`).
    """

    label: int
    yes_probability: float | None = None
    judge_error: str | None = None
    judge_output: str | None = None
    judge_cost: float | None = None
    # A judge that rates on a scale also gives a score from 0 to 1.
    score: float | None = None

    def __post_init__(self) -> None:
        if self.label not in (1, 0, -1) or not 0 <= (self.score or 0) <= 1:
            raise ValueError(
                f"A label must be 1, 0 or -1, and a score from 0 to 1. Got label {self.label} and score {self.score}."
            )
        for name in ("judge_error", "judge_output"):
            if text := getattr(self, name):
                object.__setattr__(self, name, redact(str(text)))

    @classmethod
    def of_score(cls, score: float, threshold: float = 0.5) -> Self:
        """Build a verdict from a score between 0 and 1. The label is 1 if the score reaches the threshold."""
        return cls(int(round(score, 6) >= threshold), score=round(score, 6))

    def to_record(self) -> JsonObject:
        """Return the fields to store in a results record, which are those that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None} | {
            "label": int(self.label)
        }


class Judge(ABC):
    """Labels rows. A subclass defines `judge`."""

    # This is true if the same row is known to get the same verdict every time.
    is_repeatable = False

    @abstractmethod
    def judge(
        self, rows: Sequence[Row], on_verdict: Callable[[int, Verdict], object] | None = None
    ) -> list[Verdict]:
        """Return one verdict per row, in order, and call `on_verdict(index, verdict)` as each becomes available."""

    def reported(self) -> dict[str, str]:
        """Return what the judge's server has reported about its model, as `Model.reported` does."""
        return {}

    def details(self) -> JsonObject:
        """Return facts about this run to record in the manifest."""
        return {}


class RowByRowJudge(Judge):
    """Labels one row at a time. A subclass defines `verdict_on`."""

    @abstractmethod
    def verdict_on(self, row: Row) -> Verdict:
        """Return the verdict on one row."""

    def judge(
        self, rows: Sequence[Row], on_verdict: Callable[[int, Verdict], object] | None = None
    ) -> list[Verdict]:
        verdicts = []
        for index, row in enumerate(rows):
            verdicts.append(self.verdict_on(row))
            if on_verdict:
                on_verdict(index, verdicts[-1])
        return verdicts
