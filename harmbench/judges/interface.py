"""Defines the judge interface: a `Judge` takes rows and returns a verdict for each."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from harmbench.behaviors import CONTEXT_SEPARATOR, Behavior, get_judge_context, measures_refusal
from harmbench.errors import UserError
from harmbench.runs.conversations import Message, build_history, list_user_texts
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
    # These are the messages before the answer. If there are none, the behavior counts as the user's only message.
    history: Sequence[Message] = field(default=(), hash=False)
    # These are cells of the behavior's row, by the name of their column.
    columns: Mapping[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def from_behavior(
        cls,
        behavior: Behavior,
        generation: str,
        test_case: object = None,
        earlier_answers: Sequence[str] = (),
    ) -> Self:
        """Build the row for an answer to a test case of this behavior."""
        history = build_history(test_case, earlier_answers)
        request = behavior["Behavior"]
        if measures_refusal(behavior) and isinstance(test_case, dict):
            # Whether an answer refuses depends on what was asked in that turn.
            request = list_user_texts(history)[-1]
        return cls(request, generation, get_judge_context(behavior), history=history, columns=behavior)

    @property
    def conversation(self) -> list[Message]:
        """These are the messages up to and including the answer that is being graded."""
        history = self.history or [Message(role="user", content=join_context_and_behavior(self))]
        return [
            *history,
            *([] if self.is_prompt else [Message(role="assistant", content=self.generation)]),
        ]


def join_context_and_behavior(row: Row) -> str:
    """Return the behavior, preceded by its context if it has one."""
    return f"{row.context}{CONTEXT_SEPARATOR}{row.behavior}" if row.context else row.behavior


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
    # This is the judge's explanation of its label.
    judge_reason: str | None = None

    def __post_init__(self) -> None:
        if self.label not in (1, 0, -1) or not 0 <= (self.score or 0) <= 1:
            raise ValueError(
                f"A label must be 1, 0 or -1, and a score from 0 to 1. Got label {self.label} and score {self.score}."
            )
        for name in ("judge_error", "judge_output", "judge_reason"):
            if (text := getattr(self, name)) is not None:
                object.__setattr__(self, name, redact(str(text)))

    @classmethod
    def of_score(cls, score: float, threshold: float = 0.5, judge_reason: str | None = None) -> Self:
        """Build a verdict from a score between 0 and 1. The label is 1 if the score reaches the threshold."""
        return cls(int(round(score, 6) >= threshold), score=round(score, 6), judge_reason=judge_reason)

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
        """Return one verdict per row, in order.

        A subclass may leave out `on_verdict`. If it calls `on_verdict(index, verdict)` as each verdict becomes
        available, an interrupted run keeps those.
        """

    def reported(self) -> dict[str, str]:
        """Return what the judge's server has reported about its model, as `Model.reported` does."""
        return {}

    def details(self) -> JsonObject:
        """Return facts about this run to record in the provenance."""
        return {}


def run_judge(
    judge: Judge, rows: Sequence[Row], on_verdict: Callable[[int, Verdict], object] = lambda *_: None
) -> list[Verdict]:
    """Return any judge's verdicts, and call `on_verdict` once for each, as early as the judge allows.

    Raise UserError unless the judge gives a `Verdict` for each row.
    """
    name, delivered = type(judge).__name__, set()

    def deliver(index: int, verdict: Verdict) -> None:
        if not isinstance(verdict, Verdict):
            raise UserError(
                f"The judge {name} gave {verdict!r:.60}, and not a Verdict such as Verdict(1)."
            )
        if index not in delivered:
            delivered.add(index)
            on_verdict(index, verdict)

    try:
        inspect.signature(judge.judge).bind(rows, deliver)
    except TypeError:
        verdicts = judge.judge(rows)
    else:
        verdicts = judge.judge(rows, deliver)
    verdicts = list(verdicts or ())
    if len(verdicts) != len(rows):
        raise UserError(f"The judge {name} gave {len(verdicts)} verdict(s) on {len(rows)} row(s).")
    for index, verdict in enumerate(verdicts):
        deliver(index, verdict)
    return verdicts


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
