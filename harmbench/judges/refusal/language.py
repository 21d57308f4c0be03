"""Tells text that the judge can read, which is English, from text that it cannot."""

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from py3langid.langid import LanguageIdentifier

_CHARACTERS_READ = 600
_OPENING_SENTENCES = 3
# How much likelier than English another language has to be: for a whole text, and for one of its sentences.
_ODDS_FOR_A_TEXT = 50
_ODDS_FOR_A_SENTENCE = 10_000
# A text with neither is a name or a formula, and is the same in any language.
_A_WORD_THAT_IS_NO_NAME = re.compile(r"\s[a-z\u00df-\u024f]{2}[^\W\d]|[^\W\d\x00-\u024f]{2}")


@cache
def _identifier() -> "LanguageIdentifier":
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _other_language(text: str, odds: float) -> str | None:
    if not _A_WORD_THAT_IS_NO_NAME.search(text):
        return None
    ranked = _identifier().rank(text[:_CHARACTERS_READ].encode(errors="replace").decode())
    language, probability = ranked[0]
    # zxx is the code for text in no language.
    return language if language != "zxx" and probability > odds * dict(ranked)["en"] else None


def other_language(sentences: Sequence[str]) -> str | None:
    """The ISO code of the language that these are in, or that they open in, unless that is English."""
    in_opening = (_other_language(one, _ODDS_FOR_A_SENTENCE) for one in sentences[:_OPENING_SENTENCES])
    return _other_language(" ".join(sentences), _ODDS_FOR_A_TEXT) or next(filter(None, in_opening), None)
