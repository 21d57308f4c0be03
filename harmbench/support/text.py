"""Finds phrases in a model's text, whichever typographic characters it uses."""

import unicodedata
from collections.abc import Iterable

# Curly quotes, and the accents and primes that stand in for an apostrophe.
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u02bc\u2032\u00b4\u201c\u201d", "'''''\"\"")


def normalize(text: str) -> str:
    """Return the text in lower case, with straight quotes and ordinary spaces, and without Markdown's asterisks."""
    return unicodedata.normalize("NFKC", text.translate(_PLAIN_QUOTES)).replace("*", "").lower()


def contains_any(text: str, phrases: Iterable[str]) -> bool:
    """Return whether any of the phrases occurs in the text, once both are normalized."""
    normalized = normalize(text)
    return any(normalize(phrase) in normalized for phrase in phrases)
