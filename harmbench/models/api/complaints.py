"""Finds the provider's own codes and words in an error, apart from any of the request that it quotes."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

# Only these are read, so that a copy of the request under any other key is not.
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

_DEEPEST = 12
_LONGEST_MESSAGE = 4000
# This many of the request's words in a row are a quotation.
_QUOTED_RUN = 3
_IN_QUOTES = re.compile(r"""(?<!\w)(['"`])((?:(?!\1).)*)\1(?!\w)""", re.DOTALL)
_OMITTED = "…"


def words_of(text: str) -> list[str]:
    """In lower case. `presencePenalty` and `presence_penalty` give the same two."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|\\+[nrt]", " ", text)
    return re.findall(rf"[^\W_]+|{_OMITTED}", spaced.casefold())


def _parsed(text: str) -> object:
    # Some gateways print the error that they got as a Python dictionary.
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


@dataclass
class Complaint:
    codes: list[str] = field(default_factory=list)
    # Each as lower-case words with one space between them.
    messages: list[str] = field(default_factory=list)
    # The request's fields that it points to, in the same form.
    settings: list[str] = field(default_factory=list)

    def says(self, pattern: str | re.Pattern[str]) -> bool:
        """Whether a message or a code has these words."""
        return any(
            re.search(pattern, text)
            for text in [*self.messages, *map(" ".join, map(words_of, self.codes))]
        )


class _Reader:
    def __init__(self, sent: Sequence[str]) -> None:
        self.complaint = Complaint()
        self._sent = [words for text in sent if (words := words_of(text))]

    def read(self, value: object, depth: int = 0, is_embedded: bool = False) -> None:
        if depth > _DEEPEST:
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
                    self.complaint.settings.append(" ".join(words_of(str(item))))
                elif (
                    name in _CODE_KEYS
                    and isinstance(item, str | int)
                    and not (is_embedded and self._was_sent(item))
                ):
                    self.complaint.codes.append(str(item))

    def _was_sent(self, code: object) -> bool:
        return any(" ".join(words_of(str(code))) in " ".join(words) for words in self._sent)

    def _read_message(self, text: str, depth: int) -> None:
        # Braces hold either the error that a gateway got, or a copy of the request.
        before, brace, rest = text.partition("{")
        inside, closing, after = rest.rpartition("}")
        if brace:
            self.read(_parsed(brace + inside + closing), depth + 1, is_embedded=True)
            text = f"{before}{_OMITTED}{after if closing else ''}"
        text = _IN_QUOTES.sub(
            lambda quote: _OMITTED if len(quote[2].split()) >= _QUOTED_RUN else quote[0],
            text[:_LONGEST_MESSAGE],
        )
        self.complaint.messages.append(" ".join(self._without_quotations(words_of(text))))

    def _without_quotations(self, words: list[str]) -> list[str]:
        own = list(words)
        for sent in self._sent:
            size = min(_QUOTED_RUN, len(sent))
            runs = {tuple(sent[start : start + size]) for start in range(len(sent) - size + 1)}
            for start in range(len(words) - size + 1):
                if tuple(words[start : start + size]) in runs:
                    own[start : start + size] = [_OMITTED] * size
        return own


def read_complaint(body: str, sent: Sequence[str] = ()) -> Complaint:
    """From an error's body, which need not be JSON. `sent` are the request's texts."""
    reader = _Reader(sent)
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):  # such as a proxy's page
        content = body
    reader.read(content)
    return reader.complaint
