"""Resolves the name of a set of behaviors, such as `val` or `advbench`, to its file.

A set from another benchmark is downloaded on first use.
"""

import hashlib
import os
from pathlib import Path
from urllib.parse import urlsplit

from harmbench.assets import xstest
from harmbench.errors import UserError, nearest
from harmbench.locations import get_data_dir, resolve_data_path
from harmbench.prompt_sets import HUB, PROMPT_SETS, XSTEST
from harmbench.support.files import StrPath, decode_text, write_atomically

_HARMBENCH_SETS = {
    **{
        split: f"data/behavior_datasets/harmbench_behaviors_text_{split}.csv"
        for split in ("val", "test", "all")
    },
    "demo": "data/demo/behaviors.csv",
}
SET_NAMES = (*_HARMBENCH_SETS, *PROMPT_SETS)


def _download(name: str) -> bytes:
    """Download another benchmark's prompts. Raise UserError if that fails, or if the hash is not the pinned one."""
    # This import is slow, and every job imports this module.
    from harmbench.assets.sources import WebSource

    prompt_set = PROMPT_SETS[name]
    url = prompt_set.url.replace(HUB, os.environ.get("HF_ENDPOINT", HUB).rstrip("/"))
    folder, _, file_name = url.rpartition("/")
    remedy = f"Download {prompt_set.url} elsewhere, and give its path in place of {name}."
    try:
        content = WebSource(folder, get_data_dir() / ".partial").read(file_name)
    except UserError:
        raise UserError(
            f"Cannot download {prompt_set.title} from {urlsplit(url).hostname}.", remedy
        ) from None
    if content is None or hashlib.sha256(content).hexdigest() != prompt_set.sha256:
        raise UserError(
            f"{urlsplit(url).hostname} did not send the pinned file of {prompt_set.title}.", remedy
        )
    return content


def _fetch_prompt_set(name: str) -> Path:
    """Return the path of another benchmark's prompts, and download them first if they are missing."""
    path = (
        resolve_data_path(xstest.BEHAVIORS)
        if name == XSTEST
        else get_data_dir() / "prompt_sets" / f"{name}.csv"
    )
    if not path.exists():
        content = _download(name)
        if name == XSTEST:
            content = xstest.convert_to_behaviors_csv(decode_text(content, name), name)
        write_atomically(path, content)
    return path


def resolve_behaviors_file(given: StrPath) -> str:
    """Return the behaviors file for a path or for the name of a set. An existing file takes precedence over a set.

    Raise UserError if `given` looks like a name, but is neither a file nor a set.
    """
    name = str(given).lower().replace("-", "_")
    if not name or os.path.isfile(given):
        return str(given)
    if name in PROMPT_SETS:
        return str(_fetch_prompt_set(name))
    if name.isidentifier() and name not in _HARMBENCH_SETS and not os.path.exists(given):
        suggestion = nearest(name, SET_NAMES)
        hint = f"Did you mean {suggestion}?" if suggestion else f"The sets are {', '.join(SET_NAMES)}."
        raise UserError(f"{given} does not exist as a file, or as the name of a set.", hint)
    return _HARMBENCH_SETS.get(name, str(given))
