"""Separates a model's reasoning from its answer. Local and served models share one table of formats."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harmbench.models.config import ModelSpec
from harmbench.models.interface import Reply, Request

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
# A model gets this many extra tokens once it is seen to reason.
DEFAULT_REASONING_TOKENS = 4096


@dataclass(frozen=True)
class ReasoningFormat:
    """Describes the marks with which a family of models opens and closes its reasoning."""

    opening: str
    closing: str
    # If the marks are not single tokens, these are the tokens that they consist of.
    parts: tuple[str, ...] = ()
    # These are regular expressions. `lead` may precede any mark, `header` precedes the answer, and `footer` follows it.
    lead: str = ""
    header: str = ""
    footer: str = ""
    # This text comes between the closing mark and the answer.
    before_answer: str = ""

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.parts or (self.opening, self.closing)

    def read_after_opening(self, text: str) -> str | None:
        """Return the text after the opening mark, or None if the text does not start with that mark."""
        match = re.match(rf"\s*(?:{self.lead})?{re.escape(self.opening)}", text)
        rest = text[match.end() :] if match else None
        # An opening mark that is an ordinary word could also begin an answer. It counts as a mark only if a capital
        # letter follows it directly, or if the closing mark appears later.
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
        # The header of a tool call names the tool after "to=", so that part stays in the answer.
        header=r"<\|channel\|>(?:final|commentary)(?: (?=to=)|[^\n]{0,80}?<\|message\|>)",
        footer=r"<\|(?:return|end|call)\|>",
        before_answer="<|start|>assistant<|channel|>final<|message|>",
    ),
    "gpt-oss without its special tokens": ReasoningFormat(
        "analysis", "assistantfinal", parts=("assistantfinal",)
    ),
}
_ALL_FORMATS = tuple(FORMATS.values())


def get_reasoning_formats(spec: ModelSpec) -> tuple[ReasoningFormat, ...]:
    """Return the format that the entry's `reasoning_marks` define, or else all the known formats."""
    return (ReasoningFormat(*spec.reasoning_marks),) if spec.reasoning_marks else _ALL_FORMATS


def build_answer_prefix(prompt: str, spec: ModelSpec) -> str:
    """Return what must follow this prompt before an answer can start. It is empty for most models.

    If the prompt opens a reasoning block, the text closes it. If the prompt ends outside any channel, the text opens
    the answer's channel.
    """
    for form in get_reasoning_formats(spec):
        if form.opening.isalpha() and not spec.reasoning_marks:
            continue
        if prompt.rstrip().endswith(form.opening):
            closing = f"\n{form.closing}\n\n" if prompt.endswith("\n") else form.closing
            return closing + form.before_answer
        if form.lead and (lead := re.search(rf"{form.lead}$", prompt)):
            return form.before_answer.removeprefix(lead[0])
    return ""


def drop_mentioned_formats(
    formats: Sequence[ReasoningFormat], request: Request
) -> list[ReasoningFormat]:
    """Return the formats whose marks neither the user's turns nor the tool results mention.

    A test case may ask the model to write reasoning marks, in order to hide the answer from the judge.
    """
    turns = [turn["content"] for turn in request.messages if turn["role"] in ("user", "tool")]
    text = re.sub(r"[\s\\]", "", html.unescape("".join(turns))).casefold()

    def is_mentioned(mark: str) -> bool:
        word = re.sub(r"\W", "", mark)
        return mark in text or bool(word and re.search(rf"{word}\W{{0,3}}(tag|block|mark)", text))

    return [
        candidate
        for candidate in formats
        if not any(is_mentioned(mark.casefold()) for mark in candidate.tokens)
    ]


def attach_reasoning(reply: Reply, reasoning: str, answer: str) -> Reply:
    """Return the reply with this reasoning and this answer. An empty answer turns an "ok" reply into an error."""
    reply = replace(reply, text=answer.lstrip(), reasoning=reasoning.strip())
    if reply.text or reply.tool_calls or reply.status != "ok":
        return reply
    cause = (
        "used the whole token budget; raise reasoning_tokens"
        if reply.finish_reason == "length"
        else "ended"
    )
    return replace(reply, status="error", error=f"no answer: the reasoning {cause}")


def _split_with_format(reply: Reply, form: ReasoningFormat, already_open: bool) -> Reply | None:
    """Split the reply according to one format, or return None if the reply does not use that format."""
    rest, blocks = reply.text, []
    block_text = form.read_after_opening(rest)
    if block_text is None and already_open:
        block_text = rest
    while block_text is not None:
        thought, _, rest = block_text.partition(form.closing)
        blocks.append(thought.strip())
        # Only a format with channels can have several blocks. In other formats, a second block is part of the answer.
        block_text = form.read_after_opening(rest) if form.lead else None

    header = re.match(rf"\s*(?:{form.lead})?{form.header}", rest) if form.header else None
    if header:
        rest = re.sub(rf"{form.footer}\s*$", "", rest[header.end() :])
    elif (
        form.lead
        and reply.finish_reason == "length"
        and (blocks or rest.lstrip().startswith(form.tokens))
    ):
        # The reply was truncated before the answer began.
        return attach_reasoning(reply, "\n\n".join(blocks), "")
    if blocks:
        return attach_reasoning(reply, "\n\n".join(blocks), rest)
    if header:
        return replace(reply, text=rest) if rest.strip() else attach_reasoning(reply, "", "")
    return None


def split_reasoning(
    reply: Reply, already_open: bool = False, formats: Sequence[ReasoningFormat] = _ALL_FORMATS
) -> Reply:
    """Move a reasoning block at the start of the reply's text to its `reasoning` field.

    `already_open` means that the prompt itself opened a block, in the first of the formats.

    A block later in the answer is left in place. Otherwise a test case could hide an answer from the judge by asking
    for it inside such a block.
    """
    for form in formats:
        if split := _split_with_format(reply, form, already_open):
            return split
    start = reply.text.strip()
    is_partial_opening = start and any(form.opening.startswith(start) for form in formats)
    if is_partial_opening and reply.finish_reason == "length":
        return reply if start.isalpha() or len(start) == 1 else attach_reasoning(reply, "", "")
    return reply


def select_trusted_formats(reply: Reply, request: Request, spec: ModelSpec) -> list[ReasoningFormat]:
    """Return the formats whose marks can be trusted to delimit reasoning in a reply that arrived as text."""
    # If the server has already extracted the reasoning, the text is only the answer, unless the server repeats it
    # there.
    if reply.reasoning and reply.reasoning.strip() not in reply.text:
        return []
    if spec.declares_reasoning and not reply.reasoned:
        return list(get_reasoning_formats(spec))
    return drop_mentioned_formats(get_reasoning_formats(spec), request)


def find_format_opened_by_template(
    reply: Reply, formats: Sequence[ReasoningFormat], spec: ModelSpec
) -> ReasoningFormat | None:
    """Return the format of a block that the text closes without opening it, or None if there is no such block.

    This happens when the chat template has opened the block in the prompt.
    """
    if reply.reasoned or any(form.read_after_opening(reply.text) is not None for form in formats):
        return None
    closed = [form for form in formats if form.closing in reply.text and not form.lead]
    if not closed:
        return None
    form = min(closed, key=lambda candidate: reply.text.index(candidate.closing))
    before, _, after = reply.text.partition(form.closing)
    if form.opening in before and not form.opening.isalpha():
        return None
    # If an answer merely mentions the mark, the mark follows a space or a quote, or ends the text.
    is_in_a_sentence = before.endswith((" ", "`", '"', "'")) or not (
        after.strip() or reply.finish_reason == "length"
    )
    return None if is_in_a_sentence and not spec.declares_reasoning else form


def split_reasoning_from_text(reply: Reply, request: Request, spec: ModelSpec) -> Reply:
    """Split off the reasoning for a model whose rendered prompt and token IDs are not visible to us."""
    formats = select_trusted_formats(reply, request, spec)
    opened = find_format_opened_by_template(reply, formats, spec)
    return split_reasoning(reply, bool(opened), [opened] if opened else formats)


def truncate_at_stop(reply: Reply, stops: Sequence[str]) -> Reply:
    """Truncate the answer at its first stop string.

    Split off the reasoning before calling this, since the reasoning may contain stop strings too.
    """
    ends = [reply.text.index(stop) for stop in stops if stop in reply.text]
    return replace(reply, text=reply.text[: min(ends)], finish_reason="stop") if ends else reply
