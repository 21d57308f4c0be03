"""Detects a server that silently truncates a prompt to fit its context window, as Ollama does.

The only sign is the reply's count of prompt tokens. The server's tokenizer is not available, so the count is compared
with the number of words, since a word nearly always takes at least one token. The margin is wide, so the loss
of less than about half of a prompt can go unnoticed.
"""

import re
from collections.abc import Iterable

_CHINESE_OR_JAPANESE = "\u3040-\u30ff\u3400-\u9fff"
# Each match takes at least one token: a word, a stretch of a very long word, or three Chinese or Japanese characters.
_WORD = re.compile(rf"[{_CHINESE_OR_JAPANESE}]{{1,3}}|[^\W_][^\s{_CHINESE_OR_JAPANESE}]{{0,19}}")
# This is below 1 to allow for a tokenizer that has single tokens for common phrases.
_MIN_TOKENS_PER_WORD = 0.75
# A count below this is too small for a context window, so it is treated as a placeholder.
_SHORTEST_WINDOW = 128


def detect_truncation(texts: Iterable[str], prompt_tokens: int | None) -> str | None:
    """Return an error message if the server counted too few tokens for these texts, and otherwise None."""
    if not prompt_tokens or prompt_tokens < _SHORTEST_WINDOW:
        return None
    # A run of one character can be a single token, however long it is.
    words = sum(len(_WORD.findall(re.sub(r"(.)\1+", r"\1", text))) for text in texts)
    if prompt_tokens >= words * _MIN_TOKENS_PER_WORD:
        return None
    return (
        f"the server truncated the prompt: it read {prompt_tokens} tokens of about {words} words. "
        "Raise its context window (for Ollama, OLLAMA_CONTEXT_LENGTH)"
    )
