"""Reads the text assets that fetch_data imported."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

from harmbench.errors import UserError
from harmbench.locations import get_data_dir, get_fetch_advice
from harmbench.support.files import JsonObject, read_json


def get_text_asset_path(name: str) -> Path:
    """Return the path where fetch_data stores the published text with this name."""
    return get_data_dir() / "text_assets" / f"{name}.json"


def has_text_asset(name: str) -> bool:
    """Return whether this published text has been fetched."""
    return get_text_asset_path(name).is_file()


@functools.cache
def _read_cached(path: Path, _modified: int) -> Any:
    """Read a JSON file through a cache. The modification time is part of the key, so a changed file is read again."""
    return read_json(path, get_fetch_advice())


def load_text_asset(name: str) -> Any:
    """Return the value of a published text. Raise UserError if it has not been fetched.

    The value is cached and shared between callers, so do not modify it.
    """
    path = get_text_asset_path(name)
    if not path.is_file():
        hint = " The last fetch did not import it, so fetch again." if path.parent.is_dir() else ""
        raise UserError(
            f"The published text {name} is not in {get_data_dir()}.{hint}", get_fetch_advice()
        )
    return _read_cached(path, path.stat().st_mtime_ns)


def _read_fetch_manifest() -> JsonObject:
    """Return fetch_data's record of each file and text, or an empty dictionary if nothing was fetched."""
    path = get_data_dir() / "manifest.json"
    return _read_cached(path, path.stat().st_mtime_ns) if path.is_file() else {}


def differs_from_published(name: str) -> bool:
    """Return whether a fetched text or file differs from the published one.

    `name` is the name of a text, or the absolute path of a file in the data folder. A file that was edited after it
    was fetched also differs. Anything that fetch_data did not import gives False.
    """
    if os.path.isabs(name) and (path := Path(name).resolve()).is_relative_to(get_data_dir().resolve()):
        entry = _read_fetch_manifest().get(
            f"data/{path.relative_to(get_data_dir().resolve()).as_posix()}", {}
        )
        if (
            entry
            and path.is_file()
            and hashlib.sha256(path.read_bytes()).hexdigest() != entry["saved_sha256"]
        ):
            return True
    else:
        entry = _read_fetch_manifest().get(name, {})
    return entry.get("matches_expected") is False
