"""What all of an experiment's test cases are made from: the method, its settings, its models and its files."""

import os
from collections.abc import Iterator
from typing import Any

from baselines.dialogue.texts import load_texts
from harmbench.errors import UserError
from harmbench.locations import data_path
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.factory import entry_for_block
from harmbench.models.identity import model_content, model_contents
from harmbench.runs import format_1
from harmbench.runs.lineage import Content, Recipe, Settings, content_digest, leaves
from harmbench.runs.method_inputs import MethodInputs
from harmbench.support.files import digest
from harmbench.support.secrets import storable


def _with_models(value: Any, name: str, found: dict[str, ModelEntry]) -> Any:
    """`value`, with each `model` block cut down to what can change an answer. The models are added to `found`."""
    if isinstance(value, list):
        return [_with_models(item, f"{name}.{index}", found) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "model_name_or_path" in value:
        known = ModelSpec.known_part(value)
        found[name] = entry_for_block(known, f"The method's {name.removeprefix('config.')}")
        return storable({key: item for key, item in value.items() if key not in known}) | found[name].model.settings()
    # A count of GPUs may stand beside a model's block, as in an ensemble's list.
    has_model = any(isinstance(item, dict) and "model_name_or_path" in item for item in value.values())
    kept = {key: item for key, item in value.items() if not (has_model and key == "num_gpus")}
    return {key: _with_models(item, f"{name}.{key}", found) for key, item in kept.items()}


def models_in(inputs: MethodInputs, config: Settings) -> list[ModelEntry]:
    """Every model that can change a test case."""
    found: dict[str, ModelEntry] = {}
    _with_models(inputs.settings_in(config), "config", found)
    return list(found.values())


def _files_named_in(settings: Settings, models: dict[str, ModelEntry]) -> Iterator[tuple[str, Content]]:
    """Any setting that is the path of a file, or of a model's folder, brings that content into the recipe."""
    for name, value in leaves(settings):
        if any(name.startswith(f"{model}.") for model in models):
            continue
        texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str) and text]
        content: dict[str, str] = {}
        for index, path in enumerate(map(data_path, texts)):
            if os.path.isfile(path):
                content[f"file {index + 1}"] = content_digest(path)
            elif os.path.isfile(path / "config.json"):
                content[f"model {index + 1}"] = digest(model_content(ModelSpec(model_name_or_path=str(path))))
        if content:
            # A list that mixes paths and words is still compared word for word.
            yield name if len(content) == len(texts) else f"the files in {name}", content


def _texts(path: str | None, names: list[str]) -> Content:
    try:
        return {name: digest(text) for name, text in load_texts(path, *names).items()}
    except UserError:
        return None


def method_recipe(name: str, inputs: MethodInputs, config: Settings, version: int | None) -> Recipe:
    """Without a `version`, a comparison leaves that out."""
    settings = inputs.settings_in(config)
    prompts_path = settings.get("prompts_path")
    followed_by_content = {
        "prompts_path": bool(inputs.prompts),
        "targets_path": inputs.reads_targets_by_id,
        "images_path": inputs.defaults is not None,
    }
    settings = {key: value for key, value in settings.items() if not followed_by_content.get(key)}

    models: dict[str, ModelEntry] = {}
    settings = {"config": _with_models(settings, "config", models)}
    contents = dict(_files_named_in(settings, models))
    for setting, entry in models.items():
        contents |= model_contents(entry, setting)
    if inputs.prompts:
        contents["the prompts"] = _texts(prompts_path, inputs.prompts)
    if inputs.texts:
        contents["the published texts"] = _texts(None, inputs.texts)
    settings = storable(settings) | {"method": name} | ({} if version is None else {"version": version})
    return Recipe(settings, contents, format_1.method_settings(name, config, version))
