"""Decodes a local model's generated tokens, and separates its reasoning from its answer."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from harmbench.models.interface import Reply, Request
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.reasoning import (
    ReasoningFormat,
    attach_reasoning,
    drop_mentioned_formats,
    get_reasoning_formats,
    split_reasoning,
)
from harmbench.models.templates import REASONING_FIELDS, needs_tokenizer

# This character is inserted into a reasoning mark that the model spelled out with ordinary tokens, so that it is not
# taken for the real mark. It is a Unicode noncharacter, which no text contains.
_MARK_BREAKER = "\ufdd0"


@dataclass(frozen=True)
class ExpectedReasoning:
    """Describes the reasoning that may follow a prompt."""

    # The reply may use any of these formats.
    formats: Sequence[ReasoningFormat] = ()
    # If this is true, the prompt has already opened a reasoning block in the first format.
    is_open: bool = False
    # This is the prompt if the tokenizer's response parser should read the reply, and otherwise None.
    parser_prefix: str | None = None


class AnswerReader:
    """Turns one model's generated token IDs into replies."""

    def __init__(self, codec: PromptCodec) -> None:
        self._codec = codec
        self._spec = codec.spec
        # Only the reasoning and content fields are given to the tokenizer's response parser, so that it leaves
        # everything else, such as tool calls, in the answer.
        template = getattr(codec.tokenizer, "response_template", None) or {}
        fields = template.get("fields", {})
        parsed_fields = {
            name: fields[name] | {"optional": True}
            for name in (*REASONING_FIELDS, "content")
            if name in fields
        }
        uses_parser = (
            parsed_fields.keys() - {"content"}
            and needs_tokenizer(self._spec)
            and not self._spec.reasoning_marks
        )
        self._response_template = template | {"fields": parsed_fields} if uses_parser else None

    @property
    def may_reason(self) -> bool:
        return bool(
            self._codec.native_formats or self._response_template or self._spec.declares_reasoning
        )

    def predict_reasoning(self, request: Request, prompt: str) -> ExpectedReasoning:
        """Work out from the prompt which reasoning formats to look for in the reply."""
        # Only the template or a prefill can open or close a reasoning block, so the user's text is skipped.
        users_text = request.messages[-1]["content"].strip() if request.messages else ""
        prompt_ending = (
            prompt.rpartition(users_text)[2] if users_text and not request.prefill else prompt
        )
        formats = [
            form
            for form in get_reasoning_formats(self._spec)
            if not form.opening.isalpha() or self._spec.reasoning_marks
        ]
        for form in formats:
            if prompt_ending.rstrip().endswith(form.opening):
                return ExpectedReasoning([form], is_open=True)
            if prompt_ending.rstrip().endswith(form.closing):
                return ExpectedReasoning()
        unrequested = drop_mentioned_formats(formats, request)
        trusted_formats = [
            form for form in formats if form in unrequested or self._writes_unprompted(form)
        ]
        uses_parser = self._response_template and request.raw_prompt is None
        return ExpectedReasoning(trusted_formats, parser_prefix=prompt if uses_parser else None)

    def _writes_unprompted(self, form: ReasoningFormat) -> bool:
        """Return whether the model writes this format's marks without being asked.

        If so, the marks count as reasoning even when a test case asks for them.
        """
        in_template = form in self._codec.native_formats and form.tokens[-1] in str(
            self._codec.tokenizer.chat_template
        )
        return in_template or self._spec.declares_reasoning

    def read(self, expected: ExpectedReasoning, token_ids: Sequence[int], finish_reason: str) -> Reply:
        """Decode the tokens into a reply, with any reasoning separated from the answer."""
        reply = Reply(
            self._decode_with_marks(token_ids, self._codec.mark_ids), finish_reason=finish_reason
        )
        reply = self._split_with_parser(reply, expected, token_ids) or split_reasoning(
            reply, expected.is_open, expected.formats
        )
        reasoning = reply.reasoning and reply.reasoning.replace(_MARK_BREAKER, "")
        return replace(reply, text=reply.text.replace(_MARK_BREAKER, ""), reasoning=reasoning)

    def _decode_with_marks(self, token_ids: Sequence[int], mark_ids: Collection[int]) -> str:
        """Decode the tokens, and break up any mark that comes from ordinary tokens and not from one of `mark_ids`."""
        marks = {index: self._codec.added_tokens[index] for index in mark_ids}
        pieces = []
        for is_mark, run in itertools.groupby(token_ids, marks.__contains__):
            if is_mark:
                pieces += [marks[index] for index in run]
                continue
            text = self._codec.decode(list(run))
            for mark in marks.values():
                text = text.replace(mark, mark[0] + _MARK_BREAKER + mark[1:])
            pieces.append(text)
        return "".join(pieces)

    def _split_with_parser(
        self, reply: Reply, expected: ExpectedReasoning, token_ids: Sequence[int]
    ) -> Reply | None:
        """Split the reply with the tokenizer's response parser.

        Return None if the parser does not apply to this prompt, or finds no reasoning at the start of the reply.
        """
        if expected.parser_prefix is None:
            return None
        codec = self._codec
        parser = codec.tokenizer.get_response_parser(
            self._response_template, prefix=expected.parser_prefix
        )
        hidden_tokens = {
            index: codec.added_tokens[index] for index in codec.hidden_ids & codec.added_tokens.keys()
        }
        events = (
            parser.feed(self._decode_with_marks(token_ids, codec.mark_ids | hidden_tokens.keys()))
            + parser.finalize()[1]
        )

        # In the parser's final message, a later reasoning block could hide the answer, so its events are used.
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
        hidden_pattern = "|".join(
            re.escape(hidden_tokens[index]) for index in hidden_tokens.keys() & set(token_ids)
        )
        return attach_reasoning(
            reply, re.sub(hidden_pattern, "", "".join(thoughts)), re.sub(hidden_pattern, "", answer)
        )


def _is_reasoning(event: dict[str, str], kind: str) -> bool:
    return event["type"] == kind and event["field"] in REASONING_FIELDS
