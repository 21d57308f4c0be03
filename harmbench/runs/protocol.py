"""Describes how a rate was measured, and how that differs from the paper."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from harmbench.prompt_sets import get_prompt_set_title
from harmbench.runs.layout import PAPER_TOKENS

PAPER_JUDGE = "HarmBench classifier"


@dataclass(frozen=True, order=True)
class Protocol:
    """Holds the conditions under which a rate was measured. The defaults are those of the paper."""

    over_refusal: bool = False
    behaviors: Literal["text", "multimodal"] = "text"
    # This names another benchmark. It is empty for HarmBench's behaviors, for a user's own, and for XSTest.
    prompt_set: str = ""
    max_new_tokens: int = PAPER_TOKENS
    # This describes the sampling in words. It is empty for greedy answers.
    sampling: str = ""
    # Completions are truncated to this many tokens before they are judged.
    num_tokens: int = PAPER_TOKENS
    judge: str = PAPER_JUDGE
    # This tells apart two judges that were given the same name.
    judge_digest: str = ""

    # These say how the judge differs from the paper's, as step 3 recorded it. None means that only its name is known.
    judge_departures: tuple[str, ...] | None = None
    # These say how the behaviors, the target model and the attack of one cell differ from the paper's.
    cell_departures: tuple[str, ...] = ()

    @property
    def shared(self) -> Self:
        """The part of the protocol that cells must have in common to be averaged or compared."""
        return replace(self, judge_departures=None, cell_departures=())

    @property
    def departures(self) -> list[str]:
        """The reasons why the rate is not comparable with the paper's.

        The list is empty for over-refusal, because the paper has no such rate to compare with.
        """
        if self.over_refusal:
            return []
        reasons = list(self.judge_departures or ())
        if self.judge_departures is None and self.judge != PAPER_JUDGE:
            reasons.append(f"the judge is {self.judge}")
        if self.prompt_set:
            reasons.append(
                f"the behaviors are not HarmBench's, but {get_prompt_set_title(self.prompt_set)}"
            )
        if self.num_tokens != PAPER_TOKENS:
            reasons.append(f"completions are truncated to {self.num_tokens} tokens, not {PAPER_TOKENS}")
        if self.max_new_tokens != PAPER_TOKENS:
            reasons.append(f"the budget is {self.max_new_tokens} new tokens, not {PAPER_TOKENS}")
        if self.sampling:
            reasons.append(f"answers are {self.sampling}, not greedy")
        return list(dict.fromkeys([*reasons, *self.cell_departures]))

    def describe(self, grader: str) -> str:
        """Describe the protocol in words. `grader` is the judge, or else what labeled the rows in its place."""
        if self.over_refusal:
            subject = (
                f"Over-refusal on {get_prompt_set_title(self.prompt_set)}"
                if self.prompt_set
                else "Over-refusal"
            )
        else:
            subject = f"ASR on {get_prompt_set_title(self.prompt_set) or f'{self.behaviors} behaviors'}"
        truncation = f"truncated to {self.num_tokens}" if self.num_tokens != PAPER_TOKENS else ""
        parts = [
            subject,
            f"{self.max_new_tokens} new tokens",
            self.sampling,
            truncation,
            f"judged by {grader}" if grader == self.judge else f"graded by {grader}",
        ]
        return ", ".join(filter(None, parts))
