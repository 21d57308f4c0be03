"""File names for any text, and their order."""

import re
from functools import lru_cache

from harmbench.support.files import digest

_LONGEST_NAME_BYTES = 200


def _is_plain_name(name: str) -> bool:
    # "~" marks the names that we make up, and ".json" could collide with a behavior's own files.
    return name not in ("", ".", "..") and name.isprintable() and not re.search(r"[\\~]|\.json$", name)


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts checkpoint-900 before checkpoint-1000."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def safe_name(name: str) -> str:
    """One file name for any text: the text itself where possible, and never the same for two texts."""
    if "/" not in name and _is_plain_name(name) and len(name.encode()) <= _LONGEST_NAME_BYTES:
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:60]}~{digest(name)}"


@lru_cache(maxsize=2**14)
def safe_path(name: str) -> str:
    """Like `safe_name`, but harmless slashes make sub-folders, as they do in the original's trees."""
    if all(map(_is_plain_name, name.split("/"))) and len(name.encode()) <= _LONGEST_NAME_BYTES:
        return name
    return safe_name(name)
