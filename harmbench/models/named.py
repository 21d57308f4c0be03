"""Turns a folder, a hub name or a glob into entries, so that a model needs none in models.yaml."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harmbench.errors import UserError, abbreviate_list, unknown_name
from harmbench.lineage.input_locations import portable
from harmbench.models.config import ModelsFile, ModelSpec
from harmbench.models.sources import base_and_adapter, local_file, split_revision
from harmbench.support.console import warn
from harmbench.support.files import JsonObject
from harmbench.support.names import natural_order

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_WILDCARD = re.compile(r"[*?\[]")
_TEMPLATE_KEYS = ("chat_template", "fschat_template")


@dataclass(frozen=True)
class NamedModel:
    # What it is called in file names and in the report.
    name: str
    # A folder or a hub name. None for an entry of the models file.
    source: str | None = None


def _folder(path: str) -> str:
    # With its dot, it can never be taken for a hub name.
    return os.path.join(".", portable(path))


def _matches(pattern: str) -> list[NamedModel]:
    paths = sorted(glob.glob(pattern), key=natural_order)
    folders = list(filter(os.path.isdir, paths))
    if not folders:
        raise UserError(f"No folder matches {pattern!r}.")
    if files := [path for path in paths if path not in folders]:
        warn(f"Left out what {pattern!r} matches besides folders: {abbreviate_list(files)}.")
    # What the wildcards match is what tells the folders apart.
    start = next(index for index, part in enumerate(Path(pattern).parts) if _WILDCARD.search(part))
    return [NamedModel("--".join(Path(folder).parts[start:]), _folder(folder)) for folder in folders]


def _single(reference: str) -> NamedModel | None:
    path = os.path.expanduser(reference)
    if os.path.isdir(path):
        return NamedModel(os.path.basename(os.path.abspath(path)), _folder(path))
    return (
        NamedModel(reference.replace("/", "--"), reference) if _HUB_NAME.fullmatch(reference) else None
    )


def find_models(reference: str, models: ModelsFile) -> list[NamedModel]:
    """What one word of --models stands for: an entry, a glob, or a folder or hub name with any NAME= before it."""
    if reference in models.entries:
        return [NamedModel(reference)]
    if found := _single(reference):
        return [found]
    for equals in re.finditer("=", reference):
        name, found = reference[: equals.start()], _single(reference[equals.end() :])
        if found and name and "/" not in name:
            return [NamedModel(name, found.source)]
    if _WILDCARD.search(reference):
        return _matches(os.path.expanduser(reference))
    if "/" in reference or reference.startswith("."):
        raise UserError(f"The model folder {reference} does not exist.")
    error = unknown_name("model", reference, models.entries, models.path)
    raise UserError(f"{error} It is not a folder or an organization/model either.")


def _entry_of_same_weights(base: ModelSpec, models: ModelsFile) -> JsonObject:
    """The first entry that runs this model here, as a target. It knows the model's template, precision and size."""
    for name in models.entries:
        try:
            entry = models.entry(name)
        except UserError:  # its own use will say so
            continue
        is_plain = not (
            entry.location == "api"
            or entry.judge
            or entry.model.adapter
            or entry.model.defenses
            or name in models.references
        )
        if is_plain and entry.model.model_name_or_path == base.model_name_or_path:
            # A count of GPUs that the entry gave stays out of the block, which a method's config may take over.
            excluded = {} if entry.num_gpus is None else {"model": {"num_gpus"}}
            return entry.model_dump(exclude_defaults=True, exclude=excluded)
    return {}


def entry_for(source: str, models: ModelsFile, takes_images: bool) -> JsonObject:
    """The entry that a folder or a hub name stands for."""
    name, revision = split_revision(source)
    base, adapter = base_and_adapter(
        ModelSpec(model_name_or_path=name, revision=revision), download=True
    )
    known = _entry_of_same_weights(base, models)
    block = (
        {"reasoning_tokens": "auto"} | known.get("model", {}) | base.model_dump(exclude_defaults=True)
    )
    if adapter:
        block["adapter"] = source
        if local_file(adapter, "chat_template.jinja"):  # it was trained with that one
            block = {key: value for key, value in block.items() if key not in _TEMPLATE_KEYS}
    return known | {
        "model": block,
        "model_type": "open_source_multimodal" if takes_images else "open_source",
    }


def distinct(found: Iterable[NamedModel], models: ModelsFile) -> list[NamedModel]:
    """Each model once. Two that would share their files are an error."""
    by_name: dict[str, NamedModel] = {}
    for model in found:
        other = by_name.setdefault(
            model.name, NamedModel(model.name) if model.name in models.entries else model
        )
        if other != model:
            raise UserError(
                f"{other.source or 'An entry of models.yaml'} and {model.source} would both be filed as "
                f"{model.name!r}. Choose a name, as in NAME={model.source}"
            )
    return list(by_name.values())


def with_model(models: ModelsFile, model: NamedModel, takes_images: bool = False) -> ModelsFile:
    """The models file, with an entry for this model."""
    if not model.source:
        return models
    entry = entry_for(model.source, models, takes_images)
    return models.with_entries({model.name: entry}, {model.name: f"{model.name}={model.source}"})
