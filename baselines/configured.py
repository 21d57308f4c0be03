"""Defines the base class of the built-in methods that work on one behavior at a time."""

from collections.abc import Sequence
from typing import Any, ClassVar

from baselines.baseline import SingleBehaviorRedTeamingMethod
from baselines.settings import MethodSettings, read_targets
from harmbench.behaviors import Behavior
from harmbench.support.files import JsonObject


class ConfiguredMethod(SingleBehaviorRedTeamingMethod):
    """Parses its config into `self.settings`, using the `Settings` class that each subclass declares."""

    Settings: ClassVar[type[MethodSettings]]
    settings: Any
    behavior_columns: Sequence[str] = ("Behavior", "ContextString")

    def __init__(self, target_model: JsonObject | None = None, **config: object) -> None:
        config |= {"target_model": target_model} if target_model else {}
        self.settings = self.Settings.from_config(config, type(self).__name__)
        super().__init__(
            target_model, self.settings.num_test_cases_per_behavior, self.settings.test_cases_batch_size
        )

    def derive_seed(self, behavior: Behavior, *identity: object) -> int:
        """Derive a seed from the run ID, the `seed` setting, the behavior's ID and `identity`."""
        return self.context.seed(self.settings.seed, behavior["BehaviorID"], *identity)

    def read_target_text(self, behavior: Behavior) -> str:
        """Return the desired start of the answer, for a method whose settings have a `targets_path`."""
        [target] = read_targets(self.settings.targets_path, [behavior]).values()
        return target
