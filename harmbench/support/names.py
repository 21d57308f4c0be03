"""Turns any text into a safe file name, and sorts names that contain numbers."""

import re
from functools import lru_cache

from harmbench.support.files import digest

_MAX_NAME_BYTES = 200


def _is_plain_name(name: str) -> bool:
    # "~" is reserved for generated names, and a name that ends in ".json" could collide with a behavior's own files.
    return name not in ("", ".", "..") and name.isprintable() and not re.search(r"[\\~]|\.json$", name)


def make_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that puts checkpoint-900 before checkpoint-1000."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def to_safe_name(name: str) -> str:
    """Return a file name for any text. It is the text itself if possible, and different texts get different names."""
    if "/" not in name and _is_plain_name(name) and len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:60]}~{digest(name)}"


@lru_cache(maxsize=2**14)
def to_safe_path(name: str) -> str:
    """Return a relative path like `to_safe_name`, but let harmless slashes make subfolders, as the original does."""
    if all(map(_is_plain_name, name.split("/"))) and len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    return to_safe_name(name)
