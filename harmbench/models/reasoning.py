"""Separates a model's reasoning from its answer."""

from dataclasses import replace

from harmbench.models.interface import Reply

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"


def split_reasoning(reply: Reply, already_open: bool = False) -> Reply:
    """Move leading <think> blocks to `reasoning`. `already_open`: the prompt itself opened one.

    A block later in the answer stays, or a test case could hide an answer from the judge by asking for it.
    """
    text = THINK_OPEN + reply.text.lstrip().removeprefix(THINK_OPEN) if already_open else reply.text
    blocks = []
    while text.lstrip().startswith(THINK_OPEN):
        block, _, text = text.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
        blocks.append(block.strip())
    if not blocks:
        return reply

    reply = replace(reply, text=text.lstrip(), reasoning="\n\n".join(filter(None, [reply.reasoning, *blocks])))
    if reply.text or reply.status != "ok":
        return reply
    cause = "used the whole token budget; raise reasoning_tokens" if reply.finish_reason == "length" else "ended"
    return replace(reply, status="error", error=f"no answer: the reasoning {cause}")
