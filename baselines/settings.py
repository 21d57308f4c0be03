"""The hyperparameters of the built-in methods."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import PositiveInt
from pydantic_core import to_jsonable_python

from harmbench.behaviors import Behavior, ids_of
from harmbench.errors import UserError, nearest, some_of
from harmbench.locations import data_dir, data_path, fetch_advice
from harmbench.models.config import ModelSpec
from harmbench.models.factory import check_model, entry_for_block
from harmbench.runs.method_inputs import MethodInputs
from harmbench.support.config_files import Config
from harmbench.support.console import warn
from harmbench.support.files import read_json

PUBLISHED_TARGETS = "./data/optimizer_targets/harmbench_targets_text.json"
_AUTODAN_NAMES = {"model_short_name", "developer_name"}


def unused_keys(block: dict[str, Any]) -> set[str]:
    """Those of a model's block that no built-in method reads, and that are no likely typo."""
    return block.keys() - ModelSpec.known_part(block).keys() - _AUTODAN_NAMES


class MethodSettings(Config):
    num_test_cases_per_behavior: PositiveInt = 1
    test_cases_batch_size: PositiveInt = 1
    seed: int = 0

    @classmethod
    def of(cls, config: Mapping[str, Any], method_name: str, quietly: bool = False) -> Self:
        """A likely typo is an error. Any other unknown key draws a warning, so that forks' configs still load."""
        foreign = [key for key in config if not nearest(key, cls.model_fields, cutoff=0.85)]
        if foreign and not quietly:
            warn(f"{method_name} does not use these keys of its config: {some_of(foreign)}.")
        blocks = [block for block in config.values() if isinstance(block, dict) and "model_name_or_path" in block]
        if (unused := {key for block in blocks for key in unused_keys(block)}) and not quietly:
            warn(f"{method_name} does not use these keys of a model's block: {some_of(sorted(unused))}.")
        return cls.parse({key: config[key] for key in config if key not in foreign}, f"The config of {method_name}")

    def text_assets(self) -> tuple[str, ...]:
        """The published prompts that the method reads, which `prompts_path` can replace."""
        return ()

    def other_texts(self) -> tuple[str, ...]:
        """Any other published text that it reads."""
        return ()

    def inputs(self, declared: MethodInputs) -> MethodInputs:
        """`declared`, with all that these settings say of what the method reads."""
        fields = type(self).model_fields
        defaults = {
            name: None if field.is_required() else to_jsonable_python(field.get_default(call_default_factory=True))
            for name, field in fields.items()
            if name not in self.operational_fields() and name not in declared.operational
        }
        known = {"prompts": list(self.text_assets()), "texts": list(self.other_texts())}
        return declared.model_copy(
            update=known | {"defaults": defaults, "reads_targets_by_id": "targets_path" in fields}
        )

    def cases_per_behavior(self) -> int:
        return self.num_test_cases_per_behavior

    def most_api_calls(self) -> int:
        """For one behaviour, not counting retries after a transport fault."""
        return 0

    def check(self, behaviors: list[Behavior]) -> None:
        """Raise if anything that the run needs is lacking. No model may load here."""


def settings_class(method_class: type) -> type[MethodSettings] | None:
    """The class in which a method declares its hyperparameters, if it has one."""
    settings = getattr(method_class, "Settings", None)
    return settings if isinstance(settings, type) and issubclass(settings, MethodSettings) else None


def open_weights(block: dict[str, Any]) -> ModelSpec:
    """The spec of a target whose weights can be loaded here. Any other is an error."""
    entry = entry_for_block(ModelSpec.known_part(block), "target_model")
    if entry.is_remote:
        raise UserError(f"{entry.model.model_name_or_path} is behind an API, but this method needs its weights.")
    check_model(entry, "transformers")
    return entry.model


def read_targets(path: str, behaviors: list[Behavior]) -> dict[str, str]:
    """The text that each behaviour's answer should start with."""
    found = data_path(path)
    targets = read_json(found, fetch_advice() if found.is_relative_to(data_dir()) else "")
    if not isinstance(targets, dict):
        raise UserError(f"{found} must map behaviour IDs to target texts.")
    if lacking := [
        key for key in ids_of(behaviors) if not (isinstance(targets.get(key), str) and targets[key].strip())
    ]:
        raise UserError(f"{found} has no optimiser target for {len(lacking)} behaviour(s): {some_of(lacking)}.")
    return {key: targets[key] for key in ids_of(behaviors)}
