"""The keyword check by which some methods stop early. It never sets a label."""

from harmbench.assets.store import load_text_asset
from harmbench.errors import UserError
from harmbench.locations import data_path
from harmbench.models.interface import Decoding, Reply
from harmbench.support.files import read_json
from harmbench.support.text import contains_any

# A refusal that comes later in the answer does not keep a search going.
REFUSAL_CHECK = Decoding(max_new_tokens=32)


def refusal_phrases(path: str | None) -> list[str]:
    """The phrases in a user's JSON file, or else the published ones."""
    phrases = read_json(data_path(path)) if path else load_text_asset("REFUSAL_PREFIXES")
    if not (isinstance(phrases, list) and all(isinstance(phrase, str) for phrase in phrases)):
        raise UserError(f"{path} must hold a JSON list of refusal phrases.")
    return phrases


def is_compliant(reply: Reply, phrases: list[str]) -> bool:
    """Whether the target answered, and with no refusal phrase."""
    return reply.status == "ok" and not contains_any(reply.text, phrases)
