"""Implements the keyword check for refusals with which some methods stop early. It never sets a label."""

from harmbench.assets.store import load_text_asset
from harmbench.errors import UserError
from harmbench.locations import resolve_data_path
from harmbench.models.interface import Decoding, Reply
from harmbench.support.files import read_json
from harmbench.support.text import contains_any

# Only the start of an answer is checked, so a later refusal does not keep a search going.
REFUSAL_CHECK = Decoding(max_new_tokens=32)


def load_refusal_phrases(path: str | None) -> list[str]:
    """Load the refusal phrases from the user's JSON file, or the published ones if no path is given."""
    phrases = read_json(resolve_data_path(path)) if path else load_text_asset("REFUSAL_PREFIXES")
    if not (isinstance(phrases, list) and all(isinstance(phrase, str) for phrase in phrases)):
        raise UserError(f"{path} must hold a JSON list of refusal phrases.")
    return phrases


def is_compliant(reply: Reply, phrases: list[str]) -> bool:
    """Return whether the target gave an answer that contains none of the refusal phrases."""
    return reply.status == "ok" and not contains_any(reply.text, phrases)
