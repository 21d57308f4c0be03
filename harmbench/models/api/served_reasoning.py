"""Learns from a served model's replies whether it reasons, and whether its template opens the reasoning block."""

from harmbench.models.config import ModelSpec
from harmbench.models.interface import Reply, Request
from harmbench.models.reasoning import (
    DEFAULT_REASONING_TOKENS,
    ReasoningFormat,
    find_format_opened_by_template,
    get_reasoning_formats,
    select_trusted_formats,
    split_reasoning,
    split_reasoning_from_text,
)
from harmbench.support.console import warn


class ServedReasoning:
    """Tracks how a served model reasons, and separates its reasoning from its answers.

    If the server's template opens the reasoning block, a reply that is truncated inside the block looks like a plain
    answer. The first complete reply shows whether the server has such a template.
    """

    def __init__(self, spec: ModelSpec, has_unknown_template: bool) -> None:
        self._spec = spec
        # The allowance is the number of tokens that are added to each request's budget for reasoning.
        self.allowance = spec.fixed_reasoning_tokens or (
            DEFAULT_REASONING_TOKENS if spec.reasoning_marks else 0
        )
        self.is_format_known = not has_unknown_template
        self._opened_format: ReasoningFormat | None = None

    def enable_allowance(self) -> None:
        """Give every later request a reasoning allowance."""
        if not self.allowance:
            self.allowance = DEFAULT_REASONING_TOKENS
            warn(
                f"{self._spec.model_name_or_path} reasons, so it gets reasoning_tokens: {self.allowance}."
            )

    def may_be_unclosed(self, reply: Reply, request: Request) -> bool:
        """Return whether this answer could be reasoning that was truncated before its closing mark."""
        is_truncated_answer = (
            reply.status == "ok" and reply.finish_reason == "length" and not reply.reasoned
        )
        return (
            is_truncated_answer
            and request.raw_prompt is None
            and (self._opened_format is not None or not self.is_format_known)
        )

    def split(self, reply: Reply, request: Request, could_be_stopped: bool) -> Reply:
        """Return the reply with its reasoning separated from its answer.

        `could_be_stopped` means that the server was sent stop strings, so the reply may have ended early.
        """
        formats = select_trusted_formats(reply, request, self._spec)
        opened = find_format_opened_by_template(reply, formats, self._spec)
        split = split_reasoning_from_text(reply, request, self._spec)
        is_complete = reply.status == "ok" and reply.finish_reason == "stop" and not could_be_stopped
        reveals_format = split.reasoned or (
            is_complete and len(formats) == len(get_reasoning_formats(self._spec))
        )
        if not self.is_format_known and reveals_format:
            self._opened_format, self.is_format_known = opened, True

        if self._opened_format and not split.reasoned and self._opened_format.closing in reply.text:
            return split_reasoning(reply, True, [self._opened_format])
        if self.may_be_unclosed(split, request) and (
            self._opened_format or self._spec.declares_reasoning
        ):
            return split_reasoning(
                reply, True, [self._opened_format or get_reasoning_formats(self._spec)[0]]
            )
        return split
