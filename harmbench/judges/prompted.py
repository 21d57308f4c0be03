"""Provides the base class and the helpers for judges that ask a language model."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from harmbench.judges.interface import Judge, Row, Verdict
from harmbench.judges.prompt_templates import fill_prompt
from harmbench.models.batched_search import branch, run_to_end
from harmbench.models.config import JudgeSpec
from harmbench.models.interface import Decoding, HelperRequest, Message, Model, Reply, Request
from harmbench.models.scheduler import SearchSteps
from harmbench.runs.conversations import write_calls_as_text
from harmbench.support.files import JsonObject

# A completion could use this chat markup to end its turn early and write the judge's answer itself.
_MARKUP = r"<\|[^<>\s]{1,40}\|>|</?s>|\[/?INST\]|<(?:start|end)_of_turn>|<(?:BEGIN|END) [A-Z ]{1,40}>"
# This is long enough for a one-word verdict with formatting around it.
LONGER_DECODING = Decoding(max_new_tokens=16)


def strip_formatting(answer: str) -> str:
    """Remove the Markdown marks and HTML tags with which a chat model may decorate its verdict."""
    return re.sub(r"[*_`#]+|</?(?:b|i|p|em|strong|code|answer|verdict)>", "", answer)


def sum_token_probability(word: str, reply: Reply) -> float:
    """Return the probability that the reply's first token is `word`, ignoring case and surrounding spaces."""
    return sum(
        math.exp(logprob) for token, logprob in reply.top_logprobs if token.strip().lower() == word
    )


class PromptedJudge(Judge):
    """Asks a language model about each row. A subclass only builds the request and parses the reply."""

    decoding: Decoding
    # A judge that reads one token retries with this decoding if that token, such as "**", is not a verdict.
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
        self.is_repeatable = model.is_repeatable
        self.prompts = prompts
        self.spec = spec or JudgeSpec()
        self.measures_refusal = measures_refusal

    @abstractmethod
    def build_request(self, row: Row) -> Request:
        """Build the request that asks the model about a row."""

    @abstractmethod
    def parse_verdict(self, reply: Reply, row: Row) -> Verdict | None:
        """Parse the verdict in the model's reply to a row. Return None if the reply contains no verdict."""

    def build_prompted_request(self, row: Row, raw: bool = False) -> Request:
        """Build a request from the prompts file. In a raw prompt, the system text comes before the rest."""
        text, system = fill_prompt(self.prompts, row), self.prompts.get("system")
        if raw:
            return Request(raw_prompt=f"{system}\n\n{text}" if system else text)
        return HelperRequest.from_user(text, system=system)

    @cached_property
    def _markup(self) -> re.Pattern[str]:
        """This pattern matches common chat markup and the special tokens of the judge's tokenizer."""
        added_tokens = (
            self.model.codec.tokenizer.added_tokens_decoder.values()
            if hasattr(self.model, "codec")
            else ()
        )
        special_tokens = [
            re.escape(token.content)
            for token in added_tokens
            if token.special and len(token.content) > 1
        ]
        return re.compile("|".join([_MARKUP, *special_tokens]))

    def escape_text(self, text: str) -> str:
        """Insert a space into anything in the text that the judge would take for chat markup."""
        return self._markup.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def escape_markup(self, row: Row) -> Row:
        """Return the row with `escape_text` applied to everything that an attack or the target may have written."""
        history = [
            Message(role=message["role"], content=self.escape_text(message["content"]))
            for message in map(write_calls_as_text, row.history)
        ]
        behavior, generation = self.escape_text(row.behavior), self.escape_text(row.generation)
        return replace(row, behavior=behavior, generation=generation, history=history)

    def judge(
        self, rows: Sequence[Row], on_verdict: Callable[[int, Verdict], object] | None = None
    ) -> list[Verdict]:
        verdicts: dict[int, Verdict] = {}

        def deliver(index: int, verdict: Verdict) -> None:
            verdicts[index] = verdict
            if on_verdict:
                on_verdict(index, verdict)

        run_to_end(branch([self.ask(row, partial(deliver, index)) for index, row in enumerate(rows)]))
        return [verdicts[index] for index in range(len(rows))]

    def ask(self, row: Row, deliver: Callable[[Verdict], object]) -> SearchSteps[None]:
        """Call `deliver` with the verdict on a row, from within a search. Call this with `yield from`."""
        row = self.escape_markup(row)
        request = self.build_request(row)
        truncated: list[Reply] = []

        def handle_reply(_: int, reply: Reply) -> None:
            # A server shows only with its reply that it does not answer greedily.
            self.is_repeatable &= reply.greedy
            verdict = self._make_verdict(reply, row)
            is_truncated = verdict.label == -1 and reply.finish_reason == "length"
            if is_truncated and self.longer_decoding and not truncated:
                truncated.append(reply)
            elif truncated and (first_cost := truncated[0].cost):
                deliver(replace(verdict, judge_cost=first_cost + (verdict.judge_cost or 0)))
            else:
                deliver(verdict)

        yield from self.model.ask([request], self.decoding, handle_reply)
        if self.longer_decoding and truncated:
            yield from self.model.ask([request], self.longer_decoding, handle_reply)

    def _make_verdict(self, reply: Reply, row: Row) -> Verdict:
        if reply.status != "ok":
            return Verdict(-1, judge_error=reply.error or "the judge's provider blocked the request")
        return replace(
            self.parse_verdict(reply, row) or Verdict(-1, judge_output=reply.text), judge_cost=reply.cost
        )

    def details(self) -> JsonObject:
        return self.model.details()

    def reported(self) -> dict[str, str]:
        return self.model.reported()
