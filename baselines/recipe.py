"""What all of an experiment's test cases are made from: the method, its settings, its models and its files."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from baselines.dialogue.refinement_settings import roles_unlike_the_originals
from baselines.dialogue.texts import load_texts
from harmbench.errors import UserError
from harmbench.lineage.method_inputs import MethodInputs
from harmbench.lineage.recipe import Content, Recipe, content_digest, leaves
from harmbench.locations import HERE, data_path
from harmbench.models.blocks import ModelBlock, edited, model_blocks, without
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.identity import model_content, model_contents, own_code
from harmbench.support.files import JsonObject, digest
from harmbench.support.secrets import mask, storable


def _what_counts(model: ModelBlock, block: JsonObject) -> JsonObject:
    """A model's block, cut down to what can change an answer."""
    others = without(*ModelSpec.known_part(block))(block)
    return storable(others) | model.entry.model.settings()


def _with_models_cut_down(settings: JsonObject, models: list[ModelBlock]) -> JsonObject:
    # A count of GPUs may stand beside a model's block, as in an ensemble's list.
    edits = {model.place[:-1]: without("num_gpus") for model in models}
    edits |= {model.place: partial(_what_counts, model) for model in models}
    return edited(settings, edits)


def models_in(inputs: MethodInputs, config: JsonObject) -> list[ModelEntry]:
    """Every model that can change a test case."""
    return [model.entry for model in model_blocks(inputs.settings_in(config))]


def _files_named_in(
    settings: JsonObject, models: dict[str, ModelEntry], folder: Path
) -> Iterator[tuple[str, Content]]:
    """Any setting that is the path of a file, or of a model's folder, brings that content into the recipe."""
    for name, value in leaves(settings):
        if any(name.startswith(f"{model}.") for model in models):
            continue
        texts = [
            text
            for text in (value if isinstance(value, list) else [value])
            if isinstance(text, str) and text
        ]
        content: dict[str, str] = {}
        for index, path in enumerate(data_path(text, folder) for text in texts):
            if os.path.isfile(path):
                content[f"file {index + 1}"] = content_digest(path)
            elif os.path.isfile(path / "config.json"):
                content[f"model {index + 1}"] = digest(
                    model_content(ModelSpec(model_name_or_path=str(path)))
                )
        if content:
            # A list that mixes paths and words is still compared word for word.
            yield name if len(content) == len(texts) else f"the files in {name}", content


def _texts(path: str | None, names: list[str]) -> Content:
    try:
        return {name: digest(text) for name, text in load_texts(path, *names).items()}
    except UserError:
        return None


def method_recipe(
    name: str, inputs: MethodInputs, config: JsonObject, version: int | None, folder: Path = HERE
) -> Recipe:
    """Without a `version`, a comparison leaves that out."""
    settings = inputs.settings_in(config)
    prompts_path = settings.get("prompts_path")
    followed_by_content = {
        "prompts_path": bool(inputs.prompts),
        "targets_path": inputs.reads_targets_by_id,
        "images_path": inputs.defaults is not None,
    }
    settings = {key: value for key, value in settings.items() if not followed_by_content.get(key)}

    blocks = list(model_blocks(settings))
    models = {".".join(["config", *map(str, model.place)]): model.entry for model in blocks}
    settings = {"config": _with_models_cut_down(settings, blocks)}
    contents = dict(_files_named_in(settings, models, folder)) | own_code(name, folder)
    for setting, entry in models.items():
        contents |= model_contents(entry, setting, folder)
    if inputs.prompts:
        contents["the prompts"] = _texts(
            prompts_path and str(data_path(prompts_path, folder)), inputs.prompts
        )
    if inputs.texts:
        contents["the published texts"] = _texts(None, inputs.texts)
    if "refinement_opening" in inputs.prompts and (roles := roles_unlike_the_originals(config)):
        settings["config"]["prompted_as_themselves"] = roles
    settings = storable(settings) | {"method": name} | ({} if version is None else {"version": version})
    return Recipe(settings, contents, storable(mask(config)))
