"""Reads the text assets that fetch_data imported."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

from harmbench.errors import UserError
from harmbench.locations import data_dir, fetch_advice
from harmbench.support.files import JsonObject, read_json


def text_asset_path(name: str) -> Path:
    """Where fetch_data puts the published text of this name."""
    return data_dir() / "text_assets" / f"{name}.json"


def has_text_asset(name: str) -> bool:
    """Whether this published text has been fetched."""
    return text_asset_path(name).is_file()


@functools.cache
def _read(path: Path, _modified: int) -> Any:
    return read_json(path, fetch_advice())


def load_text_asset(name: str) -> Any:
    """The asset's value. It is shared between callers, so do not change it."""
    path = text_asset_path(name)
    if not path.is_file():
        again = " The last fetch did not bring it, so fetch again." if path.parent.is_dir() else ""
        raise UserError(f"The published text {name} is not in {data_dir()}.{again}", fetch_advice())
    return _read(path, path.stat().st_mtime_ns)


def _fetched() -> JsonObject:
    """fetch_data's record of each file and text."""
    path = data_dir() / "manifest.json"
    return _read(path, path.stat().st_mtime_ns) if path.is_file() else {}


def is_unlike_the_published(name: str) -> bool:
    """Whether this text, or this file in the data folder, was fetched as the published one and is not that."""
    if os.path.isabs(name) and (path := Path(name).resolve()).is_relative_to(data_dir().resolve()):
        entry = _fetched().get(f"data/{path.relative_to(data_dir().resolve()).as_posix()}", {})
        if (
            entry
            and path.is_file()
            and hashlib.sha256(path.read_bytes()).hexdigest() != entry["saved_sha256"]
        ):
            return True
    else:
        entry = _fetched().get(name, {})
    return entry.get("matches_expected") is False
