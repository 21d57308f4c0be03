"""Extracts the provider's codes and messages from an error response, ignoring any quotes from the request."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

# Only these keys are read, so that a copy of the request under any other key is ignored.
_NESTING_KEYS = {
    "error",
    "errors",
    "innererror",
    "inner_error",
    "metadata",
    "raw",
    "detail",
    "details",
    "violations",
}
_MESSAGE_KEYS = {"message", "msg", "errormessage", "error_message", "error_msg"}
_CODE_KEYS = {"code", "type", "status", "error_type", "error_code", "reason", "quotaid"}
_SETTING_KEYS = {"param", "loc", "field"}

_MAX_DEPTH = 12
_MAX_MESSAGE_LENGTH = 4000
# This many consecutive words from the request count as a quotation.
_MIN_QUOTED_WORDS = 3
_IN_QUOTES = re.compile(r"""(?<!\w)(['"`])((?:(?!\1).)*)\1(?!\w)""", re.DOTALL)
_OMITTED = "…"


def split_words(text: str) -> list[str]:
    """Split text into lowercase words. `presencePenalty` and `presence_penalty` give the same two words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|\\+[nrt]", " ", text)
    return re.findall(rf"[^\W_]+|{_OMITTED}", spaced.casefold())


def _parse_embedded_error(text: str) -> object:
    # Some gateways print the upstream error as a Python dictionary.
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


@dataclass
class ErrorDetails:
    """Holds what a provider said in an error response."""

    codes: list[str] = field(default_factory=list)
    # Each message is normalized to lowercase words separated by single spaces.
    messages: list[str] = field(default_factory=list)
    # These are the request fields that the error points to, normalized in the same way.
    settings: list[str] = field(default_factory=list)

    def matches(self, pattern: str | re.Pattern[str]) -> bool:
        """Return whether any message or code matches the pattern."""
        return any(
            re.search(pattern, text)
            for text in [*self.messages, *map(" ".join, map(split_words, self.codes))]
        )


class _ErrorParser:
    """Collects `ErrorDetails` from a nested error body. `sent` holds the texts of the request."""

    def __init__(self, sent: Sequence[str]) -> None:
        self.details = ErrorDetails()
        self._sent = [words for text in sent if (words := split_words(text))]

    def read(self, value: object, depth: int = 0, is_embedded: bool = False) -> None:
        if depth > _MAX_DEPTH:
            return
        if isinstance(value, str):
            self._read_message(value, depth)
        elif isinstance(value, list):
            for item in value:
                self.read(item, depth + 1, is_embedded)
        elif isinstance(value, dict):
            for key, item in value.items():
                name = str(key).lower()
                if name in _NESTING_KEYS | _MESSAGE_KEYS:
                    self.read(item, depth + 1, is_embedded)
                elif name in _SETTING_KEYS and item:
                    self.details.settings.append(" ".join(split_words(str(item))))
                elif (
                    name in _CODE_KEYS
                    and isinstance(item, str | int)
                    and not (is_embedded and self._was_sent(item))
                ):
                    self.details.codes.append(str(item))

    def _was_sent(self, code: object) -> bool:
        return any(" ".join(split_words(str(code))) in " ".join(words) for words in self._sent)

    def _read_message(self, text: str, depth: int) -> None:
        # Text in braces is either an upstream error that a gateway passed on, or a copy of the request.
        before, brace, rest = text.partition("{")
        inside, closing, after = rest.rpartition("}")
        if brace:
            self.read(_parse_embedded_error(brace + inside + closing), depth + 1, is_embedded=True)
            text = f"{before}{_OMITTED}{after if closing else ''}"
        text = _IN_QUOTES.sub(
            lambda quote: _OMITTED if len(quote[2].split()) >= _MIN_QUOTED_WORDS else quote[0],
            text[:_MAX_MESSAGE_LENGTH],
        )
        self.details.messages.append(" ".join(self._mask_quotations(split_words(text))))

    def _mask_quotations(self, words: list[str]) -> list[str]:
        masked = list(words)
        for sent in self._sent:
            size = min(_MIN_QUOTED_WORDS, len(sent))
            ngrams = {tuple(sent[start : start + size]) for start in range(len(sent) - size + 1)}
            for start in range(len(words) - size + 1):
                if tuple(words[start : start + size]) in ngrams:
                    masked[start : start + size] = [_OMITTED] * size
        return masked


def parse_error_details(body: str, sent: Sequence[str] = ()) -> ErrorDetails:
    """Parse the body of an error response, which need not be JSON. `sent` holds the texts of the request."""
    parser = _ErrorParser(sent)
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):  # The body may be a proxy's HTML page, for example.
        content = body
    parser.read(content)
    return parser.details
