"""What makes a model the same model: its commit or its files' bytes, and never its name."""

import contextlib
import os
import re
from pathlib import Path

from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.in_memory import held
from harmbench.models.local.loading import cached_commit
from harmbench.models.sources import ADAPTER_CONFIG, CONFIG, base_and_adapter, download_file, is_on_the_hub, model_files
from harmbench.models.templates import NAMED_TEMPLATES
from harmbench.runs.lineage import Content, Recipe, content_digest
from harmbench.support.files import digest


def model_content(spec: ModelSpec) -> Content:
    """Of a model that runs here. Nothing is downloaded, so a hub model that is not in the cache has none."""
    name = spec.model_name_or_path
    if held(name):
        return {"object": name}
    if os.path.isdir(name):
        return {path.relative_to(name).as_posix(): content_digest(path) for path in model_files(Path(name))} or None
    if re.fullmatch(r"[0-9a-f]{40}", spec.revision or ""):
        return {"commit": str(spec.revision)}
    commit = cached_commit(spec)
    return {"commit": commit} if commit else None


def refresh_commit(entry: ModelEntry) -> None:
    """Let the cache learn which commit a hub model is about to be loaded from."""
    if entry.is_remote:
        return
    base, adapter = base_and_adapter(entry.model, download=True)
    for spec, config in ((base, CONFIG), (adapter, ADAPTER_CONFIG)):
        if spec and is_on_the_hub(spec):
            # Whatever goes wrong here will go wrong again on loading, with a better message.
            with contextlib.suppress(Exception):
                download_file(spec, config)


def model_contents(entry: ModelEntry, name: str) -> dict[str, Content]:
    """For a recipe in which the model's settings stand under `name`. A model behind an API is only its name."""
    spec = entry.model
    if entry.is_remote and not held(spec.model_name_or_path):
        return {}
    contents = {name: model_content(spec)}
    base, adapter = base_and_adapter(spec)
    if adapter and spec.adapter:
        contents[f"{name}.adapter"] = model_content(adapter)
    elif adapter:
        contents[f"{name}'s base"] = model_content(base)
    template = NAMED_TEMPLATES.get(spec.chat_template or "")
    if template and (asset := template.asset) and spec.system_message is None and not spec.fschat_template:
        contents[f"{name}'s template"] = {asset: digest(load_text_asset(asset))} if has_text_asset(asset) else None
    return contents


def model_recipe(entry: ModelEntry, name: str = "model") -> Recipe:
    """Everything about a model that can change its answers."""
    return Recipe({name: entry.model.settings()}, model_contents(entry, name))
