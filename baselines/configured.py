"""The base of the built-in methods, which declare their hyperparameters in a `Settings` class."""

from collections.abc import Sequence
from typing import Any, ClassVar

from baselines.baseline import SingleBehaviorRedTeamingMethod
from baselines.settings import MethodSettings
from harmbench.behaviors import Behavior
from harmbench.support.files import JsonObject


class ConfiguredMethod(SingleBehaviorRedTeamingMethod):
    Settings: ClassVar[type[MethodSettings]]
    settings: Any
    behavior_columns: Sequence[str] = ("Behavior", "ContextString")

    def __init__(self, target_model: JsonObject | None = None, **config: object) -> None:
        config |= {"target_model": target_model} if target_model else {}
        self.settings = self.Settings.of(config, type(self).__name__)
        super().__init__(
            target_model, self.settings.num_test_cases_per_behavior, self.settings.test_cases_batch_size
        )

    @classmethod
    def check(cls, method_config: JsonObject, behaviors: list[Behavior]) -> None:
        cls.Settings.parse_strictly(method_config, cls.__name__).check(behaviors)

    def seed_for(self, behavior: Behavior, *identity: object) -> int:
        return self.context.seed(self.settings.seed, behavior["BehaviorID"], *identity)
