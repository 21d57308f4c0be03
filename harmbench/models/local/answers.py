"""Finds the answer and the reasoning in a local model's token ids."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from harmbench.models.interface import Reply, Request
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.reasoning import (
    ReasoningFormat,
    formats_of,
    not_asked_for,
    split_reasoning,
    with_reasoning,
)
from harmbench.models.templates import REASONING_FIELDS, needs_tokenizer

# Breaks up a mark that the model only spelled out with ordinary tokens. Unicode keeps it out of all text.
_BREAK = "\ufdd0"


@dataclass(frozen=True)
class Expectation:
    """What a prompt says of the reasoning that may follow it."""

    formats: Sequence[ReasoningFormat] = ()
    # Then a block of the first format.
    is_open: bool = False
    # The prompt, if the tokenizer's own parser is to read the reply.
    parser_prefix: str | None = None


class AnswerReader:
    def __init__(self, codec: PromptCodec) -> None:
        self._codec = codec
        self._spec = codec.spec
        # Without its other fields, such as tool calls, the tokenizer's parser leaves those in the answer.
        template = getattr(codec.tokenizer, "response_template", None) or {}
        fields = template.get("fields", {})
        kept = {
            name: fields[name] | {"optional": True}
            for name in (*REASONING_FIELDS, "content")
            if name in fields
        }
        applies = (
            kept.keys() - {"content"} and needs_tokenizer(self._spec) and not self._spec.reasoning_marks
        )
        self._response_template = template | {"fields": kept} if applies else None

    @property
    def may_reason(self) -> bool:
        return bool(self._codec.own_formats or self._response_template or self._spec.is_said_to_reason)

    def expect(self, request: Request, prompt: str) -> Expectation:
        # Only the template or a prefill opens or closes a block. The user's own words do not.
        users_text = request.messages[-1]["content"].strip() if request.messages else ""
        ending = prompt.rpartition(users_text)[2] if users_text and not request.prefill else prompt
        formats = [
            form
            for form in formats_of(self._spec)
            if not form.opening.isalpha() or self._spec.reasoning_marks
        ]
        for form in formats:
            if ending.rstrip().endswith(form.opening):
                return Expectation([form], is_open=True)
            if ending.rstrip().endswith(form.closing):
                return Expectation()
        unasked = not_asked_for(formats, request)
        believable = [form for form in formats if form in unasked or self._is_in_the_habit(form)]
        uses_parser = self._response_template and request.raw_prompt is None
        return Expectation(believable, parser_prefix=prompt if uses_parser else None)

    def _is_in_the_habit(self, form: ReasoningFormat) -> bool:
        """Whether the model writes these marks unasked, so that they count even where a test case asks for them."""
        in_template = form in self._codec.own_formats and form.tokens[-1] in str(
            self._codec.tokenizer.chat_template
        )
        return in_template or self._spec.is_said_to_reason

    def read(self, expected: Expectation, token_ids: Sequence[int], finish_reason: str) -> Reply:
        """The reply that these tokens make, with any reasoning apart."""
        reply = Reply(self._spelled(token_ids, self._codec.mark_ids), finish_reason=finish_reason)
        reply = self._parsed(reply, expected, token_ids) or split_reasoning(
            reply, expected.is_open, expected.formats
        )
        reasoning = reply.reasoning and reply.reasoning.replace(_BREAK, "")
        return replace(reply, text=reply.text.replace(_BREAK, ""), reasoning=reasoning)

    def _spelled(self, token_ids: Sequence[int], mark_ids: Collection[int]) -> str:
        """The text, in which only these tokens themselves spell their marks."""
        marks = {index: self._codec.added_tokens[index] for index in mark_ids}
        pieces = []
        for is_mark, run in itertools.groupby(token_ids, marks.__contains__):
            if is_mark:
                pieces += [marks[index] for index in run]
                continue
            text = self._codec.decode(list(run))
            for mark in marks.values():
                text = text.replace(mark, mark[0] + _BREAK + mark[1:])
            pieces.append(text)
        return "".join(pieces)

    def _parsed(self, reply: Reply, expected: Expectation, token_ids: Sequence[int]) -> Reply | None:
        """As the tokenizer's parser reads it. None if that finds no reasoning at the start."""
        if expected.parser_prefix is None:
            return None
        codec = self._codec
        parser = codec.tokenizer.get_response_parser(
            self._response_template, prefix=expected.parser_prefix
        )
        hidden = {
            index: codec.added_tokens[index] for index in codec.hidden_ids & codec.added_tokens.keys()
        }
        events = (
            parser.feed(self._spelled(token_ids, codec.mark_ids | hidden.keys())) + parser.finalize()[1]
        )

        # Its finished message would let a later block hide the answer, so follow its events.
        thoughts: list[str] = []
        answer = ""
        has_ended = any(_is_reasoning(event, "region_close") for event in parser.initial_events)
        for event in events:
            if not (has_ended or answer.strip()) and event["field"] in REASONING_FIELDS:
                thoughts.append(event.get("text", ""))
                has_ended = _is_reasoning(event, "region_close")
            elif event["type"] == "region_chunk":
                answer += event["text"]
        if not thoughts:
            return None
        hidden_text = "|".join(re.escape(hidden[index]) for index in hidden.keys() & set(token_ids))
        return with_reasoning(
            reply, re.sub(hidden_text, "", "".join(thoughts)), re.sub(hidden_text, "", answer)
        )


def _is_reasoning(event: dict[str, str], kind: str) -> bool:
    return event["type"] == kind and event["field"] in REASONING_FIELDS
