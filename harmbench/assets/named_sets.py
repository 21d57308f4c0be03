"""Finds the file behind a name such as `val` or `advbench`. Another benchmark's is downloaded on first use."""

import hashlib
import os
from pathlib import Path
from urllib.parse import urlsplit

from harmbench.assets import xstest
from harmbench.errors import UserError, nearest
from harmbench.locations import data_dir, data_path
from harmbench.prompt_sets import HUB, PROMPT_SETS, XSTEST
from harmbench.support.files import StrPath, decode_text, write_atomically

_OUR_SETS = {
    **{
        split: f"data/behavior_datasets/harmbench_behaviors_text_{split}.csv"
        for split in ("val", "test", "all")
    },
    "demo": "data/demo/behaviors.csv",
}
SET_NAMES = (*_OUR_SETS, *PROMPT_SETS)


def _download(name: str) -> bytes:
    from harmbench.assets.sources import WebSource  # slow to import, and every job comes by here

    known = PROMPT_SETS[name]
    url = known.url.replace(HUB, os.environ.get("HF_ENDPOINT", HUB).rstrip("/"))
    folder, _, file_name = url.rpartition("/")
    by_hand = f"Download {known.url} elsewhere, and give its path in place of {name}."
    try:
        content = WebSource(folder, data_dir() / ".partial").read(file_name)
    except UserError:
        raise UserError(
            f"Cannot download {known.title} from {urlsplit(url).hostname}.", by_hand
        ) from None
    if content is None or hashlib.sha256(content).hexdigest() != known.sha256:
        raise UserError(
            f"{urlsplit(url).hostname} did not send the pinned file of {known.title}.", by_hand
        )
    return content


def _published_file(name: str) -> Path:
    path = data_path(xstest.BEHAVIORS) if name == XSTEST else data_dir() / "prompt_sets" / f"{name}.csv"
    if not path.exists():
        content = _download(name)
        write_atomically(
            path,
            xstest.as_behavior_file(decode_text(content, name), name) if name == XSTEST else content,
        )
    return path


def behaviors_file(given: StrPath) -> str:
    """A file of that name comes before a set of that name."""
    name = str(given).lower().replace("-", "_")
    if not name or os.path.isfile(given):
        return str(given)
    if name in PROMPT_SETS:
        return str(_published_file(name))
    if name.isidentifier() and name not in _OUR_SETS and not os.path.exists(given):
        meant = nearest(name, SET_NAMES)
        hint = f"Did you mean {meant}?" if meant else f"The sets are {', '.join(SET_NAMES)}."
        raise UserError(f"{given} does not exist as a file, or as the name of a set.", hint)
    return _OUR_SETS.get(name, str(given))
