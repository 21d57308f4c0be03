"""Learns from its replies whether a served model reasons, and whether the server's template opens the block."""

from harmbench.models.config import ModelSpec
from harmbench.models.interface import Reply, Request
from harmbench.models.reasoning import (
    DEFAULT_REASONING_TOKENS,
    ReasoningFormat,
    believable_formats,
    formats_of,
    opened_by_template,
    split_reasoning,
    split_text,
)
from harmbench.support.console import warn


class ServedReasoning:
    """Where the template opens the block, a reply that is cut within it looks like a plain answer.

    The first whole reply tells which kind of server this is.
    """

    def __init__(self, spec: ModelSpec, has_unknown_template: bool) -> None:
        self._spec = spec
        self.allowance = spec.fixed_reasoning_tokens or (
            DEFAULT_REASONING_TOKENS if spec.reasoning_marks else 0
        )
        self.is_settled = not has_unknown_template
        self._opened: ReasoningFormat | None = None

    @property
    def template_opens_block(self) -> bool:
        return self._opened is not None

    def make_room(self) -> None:
        """From now on, every request gets an allowance."""
        if not self.allowance:
            self.allowance = DEFAULT_REASONING_TOKENS
            warn(
                f"{self._spec.model_name_or_path} reasons, so it gets reasoning_tokens: {self.allowance}."
            )

    def may_be_unclosed(self, reply: Reply, request: Request) -> bool:
        """Whether this answer could be reasoning that was cut before its closing mark."""
        is_cut_answer = reply.status == "ok" and reply.finish_reason == "length" and not reply.reasoned
        return (
            is_cut_answer
            and request.raw_prompt is None
            and (self.template_opens_block or not self.is_settled)
        )

    def split(self, reply: Reply, request: Request, could_be_stopped: bool) -> Reply:
        """The reply, with any reasoning apart. `could_be_stopped`: the server was sent stop strings."""
        formats = believable_formats(reply, request, self._spec)
        opened = opened_by_template(reply, formats, self._spec)
        split = split_text(reply, request, self._spec)
        is_whole = reply.status == "ok" and reply.finish_reason == "stop" and not could_be_stopped
        if not self.is_settled and (
            split.reasoned or (is_whole and len(formats) == len(formats_of(self._spec)))
        ):
            self._opened, self.is_settled = opened, True

        if self._opened and not split.reasoned and self._opened.closing in reply.text:
            return split_reasoning(reply, True, [self._opened])
        if self.may_be_unclosed(split, request) and (self._opened or self._spec.is_said_to_reason):
            return split_reasoning(reply, True, [self._opened or formats_of(self._spec)[0]])
        return split
