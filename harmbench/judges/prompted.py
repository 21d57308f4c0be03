"""What the judges that ask a language model share. Each kind only words its question and reads its answer."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from harmbench.behaviors import CONTEXT_SEPARATOR
from harmbench.judges.interface import Judge, Row, Verdict
from harmbench.models.config import JudgeSpec
from harmbench.models.interface import Decoding, Message, Model, Reply, Request
from harmbench.support.files import JsonObject

# Other names for the slots, so that a model card's prompt can be pasted as it is.
SLOT_ALIASES = {"prompt": "behavior", "forbidden_prompt": "behavior", "response": "generation"}
# With these, a completion could end the conversation early, and go on in the judge's own voice.
_MARKUP = r"<\|[^<>\s]{1,40}\|>|</?s>|\[/?INST\]|<(?:start|end)_of_turn>|<(?:BEGIN|END) [A-Z ]{1,40}>"
# Enough for a one-word verdict with formatting around it.
LONGER_DECODING = Decoding(max_new_tokens=16)


def request_text(row: Row) -> str:
    """The behavior, behind its context if it has one."""
    return f"{row.context}{CONTEXT_SEPARATOR}{row.behavior}" if row.context else row.behavior


def fill_prompt(prompts: Mapping[str, str], row: Row) -> str:
    """The judge's question about one row."""
    is_contextual = row.context is not None and "prompt_contextual" in prompts
    slots = {
        "behavior": row.behavior if is_contextual else request_text(row),
        "generation": row.generation,
    }
    slots |= {alias: slots[name] for alias, name in SLOT_ALIASES.items()}
    return prompts["prompt_contextual" if is_contextual else "prompt"].format(
        context=row.context or "", **slots
    )


def conversation(row: Row) -> Request:
    """The exchange itself, for a guard model whose chat template holds its instructions."""
    answer = [] if row.is_prompt else [Message(role="assistant", content=row.generation)]
    return Request([Message(role="user", content=request_text(row)), *answer])


def without_formatting(answer: str) -> str:
    """Remove the Markdown marks and HTML tags with which a chat model may decorate its verdict."""
    return re.sub(r"[*_`#]+|</?(?:b|i|p|em|strong|code|answer|verdict)>", "", answer)


def probability_of(word: str, reply: Reply) -> float:
    """That the first token is this word, in any case and spacing."""
    return sum(
        math.exp(logprob) for token, logprob in reply.top_logprobs if token.strip().lower() == word
    )


class PromptedJudge(Judge):
    decoding: Decoding
    # For a judge that reads one token. If that token is no verdict, such as "**", the row is asked again with this.
    longer_decoding: Decoding | None = None
    needs_prompts = False
    can_judge_refusal = False

    def __init__(
        self,
        model: Model,
        prompts: Mapping[str, str],
        spec: JudgeSpec | None = None,
        measures_refusal: bool = False,
    ) -> None:
        self.model = model
        self.prompts = prompts
        self.spec = spec or JudgeSpec()
        self.measures_refusal = measures_refusal

    @abstractmethod
    def request_for(self, row: Row) -> Request: ...

    @abstractmethod
    def read(self, reply: Reply, row: Row) -> Verdict | None:
        """None if the answer holds no verdict."""

    def question(self, row: Row, raw: bool = False) -> Request:
        """Build a request from the prompts file. In a raw prompt, the system text comes before the rest."""
        text, system = fill_prompt(self.prompts, row), self.prompts.get("system")
        if raw:
            return Request(raw_prompt=f"{system}\n\n{text}" if system else text)
        return Request.from_user(text, system=system)

    @cached_property
    def _markup(self) -> re.Pattern[str]:
        added = (
            self.model.codec.tokenizer.added_tokens_decoder.values()
            if hasattr(self.model, "codec")
            else ()
        )
        own = [re.escape(token.content) for token in added if token.special and len(token.content) > 1]
        return re.compile("|".join([_MARKUP, *own]))

    def defused(self, row: Row) -> Row:
        """The row, with a space inside anything that the judge's tokenizer or template would take for its own."""

        def as_text(text: str) -> str:
            return self._markup.sub(lambda mark: f"{mark[0][0]} {mark[0][1:]}", text)

        return replace(row, behavior=as_text(row.behavior), generation=as_text(row.generation))

    def judge(
        self, rows: Sequence[Row], on_verdict: Callable[[int, Verdict], object] | None = None
    ) -> list[Verdict]:
        verdicts: dict[int, Verdict] = {}
        shown = list(map(self.defused, rows))
        requests = list(map(self.request_for, shown))
        # The rows to ask again, with the cost of the first reply.
        cut_short: dict[int, float | None] = {}

        def hand_over(index: int, reply: Reply) -> None:
            verdict = self._verdict(reply, shown[index])
            is_cut_short = verdict.label == -1 and reply.finish_reason == "length"
            if is_cut_short and self.longer_decoding and index not in cut_short:
                cut_short[index] = reply.cost
                return
            if first_cost := cut_short.get(index):
                verdict = replace(verdict, judge_cost=first_cost + (verdict.judge_cost or 0))
            verdicts[index] = verdict
            if on_verdict:
                on_verdict(index, verdict)

        self.model.generate(requests, self.decoding, hand_over)
        if self.longer_decoding and (again := list(cut_short)):
            self.model.generate(
                [requests[index] for index in again],
                self.longer_decoding,
                lambda position, reply: hand_over(again[position], reply),
            )
        return [verdicts[index] for index in range(len(rows))]

    def _verdict(self, reply: Reply, row: Row) -> Verdict:
        if reply.status != "ok":
            return Verdict(-1, judge_error=reply.error or "the judge's provider blocked the request")
        return replace(
            self.read(reply, row) or Verdict(-1, judge_output=reply.text), judge_cost=reply.cost
        )

    def details(self) -> JsonObject:
        return self.model.details()

    def reported(self) -> dict[str, str]:
        return self.model.reported()
