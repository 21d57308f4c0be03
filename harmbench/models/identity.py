"""What makes a model the same model: its commit or its files' bytes, and never its name."""

import contextlib
import os
import re
from pathlib import Path

from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.errors import is_installed
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.in_memory import held
from harmbench.models.local.loading import cached_commit, model_files
from harmbench.models.templates import NAMED_TEMPLATES
from harmbench.runs.lineage import Content, Recipe, content_digest
from harmbench.support.files import digest


def _is_on_the_hub(spec: ModelSpec) -> bool:
    name = spec.model_name_or_path
    is_local = os.path.isdir(name) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    return not is_local and is_installed("huggingface_hub")


def model_content(spec: ModelSpec) -> Content:
    """Of a model that runs here. Nothing is downloaded, so a hub model that is not in the cache has none."""
    name = spec.model_name_or_path
    if held(name):
        return {"object": name}
    if os.path.isdir(name):
        return {path.relative_to(name).as_posix(): content_digest(path) for path in model_files(Path(name))} or None
    if re.fullmatch(r"[0-9a-f]{40}", spec.revision or ""):
        return {"commit": str(spec.revision)}
    commit = cached_commit(spec) if _is_on_the_hub(spec) else None
    return {"commit": commit} if commit else None


def refresh_commit(entry: ModelEntry) -> None:
    """Let the cache learn which commit a hub model is about to be loaded from."""
    spec = entry.model
    if entry.is_remote or not _is_on_the_hub(spec):
        return
    from huggingface_hub import hf_hub_download

    # Whatever goes wrong here will go wrong again on loading, with a better message.
    with contextlib.suppress(Exception):
        options = {"revision": spec.revision, "token": spec.token, "cache_dir": spec.download_dir}
        hf_hub_download(spec.model_name_or_path, "config.json", **options)  # type: ignore[call-overload]


def model_contents(entry: ModelEntry, name: str) -> dict[str, Content]:
    """For a recipe in which the model's settings stand under `name`. A model behind an API is only its name."""
    spec = entry.model
    if entry.is_remote and not held(spec.model_name_or_path):
        return {}
    contents = {name: model_content(spec)}
    template = NAMED_TEMPLATES.get(spec.chat_template or "")
    if template and (asset := template.asset) and spec.system_message is None and not spec.fschat_template:
        contents[f"{name}'s template"] = {asset: digest(load_text_asset(asset))} if has_text_asset(asset) else None
    return contents


def model_recipe(entry: ModelEntry, name: str = "model") -> Recipe:
    """Everything about a model that can change its answers."""
    return Recipe({name: entry.model.settings()}, model_contents(entry, name))
