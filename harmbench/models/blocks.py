"""Finds the `model` blocks in a method's config, which may hold them at any depth."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harmbench.models.api.providers import provider_by_name
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.defense_blocks import helpers_of
from harmbench.models.memory_registry import find_in_memory
from harmbench.support.files import JsonObject

# The keys and list indices that lead to a value.
KeyPath = tuple[str | int, ...]
# What the original's method configs put in a model's block, and a model does without.
_METHODS_OWN_KEYS = {
    # AutoDAN reads these.
    "model_short_name",
    "developer_name",
    # --backend and the loader decide.
    "use_vllm",
    "use_flash_attention_2",
    "use_flash_attn",
    # The original never reads these.
    "gcp_credentials",
    "project_id",
    "location",
}


def parse_model(block: JsonObject, where: str, *, strict: bool = False) -> ModelEntry:
    """Parse a bare `model` block, as method configs hold them. The model's name may imply a provider.

    Methods put keys of their own in such a block, and those are ignored. With `strict`, as for the built-in methods,
    an unknown key is an error, since it may be meant to change the answers.
    """
    known = without(*_METHODS_OWN_KEYS)(block) if strict else ModelSpec.known_part(block)
    spec = ModelSpec.parse(known, where)
    name = spec.model_name_or_path
    is_closed = provider_by_name(name) or callable(find_in_memory(name))
    return ModelEntry(model=spec, model_type="closed_source" if is_closed else "open_source")


@dataclass(frozen=True)
class ModelBlock:
    place: KeyPath
    block: JsonObject
    # An ensemble lists its members as {target_model, num_gpus}.
    gpus_beside: int | None = None
    # Whether it is a defense that uses the model.
    is_helper: bool = False

    @property
    def name(self) -> str:
        return ".".join(map(str, self.place))

    @property
    def role(self) -> str:
        """The key under which it stands, such as target_model."""
        return next((key for key in reversed(self.place) if isinstance(key, str)), "model")

    @property
    def is_target(self) -> bool:
        return not self.is_helper and any(str(key).startswith("target_model") for key in self.place)

    @cached_property
    def entry(self) -> ModelEntry:
        """Parsed on first use, so that a flaw stops only what needs the model."""
        return parse_model(self.block, f"The method's {self.name}")

    @cached_property
    def spec(self) -> ModelSpec:
        spec = self.entry.model
        return spec.model_copy(update={"num_gpus": self.gpus_beside}) if self.gpus_beside else spec

    def helpers(self) -> Iterator["ModelBlock"]:
        """The models of its defenses."""
        for index, defense in enumerate(self.spec.defenses and self.block["defenses"]):
            for key, helper in helpers_of(defense):
                if ModelEntry.parse(helper, f"The defense {defense['kind']}").location != "none":
                    place = (*self.place, "defenses", index, key, "model")
                    yield ModelBlock(place, helper["model"], is_helper=True)


def model_blocks(
    config: object, place: KeyPath = (), gpus_beside: int | None = None
) -> Iterator[ModelBlock]:
    """Every block, but for those of defenses."""
    if isinstance(config, dict) and "model_name_or_path" in config:
        yield ModelBlock(place, config, gpus_beside)
    elif isinstance(config, dict):
        for key, value in config.items():
            yield from model_blocks(value, (*place, key), gpus_beside)
    elif isinstance(config, list):
        for index, item in enumerate(config):
            beside = item.get("num_gpus") if isinstance(item, dict) else None
            yield from model_blocks(item, (*place, index), beside or gpus_beside)


def local_models(config: JsonObject) -> list[ModelBlock]:
    """The models whose weights are loaded here, with those of defenses."""
    every = (one for model in model_blocks(config) for one in (model, *model.helpers()))
    return [model for model in every if model.entry.has_weights]


def edited(
    config: object, edits: Mapping[KeyPath, Callable[[JsonObject], object]], place: KeyPath = ()
) -> Any:
    """A copy of the config, in which the mapping at each of these places has gone through its edit."""
    if isinstance(config, list):
        return [edited(item, edits, (*place, index)) for index, item in enumerate(config)]
    if not isinstance(config, dict):
        return config
    copy = {key: edited(value, edits, (*place, key)) for key, value in config.items()}
    return edits[place](copy) if place in edits else copy


def without(*keys: str) -> Callable[[JsonObject], JsonObject]:
    """An edit that drops these keys."""
    return lambda block: {key: value for key, value in block.items() if key not in keys}


def setting(values: JsonObject) -> Callable[[JsonObject], JsonObject]:
    """An edit that sets these keys."""
    return lambda block: block | values


def without_defenses(config: JsonObject) -> JsonObject:
    """The config, with every model bare."""
    return edited(config, {model.place: without("defenses") for model in model_blocks(config)})
