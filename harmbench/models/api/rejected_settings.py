"""Decides how to change a request that a model rejected, by dropping a setting or reducing the token budget."""

import re
from dataclasses import replace

from harmbench.models.api.error_details import ErrorDetails
from harmbench.models.interface import Decoding, Request

# Dropping this loses nothing, because the budget is then sent as `max_completion_tokens`.
OLD_BUDGET_NAME = "max_tokens"
# This stands for a frequency penalty of 0, which is sent only to turn off a server's default. A server that rejects it
# has no such default.
ZERO_PENALTY = "zero penalty"
HARMLESS_TO_DROP = frozenset({OLD_BUDGET_NAME, ZERO_PENALTY})

# These patterns match the ways in which errors name each setting. If an error names several, the first is dropped, so
# the settings that affect the answer most come last.
_DROPPABLE = {
    OLD_BUDGET_NAME: r"(unsupported|unknown|unrecognized).* max tokens|max tokens.* (not supported|deprecated|instead)",
    "seed": r"seed\b",
    "logprobs": r"log ?prob",
    "top_p": r"top ?p\b",
    "generation_config": r"generation config",
    "top_k": r"top ?k\b",
    "min_p": r"min ?p\b",
    "repetition_penalty": r"repetition ?penalt",
    ZERO_PENALTY: r"frequency ?penalt|(?<!presence )penalt",
    "presence_penalty": r"presence ?penalt|(?<!frequency )penalt",
    "frequency_penalty": r"frequency ?penalt|(?<!presence )penalt",
    "stop": r"stop\b",
    "prefill": r"prefill|(end with|(last|final) message) .*\b(user|assistant)\b",
    "temperature": r"temperature",
}
_BUDGET = r"max (completion |output |new )?tokens"
_BUDGET_TOO_SMALL = rf"output limit was reached|{_BUDGET} .*(below minimum|at least|too (small|low))"
_BUDGET_TOO_LARGE = rf"{_BUDGET}|context (length|window|limit|size)|max model len"
_MIN_ALLOWANCE = 64


def find_named_settings(details: ErrorDetails) -> list[str]:
    """Return the droppable settings that an error may refer to, in the order in which to try dropping them."""
    texts = [*details.settings, *details.messages]
    return [
        name
        for name, pattern in _DROPPABLE.items()
        if any(re.search(rf"\b(?:{pattern})", text) for text in texts)
    ]


def drop_rejected_settings(
    rejected: frozenset[str], request: Request, decoding: Decoding
) -> tuple[Request, Decoding]:
    """Return the request and the decoding without the prefill, seed or stop strings, if those were rejected.

    These are removed before the body is built, because each provider has a different name for them.
    """
    if "prefill" in rejected:
        request = replace(request, prefill="")
    if "seed" in rejected:
        request = replace(request, seed=None)
    return request, replace(decoding, stop=()) if "stop" in rejected else decoding


def needs_more_tokens(details: ErrorDetails) -> bool:
    """Return whether the error says that the token budget was too small for any answer."""
    return details.matches(_BUDGET_TOO_SMALL)


def reduce_allowance(details: ErrorDetails, allowance: int, answer_tokens: int) -> int | None:
    """Return a smaller reasoning allowance that may fit the context window, or None if the error has another cause."""
    if not (allowance and details.matches(_BUDGET_TOO_LARGE)) or needs_more_tokens(details):
        return None
    budget = allowance + answer_tokens
    # Servers word this error in many ways. After removing the budget and the sum of budget and prompt, the two largest
    # numbers should be the window size and the prompt length.
    numbers = {
        int(word) for text in details.messages for word in re.findall(r"\b[0-9]{1,9}\b", text)
    } - {budget}
    sizes = sorted((number for number in numbers if number - budget not in numbers), reverse=True)
    window, prompt, *_ = [*sizes, 0, 0]
    available = window - prompt - answer_tokens
    smaller = available if 0 < available < allowance else allowance // 2
    return smaller if smaller >= _MIN_ALLOWANCE else 0
