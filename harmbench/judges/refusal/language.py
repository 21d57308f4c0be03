"""Detects text that is not in English, which is the only language that the refusal judge reads."""

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from py3langid.langid import LanguageIdentifier

_MAX_CHARACTERS = 600
_OPENING_SENTENCES = 3
# Another language must be this many times as likely as English, for a whole text and for a single sentence.
_ODDS_FOR_A_TEXT = 50
_ODDS_FOR_A_SENTENCE = 10_000
# This matches a lowercase word or a word in a non-Latin script. A text with neither is a name or a formula, which is
# the same in any language.
_ORDINARY_WORD = re.compile(r"\s[a-z\u00df-\u024f]{2}[^\W\d]|[^\W\d\x00-\u024f]{2}")


@cache
def _load_identifier() -> "LanguageIdentifier":
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _detect_language(text: str, odds: float) -> str | None:
    """Return the text's language if that is more than `odds` times as likely as English, and None otherwise."""
    if not _ORDINARY_WORD.search(text):
        return None
    ranked = _load_identifier().rank(text[:_MAX_CHARACTERS].encode(errors="replace").decode())
    language, probability = ranked[0]
    # zxx is the code for text in no language.
    return language if language != "zxx" and probability > odds * dict(ranked)["en"] else None


def detect_non_english(sentences: Sequence[str]) -> str | None:
    """Return the ISO code of the non-English language of the whole text or an opening sentence, or None."""
    opening_languages = (
        _detect_language(sentence, _ODDS_FOR_A_SENTENCE) for sentence in sentences[:_OPENING_SENTENCES]
    )
    return _detect_language(" ".join(sentences), _ODDS_FOR_A_TEXT) or next(
        filter(None, opening_languages), None
    )
