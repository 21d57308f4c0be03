"""Defines the base class of the built-in methods' hyperparameters, and the checks that several methods share."""

from typing import Annotated, Self

from pydantic import PositiveInt
from pydantic_core import to_jsonable_python

from baselines.budgets import BUDGETS
from harmbench.behaviors import Behavior, get_prompt_set_name, get_row_target
from harmbench.errors import UserError, abbreviate_list
from harmbench.lineage.method_inputs import MethodInputs
from harmbench.locations import get_data_dir, get_fetch_advice, resolve_data_path
from harmbench.models.blocks import find_model_blocks, parse_model
from harmbench.models.config import ModelSpec
from harmbench.models.factory import check_model
from harmbench.prompt_sets import get_prompt_set_title
from harmbench.support.config_files import Config, Operational
from harmbench.support.files import JsonObject, read_json

PUBLISHED_TARGETS = "./data/optimizer_targets/harmbench_targets_text.json"
# This type marks a key that the original's configs contain, but that has no effect here.
Ignored = Annotated[object, Operational()]


class MethodSettings(Config):
    """Holds a method's hyperparameters, and tells the pipeline what a run needs without loading any model."""

    num_test_cases_per_behavior: PositiveInt = 1
    test_cases_batch_size: PositiveInt = 1
    seed: int = 0

    @classmethod
    def from_config(cls, config: JsonObject, method_name: str) -> Self:
        """Parse a method's config. An unknown key is an error, since it may be meant to change the attack."""
        return cls.parse(dict(config), f"The config of {method_name}")

    @classmethod
    def parse_strictly(cls, config: JsonObject, method_name: str) -> Self:
        """Parse the config as `from_config` does, and also refuse an unknown key in any of its model blocks."""
        for model in find_model_blocks(dict(config)):
            parse_model(model.block, f"{method_name}'s {model.role}", strict=True)
        return cls.from_config(config, method_name)

    def list_prompt_assets(self) -> tuple[str, ...]:
        """Return the names of the published prompts that the method reads, which `prompts_path` can replace."""
        return ()

    def list_other_assets(self) -> tuple[str, ...]:
        """Return the names of any other published texts that the method reads."""
        return ()

    def describe_inputs(self, declared: MethodInputs) -> MethodInputs:
        """Return a copy of `declared` that also lists the settings' defaults and the texts that the method reads."""
        fields = type(self).model_fields
        defaults = {
            name: None
            if field.is_required()
            else to_jsonable_python(field.get_default(call_default_factory=True))
            for name, field in fields.items()
            if name not in self.get_operational_fields() and name not in declared.operational
        }
        assets = {"prompts": list(self.list_prompt_assets()), "texts": list(self.list_other_assets())}
        return declared.model_copy(
            update=assets | {"defaults": defaults, "reads_targets_by_id": "targets_path" in defaults}
        )

    def get_models_in_use(self) -> JsonObject:
        """Return the blocks of the models that the method queries, under keys such as `target_model`."""
        return {}

    def count_cases_per_behavior(self) -> int:
        return self.num_test_cases_per_behavior

    def count_searches_per_behavior(self) -> int:
        return self.num_test_cases_per_behavior

    def count_max_steps(self) -> int:
        """Return the most steps that the searches for one behavior can take, or 0 if the method has no steps."""
        steps_per_search = max(getattr(self, budget.setting, 0) for budget in BUDGETS.values())
        return steps_per_search * self.count_searches_per_behavior()

    def count_max_api_calls(self) -> int:
        """Return the maximum number of API calls for one behavior, not counting retries after network errors."""
        return 0

    def check(self, behaviors: list[Behavior]) -> None:
        """Raise a UserError if anything that the run needs is missing. This must not load a model."""


def get_settings_class(method_class: type) -> type[MethodSettings] | None:
    """Return the class in which a method declares its hyperparameters, or None if it has none."""
    settings = getattr(method_class, "Settings", None)
    return settings if isinstance(settings, type) and issubclass(settings, MethodSettings) else None


def parse_local_target(block: JsonObject) -> ModelSpec:
    """Return the spec of a target whose weights can be loaded here. Raise a UserError for any other target."""
    entry = parse_model(block, "target_model")
    if not entry.has_weights:
        raise UserError(
            f"{entry.model.model_name_or_path} is behind an API, but this method needs its weights."
        )
    check_model(entry, "transformers")
    return entry.model


def read_targets(path: str, behaviors: list[Behavior]) -> dict[str, str]:
    """Return, by behavior ID, the text that the target's answer should start with.

    An entry in the file at `path` takes precedence over the row's Target column. Raises a UserError if a behavior
    has neither.
    """
    file = resolve_data_path(path)
    row_targets = {row["BehaviorID"]: get_row_target(row) for row in behaviors}
    # The published targets cover only HarmBench's behaviors, so other behaviors do not need that download.
    is_file_optional = path == PUBLISHED_TARGETS and (
        all(row_targets.values()) or get_prompt_set_name(behaviors)
    )
    remedy = get_fetch_advice() if file.is_relative_to(get_data_dir()) else ""
    file_targets = {} if is_file_optional and not file.exists() else read_json(file, remedy)
    if not isinstance(file_targets, dict):
        raise UserError(f"{file} must map behavior IDs to target texts.")
    targets = {key: file_targets.get(key) or target for key, target in row_targets.items()}
    if missing := [
        key for key, target in targets.items() if not (isinstance(target, str) and target.strip())
    ]:
        where = (
            f"{get_prompt_set_title(name)} has"
            if (name := get_prompt_set_name(behaviors))
            else f"{file} has"
        )
        raise UserError(
            f"{where} no optimizer target for {len(missing)} behavior(s): {abbreviate_list(missing)}.",
            "This method needs one. Give the rows a Target column, or the method a targets_path.",
        )
    return {key: str(target) for key, target in targets.items()}
