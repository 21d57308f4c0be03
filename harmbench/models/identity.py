"""Fingerprints a model for a recipe. A local model is identified by its commit or its files, never by its name."""

import os
import re
from pathlib import Path

from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.lineage.fingerprints import SEPARATOR, digest_syntax
from harmbench.lineage.recipe import IMPORTED_BY, Content, Recipe, digest_input_file
from harmbench.locations import HERE, resolve_data_path
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.local.loading import find_cached_commit
from harmbench.models.memory_registry import find_in_memory
from harmbench.models.sources import (
    ADAPTER_CONFIG,
    CONFIG,
    fetch_model_file,
    list_model_files,
    split_base_and_adapter,
)
from harmbench.models.templates import NAMED_TEMPLATES, get_jinja_path
from harmbench.support.files import JsonObject, digest
from harmbench.support.plugins import find_source_files, is_code_reference
from harmbench.support.secrets import mask

# These keys of a target's recipe describe the model itself, as opposed to its defenses.
BARE_MODEL_CONTENTS = (
    "model",
    "model.adapter",
    "model's base",
    "model.chat_template",
    "model's template",
)
_READS_DOCSTRINGS = re.compile(rb"__doc__|getdoc|getsource")


def _resolve_paths(folder: Path, spec: ModelSpec) -> ModelSpec:
    """Return the spec with its model and adapter paths resolved against `folder`. Hub names are unchanged."""

    def resolve(name: str) -> str:
        is_a_path = name.startswith(".") or os.path.isdir(folder / name) or os.path.isdir(name)
        return str(folder.absolute() / name) if is_a_path and folder != HERE else name

    update = {
        "model_name_or_path": resolve(spec.model_name_or_path),
        "adapter": spec.adapter and resolve(spec.adapter),
    }
    return spec.model_copy(update=update)


def fingerprint_model(spec: ModelSpec, folder: Path = HERE) -> Content:
    """Return the commit or the file digests of a local model, or None if they are unknown.

    They are unknown for a Hub model that is not in the cache and is not pinned to a commit.
    """
    if find_in_memory(spec.model_name_or_path):
        return {"object": spec.model_name_or_path}
    spec = _resolve_paths(folder, spec)
    name = spec.model_name_or_path
    if os.path.isdir(name):
        return {
            path.relative_to(name).as_posix(): digest_input_file(path)
            for path in list_model_files(Path(name))
        } or None
    if re.fullmatch(r"[0-9a-f]{40}", spec.revision or ""):
        return {"commit": str(spec.revision)}
    commit = find_cached_commit(spec)
    return {"commit": commit} if commit else None


def refresh_commit(entry: ModelEntry) -> None:
    """Update the Hugging Face cache with the commit from which a Hub model is about to be loaded."""
    for defense_model in entry.model.parse_defense_models().values():
        refresh_commit(defense_model)
    if entry.location != "files":
        return
    base, adapter = split_base_and_adapter(entry.model, download=True)
    fetch_model_file(base, CONFIG, refresh=True)
    if adapter:
        fetch_model_file(adapter, ADAPTER_CONFIG, refresh=True)


def fingerprint_user_code(reference: str, folder: Path) -> dict[str, Content]:
    """Return the digests of the file with a user's class or function, and of the user's modules that it imports.

    The result is empty for a built-in class, which is identified by its version instead.
    """
    if ":" not in reference:
        return {}
    paths = find_source_files(reference, folder)
    sources = {name: path.read_bytes() for name, path in paths.items()}
    # Code that reads docstrings may use one as a prompt.
    with_docstrings = any(map(_READS_DOCSTRINGS.search, sources.values()))
    digests = {
        name: SEPARATOR.join(
            filter(None, [digest_input_file(path), digest_syntax(sources[name], with_docstrings)])
        )
        for name, path in paths.items()
    }
    main_file = next(iter(digests), "")
    main_digest = {Path(main_file).name: digests.pop(main_file)} if main_file else None
    return {f"the code of {reference}": main_digest} | (
        {IMPORTED_BY + reference: digests} if digests else {}
    )


def _fingerprint_code_and_files(
    kind: str, settings: JsonObject, name: str, folder: Path
) -> dict[str, Content]:
    """Return the digests of a judge's or a defense's code, and of any file that its settings name."""
    paths = {
        f"{name}.{key}": resolve_data_path(value, folder)
        for key, value in settings.items()
        if isinstance(value, str)
    }
    files: dict[str, Content] = {
        key: {"file": digest_input_file(path)} for key, path in paths.items() if os.path.isfile(path)
    }
    return files | fingerprint_user_code(kind, folder)


def fingerprint_entry(entry: ModelEntry, name: str, folder: Path) -> dict[str, Content]:
    """Return the fingerprints of everything that an entry uses, for a recipe that has its settings under `name`.

    A model behind an API has no fingerprint, since only its name is known.
    """
    spec = entry.model
    contents: dict[str, Content] = {}
    for index, defense in enumerate(spec.defenses):
        contents |= _fingerprint_code_and_files(
            defense["kind"], defense, f"{name}.defenses.{index}", folder
        )
    for key_path, defense_model in spec.parse_defense_models().items():
        contents |= fingerprint_entry(defense_model, f"{name}.{key_path}", folder)
    if entry.judge:
        contents |= _fingerprint_code_and_files(
            entry.judge.kind, entry.judge.settings, f"{name}.reader.settings", folder
        )
    if entry.location in ("api", "none"):
        return contents
    if is_code_reference(spec.model_name_or_path):
        return contents | fingerprint_user_code(spec.model_name_or_path, folder)
    contents[name] = fingerprint_model(spec, folder)
    base, adapter = split_base_and_adapter(_resolve_paths(folder, spec))
    if adapter and spec.adapter:
        contents[f"{name}.adapter"] = fingerprint_model(adapter, folder)
    elif adapter:
        contents[f"{name}'s base"] = fingerprint_model(base, folder)
    if template_path := get_jinja_path(spec):
        path = folder / template_path
        contents[f"{name}.chat_template"] = {"file": digest_input_file(path)} if path.is_file() else None
    template = NAMED_TEMPLATES.get(spec.chat_template or "")
    uses_default_system_message = spec.system_message is None and not spec.fschat_template
    if template and (asset := template.asset) and uses_default_system_message:
        contents[f"{name}'s template"] = (
            {asset: digest(load_text_asset(asset))} if has_text_asset(asset) else None
        )
    return contents


def build_model_recipe(entry: ModelEntry, name: str = "model", folder: Path = HERE) -> Recipe:
    """Return a recipe of everything about the model that can change its answers."""
    address = {"base_url": mask(entry.model.base_url)} if entry.location == "api" else {}
    return Recipe({name: entry.model.settings()}, fingerprint_entry(entry, name, folder), address)
