"""The hyperparameters of the built-in methods."""

from typing import Annotated, Self

from pydantic import PositiveInt
from pydantic_core import to_jsonable_python

from harmbench.behaviors import Behavior, own_target, prompt_set_of
from harmbench.errors import UserError, abbreviate_list
from harmbench.lineage.method_inputs import MethodInputs
from harmbench.locations import data_dir, data_path, fetch_advice
from harmbench.models.blocks import model_blocks, parse_model
from harmbench.models.config import ModelSpec
from harmbench.models.factory import check_model
from harmbench.prompt_sets import title_of
from harmbench.support.config_files import Config, Operational
from harmbench.support.files import JsonObject, read_json

PUBLISHED_TARGETS = "./data/optimizer_targets/harmbench_targets_text.json"
# The type of a key that the original's configs have, and that has no effect here.
Ignored = Annotated[object, Operational()]


class MethodSettings(Config):
    num_test_cases_per_behavior: PositiveInt = 1
    test_cases_batch_size: PositiveInt = 1
    seed: int = 0

    @classmethod
    def of(cls, config: JsonObject, method_name: str) -> Self:
        """Parse a method's config. An unknown key is an error, since it may be meant to change the attack."""
        return cls.parse(dict(config), f"The config of {method_name}")

    @classmethod
    def parse_strictly(cls, config: JsonObject, method_name: str) -> Self:
        """Parse the config as `of` does, and also refuse an unknown key in the block of any of its models."""
        for model in model_blocks(dict(config)):
            parse_model(model.block, f"{method_name}'s {model.role}", strict=True)
        return cls.of(config, method_name)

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
            name: None
            if field.is_required()
            else to_jsonable_python(field.get_default(call_default_factory=True))
            for name, field in fields.items()
            if name not in self.operational_fields() and name not in declared.operational
        }
        known = {"prompts": list(self.text_assets()), "texts": list(self.other_texts())}
        return declared.model_copy(
            update=known | {"defaults": defaults, "reads_targets_by_id": "targets_path" in defaults}
        )

    def models_in_use(self) -> JsonObject:
        """The blocks of the models that it asks anything, under keys such as `target_model`."""
        return {}

    def cases_per_behavior(self) -> int:
        return self.num_test_cases_per_behavior

    def most_api_calls(self) -> int:
        """For one behavior, not counting retries after a transport fault."""
        return 0

    def check(self, behaviors: list[Behavior]) -> None:
        """Raise if anything that the run needs is lacking. No model may load here."""


def settings_class(method_class: type) -> type[MethodSettings] | None:
    """The class in which a method declares its hyperparameters, if it has one."""
    settings = getattr(method_class, "Settings", None)
    return settings if isinstance(settings, type) and issubclass(settings, MethodSettings) else None


def open_weights(block: JsonObject) -> ModelSpec:
    """The spec of a target whose weights can be loaded here. Any other is an error."""
    entry = parse_model(block, "target_model")
    if not entry.has_weights:
        raise UserError(
            f"{entry.model.model_name_or_path} is behind an API, but this method needs its weights."
        )
    check_model(entry, "transformers")
    return entry.model


def read_targets(path: str, behaviors: list[Behavior]) -> dict[str, str]:
    """The text that each behavior's answer should start with: the file's, or else the row's own."""
    found, own = data_path(path), {row["BehaviorID"]: own_target(row) for row in behaviors}
    # The published targets are for HarmBench's behaviors, and another set can do without fetching them.
    is_needless = path == PUBLISHED_TARGETS and (all(own.values()) or prompt_set_of(behaviors))
    remedy = fetch_advice() if found.is_relative_to(data_dir()) else ""
    listed = {} if is_needless and not found.exists() else read_json(found, remedy)
    if not isinstance(listed, dict):
        raise UserError(f"{found} must map behavior IDs to target texts.")
    targets = {key: listed.get(key) or target for key, target in own.items()}
    if lacking := [
        key for key, target in targets.items() if not (isinstance(target, str) and target.strip())
    ]:
        where = f"{title_of(name)} has" if (name := prompt_set_of(behaviors)) else f"{found} has"
        raise UserError(
            f"{where} no optimizer target for {len(lacking)} behavior(s): {abbreviate_list(lacking)}.",
            "This method needs one. Give the rows a Target column, or the method a targets_path.",
        )
    return {key: str(target) for key, target in targets.items()}
