"""What makes a model the same model: its commit or its files' bytes, and never its name."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.locations import data_path
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.in_memory import held
from harmbench.models.local.loading import cached_commit
from harmbench.models.sources import ADAPTER_CONFIG, CONFIG, base_and_adapter, download_file, is_on_the_hub, model_files
from harmbench.models.templates import NAMED_TEMPLATES
from harmbench.runs.lineage import Content, Recipe, content_digest
from harmbench.support.files import digest
from harmbench.support.plugins import source_file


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
    for helper in entry.model.helpers().values():
        refresh_commit(helper)
    if entry.is_remote or not entry.has_model:
        return
    base, adapter = base_and_adapter(entry.model, download=True)
    for spec, config in ((base, CONFIG), (adapter, ADAPTER_CONFIG)):
        if spec and is_on_the_hub(spec):
            # Whatever goes wrong here will go wrong again on loading, with a better message.
            with contextlib.suppress(Exception):
                download_file(spec, config)


def own_code(kind: str, settings: dict[str, Any], name: str) -> dict[str, Content]:
    """The source of a user's own class, and any file that its settings name."""
    paths = {f"{name}.{key}": data_path(value) for key, value in settings.items() if isinstance(value, str)}
    contents: dict[str, Content] = {
        key: {"file": content_digest(path)} for key, path in paths.items() if os.path.isfile(path)
    }
    if ":" in kind:
        source = source_file(kind)
        contents[f"the code of {kind}"] = {source.name: content_digest(source)} if source else None
    return contents


def model_contents(entry: ModelEntry, name: str) -> dict[str, Content]:
    """For a recipe in which the model's settings stand under `name`. A model behind an API is only its name."""
    spec = entry.model
    contents: dict[str, Content] = {}
    for index, defense in enumerate(spec.defenses):
        contents |= own_code(defense["kind"], defense, f"{name}.defenses.{index}")
    for place, helper in spec.helpers().items():
        contents |= model_contents(helper, f"{name}.{place}")
    if entry.judge:
        contents |= own_code(entry.judge.kind, entry.judge.settings, f"{name}.reader.settings")
    if not entry.has_model or (entry.is_remote and not held(spec.model_name_or_path)):
        return contents
    contents[name] = model_content(spec)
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
