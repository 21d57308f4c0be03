"""Builds the recipe of an experiment's test cases: the method, its settings, its models and its files."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from baselines.dialogue.refinement_settings import list_roles_prompted_differently
from baselines.dialogue.texts import load_texts
from harmbench.errors import UserError
from harmbench.lineage.fingerprints import SEPARATOR, EssentialContent
from harmbench.lineage.method_inputs import MethodInputs
from harmbench.lineage.recipe import Content, Recipe, digest_input_file, flatten_settings
from harmbench.locations import HERE, resolve_data_path
from harmbench.models.blocks import ModelBlock, apply_edits, drop_keys, find_model_blocks
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.identity import fingerprint_entry, fingerprint_model, fingerprint_user_code
from harmbench.support.files import JsonObject, digest
from harmbench.support.secrets import mask, to_storable


def _reduce_model_block(model: ModelBlock, block: JsonObject) -> JsonObject:
    """Reduce a model's block to the keys that can change an answer."""
    unrecognized = drop_keys(*ModelSpec.select_known_keys(block))(block)
    return to_storable(unrecognized) | model.entry.model.settings()


def _reduce_model_blocks(settings: JsonObject, models: list[ModelBlock]) -> JsonObject:
    # `num_gpus` may appear next to a model's block, as it does in an ensemble's list of models.
    edits = {model.key_path[:-1]: drop_keys("num_gpus") for model in models}
    edits |= {model.key_path: partial(_reduce_model_block, model) for model in models}
    return apply_edits(settings, edits)


def list_method_models(inputs: MethodInputs, config: JsonObject) -> list[ModelEntry]:
    """Return every model in the config that can change a test case."""
    return [model.entry for model in find_model_blocks(inputs.select_settings(config))]


def _digest_named_files(
    settings: JsonObject, models: dict[str, ModelEntry], folder: Path
) -> Iterator[tuple[str, Content]]:
    """Yield the name and the content digests of each setting that is the path of a file or of a model's folder."""
    for name, value in flatten_settings(settings):
        if any(name.startswith(f"{model}.") for model in models):
            continue
        texts = [
            text
            for text in (value if isinstance(value, list) else [value])
            if isinstance(text, str) and text
        ]
        content: dict[str, str] = {}
        for index, path in enumerate(resolve_data_path(text, folder) for text in texts):
            if os.path.isfile(path):
                content[f"file {index + 1}"] = digest_input_file(path)
            elif os.path.isfile(path / "config.json"):
                files = fingerprint_model(ModelSpec(model_name_or_path=str(path))) or {}
                essential = EssentialContent.select(files, runs_remote_code=True)
                content[f"model {index + 1}"] = digest(files) + SEPARATOR + digest(essential.digests)
        if content:
            # A list that mixes paths with other strings gets a separate name, so its values are still compared.
            yield name if len(content) == len(texts) else f"the files in {name}", content


def _digest_texts(path: str | None, names: list[str]) -> Content:
    """Return the digest of each named text, or None if the texts cannot be loaded on this machine."""
    try:
        return {name: digest(text) for name, text in load_texts(path, *names).items()}
    except UserError:
        return None


def build_method_recipe(
    name: str, inputs: MethodInputs, config: JsonObject, version: int | None, folder: Path = HERE
) -> Recipe:
    """Build the recipe for a method and its config. If `version` is None, comparisons ignore the version."""
    settings = inputs.select_settings(config)
    prompts_path = settings.get("prompts_path")
    is_tracked_by_content = {
        "prompts_path": bool(inputs.prompts),
        "targets_path": inputs.reads_targets_by_id,
        "images_path": inputs.defaults is not None,
    }
    settings = {key: value for key, value in settings.items() if not is_tracked_by_content.get(key)}

    blocks = list(find_model_blocks(settings))
    models = {".".join(["config", *map(str, model.key_path)]): model.entry for model in blocks}
    settings = {"config": _reduce_model_blocks(settings, blocks)}
    contents = dict(_digest_named_files(settings, models, folder)) | fingerprint_user_code(name, folder)
    for setting, entry in models.items():
        contents |= fingerprint_entry(entry, setting, folder)
    if inputs.prompts:
        contents["the prompts"] = _digest_texts(
            prompts_path and str(resolve_data_path(prompts_path, folder)), inputs.prompts
        )
    if inputs.texts:
        contents["the published texts"] = _digest_texts(None, inputs.texts)
    if "refinement_opening" in inputs.prompts and (roles := list_roles_prompted_differently(config)):
        settings["config"]["prompted_as_themselves"] = roles
    settings = (
        to_storable(settings) | {"method": name} | ({} if version is None else {"version": version})
    )
    return Recipe(settings, contents, to_storable(mask(config)))
