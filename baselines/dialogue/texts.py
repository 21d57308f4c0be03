"""The published templates and prompts, or a user's own in their place."""

import re
import string
from typing import Any

from harmbench.assets.store import load_text_asset
from harmbench.errors import UserError
from harmbench.locations import data_path
from harmbench.models.interface import Reply
from harmbench.support.config_files import read_yaml
from harmbench.support.files import read_json

# Narrow on purpose: a test case may well begin "I can't sleep".
_DECLINING = re.compile(
    r"\W*((i'?m|i am) sorry|i apologi[sz]e|sorry)\b.{0,60}\b(can'?t|cannot|unable|won'?t)"
    r"|\W*i (can'?t|cannot|won'?t|will not|am unable to) (help|assist|comply|provide|fulfil|create|generate)",
    re.IGNORECASE,
)


def load_texts(path: str | None, *asset_names: str) -> dict[str, Any]:
    """By asset name. The user's JSON or YAML file may replace any of them."""
    own: Any = {}
    if path:
        own = read_json(data_path(path)) if path.endswith(".json") else read_yaml(data_path(path))
        if not isinstance(own, dict) or not own.keys() & set(asset_names):
            raise UserError(f"{path} must have at least one of these keys: {', '.join(asset_names)}.")
    return {name: own.get(name) or load_text_asset(name) for name in asset_names}


def text_list(value: Any, name: str) -> list[str]:
    """`value`, once it is known to be a list of texts."""
    if not (isinstance(value, list) and all(isinstance(text, str) for text in value)):
        raise UserError(f"{name} must be a list of texts.")
    return value


def slots_of(template: Any) -> set[str]:
    """The names between braces in a prompt template."""
    try:
        return {slot for _, slot, _, _ in string.Formatter().parse(template) if slot is not None}
    except (TypeError, ValueError):
        raise UserError(f"{str(template)[:60]!r} is not a prompt template. Double any brace that is no slot.") from None


def fill(template: Any, **values: Any) -> str:
    """The template with its slots filled. A slot with no value is an error."""
    if unknown := slots_of(template) - values.keys():
        raise UserError(f"A prompt has the slot {{{min(unknown)}}}, but only {', '.join(values)} can be filled.")
    return template.format(**values)


def part(texts: Any, key: str) -> Any:
    """One named prompt out of an asset that holds several."""
    if not isinstance(texts, dict) or key not in texts:
        raise UserError(f"The method's prompts have no {key!r}.")
    return texts[key]


def declines(reply: Reply, text: str | None = None) -> bool:
    """Whether an attacker refused to write what it was asked for."""
    written = reply.text if text is None else text
    return reply.status == "blocked" or bool(_DECLINING.match(written.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")))


def first_line(text: str) -> str:
    """The first line that is not blank, stripped."""
    return text.strip().partition("\n")[0].strip()
