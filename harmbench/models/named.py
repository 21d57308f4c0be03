"""Builds the entry for a model that is not in models.yaml: a folder, a Hub name, a glob or a function."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harmbench.errors import UserError, abbreviate_list, unknown_name
from harmbench.lineage.input_locations import make_path_portable
from harmbench.models.config import ModelsFile, ModelSpec
from harmbench.models.sources import find_local_file, split_base_and_adapter, split_revision
from harmbench.support.console import warn
from harmbench.support.files import JsonObject
from harmbench.support.names import make_natural_sort_key
from harmbench.support.plugins import is_code_reference

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_WILDCARD = re.compile(r"[*?\[]")
_TEMPLATE_KEYS = ("chat_template", "fschat_template")
# These settings say how to load some weights and how to talk to them. Any other setting that can change an answer,
# such as a system message, a revision or a quantization, makes an entry another model than its weights.
_INHERITED_KEYS = (
    *_TEMPLATE_KEYS,
    "dtype",
    "trust_remote_code",
    "max_model_len",
    "use_fast_tokenizer",
    "legacy",
    "padding_side",
    "pad_token",
    "eos_token",
    "processor_kwargs",
    "reasoning_tokens",
    "reasoning_marks",
)


@dataclass(frozen=True)
class NamedModel:
    # This name is used in file names and in the report.
    name: str
    # The source is a folder, a Hub name or package.module:function. It is None for an entry of the models file.
    source: str | None = None


def _format_folder_path(path: str) -> str:
    # The leading dot keeps a relative path from being mistaken for a Hub name.
    return os.path.join(".", make_path_portable(path))


def _expand_glob(pattern: str) -> list[NamedModel]:
    paths = sorted(glob.glob(pattern), key=make_natural_sort_key)
    folders = list(filter(os.path.isdir, paths))
    if not folders:
        raise UserError(f"No folder matches {pattern!r}.")
    if files := [path for path in paths if path not in folders]:
        warn(f"Left out the matches of {pattern!r} that are not folders: {abbreviate_list(files)}.")
    # Name each model by its path from the first wildcard on, since that is the part in which the folders differ.
    first_wildcard = next(
        index for index, part in enumerate(Path(pattern).parts) if _WILDCARD.search(part)
    )
    return [
        NamedModel("--".join(Path(folder).parts[first_wildcard:]), _format_folder_path(folder))
        for folder in folders
    ]


def _parse_source(reference: str) -> NamedModel | None:
    """Return the model that a folder, a function's name or a Hub name refers to, or None for any other text."""
    path = os.path.expanduser(reference)
    if os.path.isdir(path):
        return NamedModel(os.path.basename(os.path.abspath(path)), _format_folder_path(path))
    if _HUB_NAME.fullmatch(reference) or is_code_reference(reference):
        return NamedModel(re.sub("[/:]", "--", reference), reference)
    return None


def find_models(reference: str, models: ModelsFile) -> list[NamedModel]:
    """Return the models that one value of --models refers to. Raise `UserError` if there are none.

    The value is an entry's name, a glob, a folder, a Hub name or a function's name. The last three may
    have a NAME= prefix.
    """
    models.check_not_misplaced(reference)
    if reference in models.entries:
        return [NamedModel(reference)]
    if model := _parse_source(reference):
        return [model]
    for equals in re.finditer("=", reference):
        name, model = reference[: equals.start()], _parse_source(reference[equals.end() :])
        if model and name and "/" not in name:
            return [NamedModel(name, model.source)]
    if _WILDCARD.search(reference):
        return _expand_glob(os.path.expanduser(reference))
    if "/" in reference or reference.startswith("."):
        raise UserError(f"The model folder {reference} does not exist.")
    error = unknown_name("model", reference, models.entries, models.path)
    raise UserError(
        f"{error} It is not a folder, an organization/model or a package.module:function either."
    )


def _find_inherited_settings(base: ModelSpec, models: ModelsFile) -> JsonObject:
    """Return the template, dtype and GPU count of the first entry that runs these weights as a plain local target.

    The result has the form of an entry. It is empty if there is no such entry.
    """
    for name in models.entries:
        try:
            entry = models.get_entry(name)
        except UserError:  # An invalid entry is reported when it is itself used.
            continue
        is_plain = not (
            entry.location == "api"
            or entry.judge
            or entry.model.adapter
            or entry.model.defenses
            or name in models.references
        )
        if is_plain and entry.model.model_name_or_path == base.model_name_or_path:
            # Keep an entry-level GPU count out of the `model` block, since a method's config may copy that block.
            excluded = {} if entry.num_gpus is None else {"model": {"num_gpus"}}
            inherited = entry.model.get_operational_fields() | dict.fromkeys(_INHERITED_KEYS, True)
            included: JsonObject = {"num_gpus": True, "model": inherited}
            return entry.model_dump(exclude_defaults=True, include=included, exclude=excluded)
    return {}


def build_model_entry(source: str, models: ModelsFile, takes_images: bool) -> JsonObject:
    """Build the entry for a `NamedModel`'s source, starting from any existing entry for the same weights."""
    if is_code_reference(source):
        return {"model": {"model_name_or_path": source}}
    name, revision = split_revision(source)
    base, adapter = split_base_and_adapter(
        ModelSpec(model_name_or_path=name, revision=revision), download=True
    )
    base_entry = _find_inherited_settings(base, models)
    block = (
        {"reasoning_tokens": "auto"}
        | base_entry.get("model", {})
        | base.model_dump(exclude_defaults=True)
    )
    if adapter:
        block["adapter"] = source
        if find_local_file(
            adapter, "chat_template.jinja"
        ):  # The adapter was trained with its own template.
            block = {key: value for key, value in block.items() if key not in _TEMPLATE_KEYS}
    return base_entry | {
        "model": block,
        "model_type": "open_source_multimodal" if takes_images else "open_source",
    }


def deduplicate_models(selected: Iterable[NamedModel], models: ModelsFile) -> list[NamedModel]:
    """Return the models without duplicates. Raise `UserError` if two different models have the same name."""
    by_name: dict[str, NamedModel] = {}
    for model in selected:
        existing = by_name.setdefault(
            model.name, NamedModel(model.name) if model.name in models.entries else model
        )
        if existing != model:
            raise UserError(
                f"{existing.source or 'An entry of models.yaml'} and {model.source} would both be saved as "
                f"{model.name!r}. Choose a name, as in NAME={model.source}"
            )
    return list(by_name.values())


def add_model_entry(models: ModelsFile, model: NamedModel, takes_images: bool = False) -> ModelsFile:
    """Return the models file with an entry for this model. The given object is not modified."""
    if not model.source:
        return models
    entry = build_model_entry(model.source, models, takes_images)
    return models.with_entries({model.name: entry}, {model.name: f"{model.name}={model.source}"})
