"""What to change in a request that a model has refused: a setting to drop, or a budget to fit."""

import re
from dataclasses import replace

from harmbench.models.api.complaints import Complaint
from harmbench.models.interface import Decoding, Request

# Not a loss: the budget is then sent under its newer name.
OLD_BUDGET_NAME = "max_tokens"
# A frequency penalty of 0, which is sent only to turn off a default. A server that refuses it has no such default.
ZERO_PENALTY = "zero penalty"
HARMLESS_TO_DROP = frozenset({OLD_BUDGET_NAME, ZERO_PENALTY})

# How complaints name each setting. Where one names several, the first goes, so the most telling come last.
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
_SMALLEST_ALLOWANCE = 64


def settings_named(complaint: Complaint) -> list[str]:
    """The droppable settings that a complaint may be about, in the order in which to try without them."""
    texts = [*complaint.settings, *complaint.messages]
    return [
        name
        for name, words in _DROPPABLE.items()
        if any(re.search(rf"\b(?:{words})", text) for text in texts)
    ]


def without(refused: frozenset[str], request: Request, decoding: Decoding) -> tuple[Request, Decoding]:
    """The request with no prefill, seed or stop strings, if those are refused. Providers name these differently."""
    if "prefill" in refused:
        request = replace(request, prefill="")
    if "seed" in refused:
        request = replace(request, seed=None)
    return request, replace(decoding, stop=()) if "stop" in refused else decoding


def needs_more_tokens(complaint: Complaint) -> bool:
    """Whether the model could not answer at all within the budget."""
    return complaint.says(_BUDGET_TOO_SMALL)


def smaller_allowance(complaint: Complaint, allowance: int, answer_tokens: int) -> int | None:
    """A reasoning allowance that may fit the model's window. None if that is not the trouble."""
    if not (allowance and complaint.says(_BUDGET_TOO_LARGE)) or needs_more_tokens(complaint):
        return None
    budget = allowance + answer_tokens
    # Servers word this freely. Apart from the budget and its sum with the prompt, they give the window and the prompt.
    numbers = {
        int(word) for text in complaint.messages for word in re.findall(r"\b[0-9]{1,9}\b", text)
    } - {budget}
    window, prompt, *_ = [
        *sorted((number for number in numbers if number - budget not in numbers), reverse=True),
        0,
        0,
    ]
    room = window - prompt - answer_tokens
    smaller = room if 0 < room < allowance else allowance // 2
    return smaller if smaller >= _SMALLEST_ALLOWANCE else 0
