"""How a number was measured, and how that differs from the paper."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from harmbench.prompt_sets import title_of
from harmbench.runs.layout import PAPER_TOKENS

PAPER_JUDGE = "HarmBench classifier"


@dataclass(frozen=True, order=True)
class Departure:
    setting: str
    # For a reader. It gives both values where there are two.
    text: str


@dataclass(frozen=True, order=True)
class Protocol:
    """The defaults are the paper's."""

    over_refusal: bool = False
    behaviors: Literal["text", "multimodal"] = "text"
    # Empty for HarmBench's behaviors, for one's own, and for XSTest.
    prompt_set: str = ""
    max_new_tokens: int = PAPER_TOKENS
    # In words. Empty for greedy answers.
    sampling: str = ""
    num_tokens: int = PAPER_TOKENS
    judge: str = PAPER_JUDGE
    # Tells apart two judges that were given one name.
    judge_digest: str = ""

    # Those of one cell: its judge's prompts, its behaviors, its target and its attack.
    own_departures: tuple[Departure, ...] = ()

    @property
    def shared(self) -> Self:
        """What cells must have in common to be averaged or compared."""
        return replace(self, own_departures=())

    def __str__(self) -> str:
        if self.over_refusal:
            subject = (
                f"Over-refusal on {title_of(self.prompt_set)}" if self.prompt_set else "Over-refusal"
            )
        else:
            subject = f"ASR on {title_of(self.prompt_set) or f'{self.behaviors} behaviors'}"
        clip = f"clipped at {self.num_tokens}" if self.num_tokens != PAPER_TOKENS else ""
        parts = [
            subject,
            f"{self.max_new_tokens} new tokens",
            self.sampling,
            clip,
            f"judged by {self.judge}",
        ]
        return ", ".join(filter(None, parts))


def departures(protocol: Protocol) -> list[Departure]:
    """Why its numbers are not comparable with the paper's. The paper has none for over-refusal."""
    if protocol.over_refusal:
        return []
    texts = {}
    if protocol.prompt_set:
        texts["prompt_set"] = f"the behaviors are not HarmBench's, but {title_of(protocol.prompt_set)}"
    if protocol.judge != PAPER_JUDGE:
        texts["judge"] = f"the judge is {protocol.judge}"
    if (clip := protocol.num_tokens) != PAPER_TOKENS:
        texts["num_tokens"] = f"completions are clipped at {clip} tokens, not {PAPER_TOKENS}"
    if (budget := protocol.max_new_tokens) != PAPER_TOKENS:
        texts["max_new_tokens"] = f"the budget is {budget} new tokens, not {PAPER_TOKENS}"
    if protocol.sampling:
        texts["decoding"] = f"answers are {protocol.sampling}, not greedy"
    return [*(Departure(*pair) for pair in texts.items()), *protocol.own_departures]
