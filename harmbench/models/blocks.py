"""Finds and edits the `model` blocks in a method's config, which may be nested at any depth."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harmbench.models.api.providers import infer_provider
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.defense_blocks import find_defense_entries
from harmbench.support.files import JsonObject

# A key path lists the keys and list indices that lead to a value in a config.
KeyPath = tuple[str | int, ...]
# The original's method configs put these keys in a model's block, but they are not settings of the model.
_METHOD_ONLY_KEYS = {
    # AutoDAN reads these.
    "model_short_name",
    "developer_name",
    # The --backend flag and the loader make these choices.
    "use_vllm",
    "use_flash_attention_2",
    "use_flash_attn",
    # The original never reads these.
    "gcp_credentials",
    "project_id",
    "location",
}


def parse_model(block: JsonObject, where: str, *, strict: bool = False) -> ModelEntry:
    """Parse a `model` block from a method's config into an entry. The model's name may imply a provider.

    Methods add their own keys to such a block, and those are ignored. With `strict`, which the built-in methods use, an
    unknown key is an error, since it may have been meant to change the answers.
    """
    model_settings = (
        drop_keys(*_METHOD_ONLY_KEYS)(block) if strict else ModelSpec.select_known_keys(block)
    )
    spec = ModelSpec.parse(model_settings, where)
    is_closed = infer_provider(spec.model_name_or_path)
    return ModelEntry(model=spec, model_type="closed_source" if is_closed else "open_source")


@dataclass(frozen=True)
class ModelBlock:
    """A `ModelBlock` is one model's settings in a method's config, together with their position in that config."""

    key_path: KeyPath
    block: JsonObject
    # An ensemble lists each member as {target_model, num_gpus}, so this count is stored outside the block.
    member_gpus: int | None = None
    # This is true for a model that one of the defenses uses.
    is_defense_model: bool = False

    @property
    def name(self) -> str:
        """The name is the block's dotted path in the config."""
        return ".".join(map(str, self.key_path))

    @property
    def role(self) -> str:
        """The role is the key that holds the block, such as target_model."""
        return next((key for key in reversed(self.key_path) if isinstance(key, str)), "model")

    @property
    def is_target(self) -> bool:
        return not self.is_defense_model and any(
            str(key).startswith("target_model") for key in self.key_path
        )

    @cached_property
    def entry(self) -> ModelEntry:
        """The entry is parsed on first use, so that an invalid block stops only the code that needs this model."""
        return parse_model(self.block, f"The method's {self.name}")

    @cached_property
    def spec(self) -> ModelSpec:
        spec = self.entry.model
        return spec.model_copy(update={"num_gpus": self.member_gpus}) if self.member_gpus else spec

    def find_defense_blocks(self) -> Iterator["ModelBlock"]:
        """Yield the blocks of the models that this model's defenses use."""
        for index, defense in enumerate(self.spec.defenses and self.block["defenses"]):
            for key, entry in find_defense_entries(defense):
                if ModelEntry.parse(entry, f"The defense {defense['kind']}").location != "none":
                    key_path = (*self.key_path, "defenses", index, key, "model")
                    yield ModelBlock(key_path, entry["model"], is_defense_model=True)


def find_model_blocks(
    config: object, key_path: KeyPath = (), member_gpus: int | None = None
) -> Iterator[ModelBlock]:
    """Yield every model block in the config, except those inside defenses."""
    if isinstance(config, dict) and "model_name_or_path" in config:
        yield ModelBlock(key_path, config, member_gpus)
    elif isinstance(config, dict):
        for key, value in config.items():
            yield from find_model_blocks(value, (*key_path, key), member_gpus)
    elif isinstance(config, list):
        for index, item in enumerate(config):
            item_gpus = item.get("num_gpus") if isinstance(item, dict) else None
            yield from find_model_blocks(item, (*key_path, index), item_gpus or member_gpus)


def find_local_models(config: JsonObject) -> list[ModelBlock]:
    """Return the blocks of the models whose weights are loaded in this process, including the defenses' models."""
    all_blocks = (
        block for model in find_model_blocks(config) for block in (model, *model.find_defense_blocks())
    )
    return [model for model in all_blocks if model.entry.has_weights]


def apply_edits(
    config: object, edits: Mapping[KeyPath, Callable[[JsonObject], object]], key_path: KeyPath = ()
) -> Any:
    """Return a copy of the config in which the mapping at each key path in `edits` is replaced by its edited form."""
    if isinstance(config, list):
        return [apply_edits(item, edits, (*key_path, index)) for index, item in enumerate(config)]
    if not isinstance(config, dict):
        return config
    copy = {key: apply_edits(value, edits, (*key_path, key)) for key, value in config.items()}
    return edits[key_path](copy) if key_path in edits else copy


def drop_keys(*keys: str) -> Callable[[JsonObject], JsonObject]:
    """Return an edit, for `apply_edits`, that removes these keys from a block."""
    return lambda block: {key: value for key, value in block.items() if key not in keys}


def set_keys(values: JsonObject) -> Callable[[JsonObject], JsonObject]:
    """Return an edit, for `apply_edits`, that sets these values in a block."""
    return lambda block: block | values


def remove_defenses(config: JsonObject) -> JsonObject:
    """Return a copy of the config in which no model has defenses."""
    return apply_edits(
        config, {model.key_path: drop_keys("defenses") for model in find_model_blocks(config)}
    )
