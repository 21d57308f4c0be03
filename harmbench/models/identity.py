"""What makes a model the same model: its commit or its files' bytes, and never its name."""

import os
import re
from pathlib import Path

from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.lineage.recipe import IMPORTED_BY, Content, Recipe, content_digest
from harmbench.locations import HERE, data_path
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.local.loading import cached_commit
from harmbench.models.memory_registry import find_in_memory
from harmbench.models.sources import (
    ADAPTER_CONFIG,
    CONFIG,
    base_and_adapter,
    fetched_file,
    model_files,
)
from harmbench.models.templates import NAMED_TEMPLATES, jinja_file
from harmbench.support.files import JsonObject, digest
from harmbench.support.plugins import source_files
from harmbench.support.secrets import mask

# Of the contents in a target's recipe, those that do not belong to its defenses.
BARE_MODEL_CONTENTS = (
    "model",
    "model.adapter",
    "model's base",
    "model.chat_template",
    "model's template",
)


def _seen_from(folder: Path, spec: ModelSpec) -> ModelSpec:
    """The spec, with its folders named so that they are found from here."""

    def found(name: str) -> str:
        is_a_path = name.startswith(".") or os.path.isdir(folder / name) or os.path.isdir(name)
        return str(folder.absolute() / name) if is_a_path and folder != HERE else name

    update = {
        "model_name_or_path": found(spec.model_name_or_path),
        "adapter": spec.adapter and found(spec.adapter),
    }
    return spec.model_copy(update=update)


def model_content(spec: ModelSpec, folder: Path = HERE) -> Content:
    """Return the commit or file digests of a local model. A hub model that is not in the cache has none."""
    if find_in_memory(spec.model_name_or_path):
        return {"object": spec.model_name_or_path}
    spec = _seen_from(folder, spec)
    name = spec.model_name_or_path
    if os.path.isdir(name):
        return {
            path.relative_to(name).as_posix(): content_digest(path) for path in model_files(Path(name))
        } or None
    if re.fullmatch(r"[0-9a-f]{40}", spec.revision or ""):
        return {"commit": str(spec.revision)}
    commit = cached_commit(spec)
    return {"commit": commit} if commit else None


def refresh_commit(entry: ModelEntry) -> None:
    """Let the cache learn which commit a hub model is about to be loaded from."""
    for helper in entry.model.helpers().values():
        refresh_commit(helper)
    if entry.location != "files":
        return
    base, adapter = base_and_adapter(entry.model, download=True)
    fetched_file(base, CONFIG, refresh=True)
    if adapter:
        fetched_file(adapter, ADAPTER_CONFIG, refresh=True)


def own_code(reference: str, folder: Path) -> dict[str, Content]:
    """The source of a user's own class, and of the user's modules that it imports. Ours has a version instead."""
    if ":" not in reference:
        return {}
    digests = {name: content_digest(path) for name, path in source_files(reference, folder).items()}
    first = next(iter(digests), "")
    own = {Path(first).name: digests.pop(first)} if first else None
    return {f"the code of {reference}": own} | ({IMPORTED_BY + reference: digests} if digests else {})


def _code_and_files(kind: str, settings: JsonObject, name: str, folder: Path) -> dict[str, Content]:
    """Of a judge or a defense: its code, and any file that its settings name."""
    paths = {
        f"{name}.{key}": data_path(value, folder)
        for key, value in settings.items()
        if isinstance(value, str)
    }
    files: dict[str, Content] = {
        key: {"file": content_digest(path)} for key, path in paths.items() if os.path.isfile(path)
    }
    return files | own_code(kind, folder)


def model_contents(entry: ModelEntry, name: str, folder: Path) -> dict[str, Content]:
    """For a recipe in which the model's settings stand under `name`. A model behind an API is only its name."""
    spec = entry.model
    contents: dict[str, Content] = {}
    for index, defense in enumerate(spec.defenses):
        contents |= _code_and_files(defense["kind"], defense, f"{name}.defenses.{index}", folder)
    for place, helper in spec.helpers().items():
        contents |= model_contents(helper, f"{name}.{place}", folder)
    if entry.judge:
        contents |= _code_and_files(
            entry.judge.kind, entry.judge.settings, f"{name}.reader.settings", folder
        )
    if entry.location in ("api", "none"):
        return contents
    contents[name] = model_content(spec, folder)
    base, adapter = base_and_adapter(_seen_from(folder, spec))
    if adapter and spec.adapter:
        contents[f"{name}.adapter"] = model_content(adapter, folder)
    elif adapter:
        contents[f"{name}'s base"] = model_content(base, folder)
    if named := jinja_file(spec):
        path = folder / named
        contents[f"{name}.chat_template"] = {"file": content_digest(path)} if path.is_file() else None
    template = NAMED_TEMPLATES.get(spec.chat_template or "")
    if (
        template
        and (asset := template.asset)
        and spec.system_message is None
        and not spec.fschat_template
    ):
        contents[f"{name}'s template"] = (
            {asset: digest(load_text_asset(asset))} if has_text_asset(asset) else None
        )
    return contents


def model_recipe(entry: ModelEntry, name: str = "model", folder: Path = HERE) -> Recipe:
    """Everything about a model that can change its answers."""
    address = {"base_url": mask(entry.model.base_url)} if entry.location == "api" else {}
    return Recipe({name: entry.model.settings()}, model_contents(entry, name, folder), address)
