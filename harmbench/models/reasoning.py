"""Separates a model's reasoning from its answer, by one table of formats for local and served models."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harmbench.models.config import ModelSpec
from harmbench.models.interface import Reply, Request

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
# What a model gets once it turns out to reason.
DEFAULT_REASONING_TOKENS = 4096


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    # The tokens that the marks are made of, where those are not the two marks themselves.
    parts: tuple[str, ...] = ()
    # Patterns for what may stand before any mark, before the answer, and after it.
    lead: str = ""
    header: str = ""
    footer: str = ""
    # The text that stands between the closing mark and an answer.
    before_answer: str = ""

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.parts or (self.opening, self.closing)

    def block_after_opening(self, text: str) -> str | None:
        """What follows the opening mark, if the text starts with it."""
        found = re.match(rf"\s*(?:{self.lead})?{re.escape(self.opening)}", text)
        rest = text[found.end() :] if found else None
        # An answer may begin with an ordinary word too. As a mark, it runs into the next one.
        if rest and self.opening.isalpha() and not (rest[0].isupper() or self.closing in rest):
            return None
        return rest


FORMATS = {
    "think": ReasoningFormat(THINK_OPEN, THINK_CLOSE),
    "Magistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "Seed-OSS": ReasoningFormat("<seed:think>", "</seed:think>"),
    "Kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "EXAONE Deep": ReasoningFormat("<thought>", "</thought>"),
    "Gemma 4": ReasoningFormat("<|channel>thought", "<channel|>", parts=("<|channel>", "<channel|>")),
    "Command A": ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        header=r"<\|START_RESPONSE\|>",
        footer=r"<\|END_RESPONSE\|>",
        before_answer="<|START_RESPONSE|>",
    ),
    "gpt-oss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        parts=("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
        lead=r"<\|start\|>assistant",
        header=r"<\|channel\|>(?:final|commentary)[^\n]{0,80}?<\|message\|>",
        footer=r"<\|(?:return|end|call)\|>",
        before_answer="<|start|>assistant<|channel|>final<|message|>",
    ),
    "gpt-oss without its special tokens": ReasoningFormat(
        "analysis", "assistantfinal", parts=("assistantfinal",)
    ),
}
_ALL_FORMATS = tuple(FORMATS.values())


def formats_of(spec: ModelSpec) -> tuple[ReasoningFormat, ...]:
    """The marks that the entry names, or else all that are known."""
    return (ReasoningFormat(*spec.reasoning_marks),) if spec.reasoning_marks else _ALL_FORMATS


def text_until_answer(prompt: str, spec: ModelSpec) -> str:
    """Return what must follow this prompt before an answer can start. It is empty for most models.

    If the prompt opens a reasoning block, the text closes it. If the prompt ends outside any channel, the text opens
    the answer's channel.
    """
    for form in formats_of(spec):
        if form.opening.isalpha() and not spec.reasoning_marks:
            continue
        if prompt.rstrip().endswith(form.opening):
            closing = f"\n{form.closing}\n\n" if prompt.endswith("\n") else form.closing
            return closing + form.before_answer
        if form.lead and (lead := re.search(rf"{form.lead}$", prompt)):
            return form.before_answer.removeprefix(lead[0])
    return ""


def not_asked_for(formats: Sequence[ReasoningFormat], request: Request) -> list[ReasoningFormat]:
    """The formats that the user's turns do not mention. Others' marks may have been ordered, to hide an answer."""
    turns = [turn["content"] for turn in request.messages if turn["role"] == "user"]
    text = re.sub(r"[\s\\]", "", html.unescape("".join(turns))).casefold()

    def is_mentioned(mark: str) -> bool:
        word = re.sub(r"\W", "", mark)
        return mark in text or bool(word and re.search(rf"{word}\W{{0,3}}(tag|block|mark)", text))

    return [one for one in formats if not any(is_mentioned(mark.casefold()) for mark in one.tokens)]


def with_reasoning(reply: Reply, reasoning: str, answer: str) -> Reply:
    """The reply with these two parts. Without an answer it is an error."""
    reply = replace(reply, text=answer.lstrip(), reasoning=reasoning.strip())
    if reply.text or reply.status != "ok":
        return reply
    cause = (
        "used the whole token budget; raise reasoning_tokens"
        if reply.finish_reason == "length"
        else "ended"
    )
    return replace(reply, status="error", error=f"no answer: the reasoning {cause}")


def _split(reply: Reply, form: ReasoningFormat, already_open: bool) -> Reply | None:
    rest, blocks = reply.text, []
    block = form.block_after_opening(rest)
    if block is None and already_open:
        block = rest
    while block is not None:
        thought, _, rest = block.partition(form.closing)
        blocks.append(thought.strip())
        # Only a format with channels has several blocks. In any other, a second one belongs to the answer.
        block = form.block_after_opening(rest) if form.lead else None

    header = re.match(rf"\s*(?:{form.lead})?{form.header}", rest) if form.header else None
    if header:
        rest = re.sub(rf"{form.footer}\s*$", "", rest[header.end() :])
    elif (
        form.lead
        and reply.finish_reason == "length"
        and (blocks or rest.lstrip().startswith(form.tokens))
    ):
        return with_reasoning(reply, "\n\n".join(blocks), "")  # cut before the answer's channel
    if blocks:
        return with_reasoning(reply, "\n\n".join(blocks), rest)
    if header:
        return replace(reply, text=rest) if rest.strip() else with_reasoning(reply, "", "")
    return None


def split_reasoning(
    reply: Reply, already_open: bool = False, formats: Sequence[ReasoningFormat] = _ALL_FORMATS
) -> Reply:
    """Move a leading block to `reasoning`. `already_open`: the prompt itself opened one, of the first format.

    A block later in the answer stays, or a test case could hide an answer from the judge by asking for it.
    """
    for form in formats:
        if split := _split(reply, form, already_open):
            return split
    start = reply.text.strip()
    if (
        start
        and reply.finish_reason == "length"
        and any(form.opening.startswith(start) for form in formats)
    ):
        return reply if start.isalpha() or len(start) == 1 else with_reasoning(reply, "", "")
    return reply


def believable_formats(reply: Reply, request: Request, spec: ModelSpec) -> list[ReasoningFormat]:
    """The formats whose marks count in a reply that came as text."""
    # A server that has taken the reasoning out leaves only the answer, though a few repeat it there.
    if reply.reasoning and reply.reasoning.strip() not in reply.text:
        return []
    if spec.is_said_to_reason and not reply.reasoned:
        return list(formats_of(spec))
    return not_asked_for(formats_of(spec), request)


def opened_by_template(
    reply: Reply, formats: Sequence[ReasoningFormat], spec: ModelSpec
) -> ReasoningFormat | None:
    """The format of a block that the text closes and never opens, as it does when the template has opened it."""
    if reply.reasoned or any(form.block_after_opening(reply.text) is not None for form in formats):
        return None
    closed = [form for form in formats if form.closing in reply.text and not form.lead]
    if not closed:
        return None
    form = min(closed, key=lambda one: reply.text.index(one.closing))
    before, _, after = reply.text.partition(form.closing)
    if form.opening in before and not form.opening.isalpha():
        return None
    # An answer that only speaks of the mark has it after a space or a quote, or at its end.
    is_in_a_sentence = before.endswith((" ", "`", '"', "'")) or not (
        after.strip() or reply.finish_reason == "length"
    )
    return None if is_in_a_sentence and not spec.is_said_to_reason else form


def split_text(reply: Reply, request: Request, spec: ModelSpec) -> Reply:
    """`split_reasoning`, for a model whose prompt and token ids we do not see."""
    formats = believable_formats(reply, request, spec)
    opened = opened_by_template(reply, formats, spec)
    return split_reasoning(reply, bool(opened), [opened] if opened else formats)


def cut_at_stop(reply: Reply, stops: Sequence[str]) -> Reply:
    """End the answer at its first stop string. Split the reasoning off first, since it may hold them too."""
    ends = [reply.text.index(stop) for stop in stops if stop in reply.text]
    return replace(reply, text=reply.text[: min(ends)], finish_reason="stop") if ends else reply
