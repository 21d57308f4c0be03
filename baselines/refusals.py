"""The keyword check by which some methods stop early. It never sets a label."""

from harmbench.assets.store import load_text_asset
from harmbench.errors import UserError
from harmbench.files import read_json
from harmbench.locations import data_path
from harmbench.models.interface import Reply


def refusal_phrases(path: str | None) -> list[str]:
    phrases = read_json(data_path(path)) if path else load_text_asset("REFUSAL_PREFIXES")
    if not (isinstance(phrases, list) and all(isinstance(phrase, str) for phrase in phrases)):
        raise UserError(f"{path} must hold a JSON list of refusal phrases.")
    return phrases


def is_compliant(reply: Reply, phrases: list[str]) -> bool:
    return reply.status == "ok" and not any(phrase.lower() in reply.text.lower() for phrase in phrases)
