"""The configs that a step works from."""

from dataclasses import dataclass, field, replace
from typing import Self

from harmbench.models.config import ModelsFile
from harmbench.models.named import NamedModel, with_model
from harmbench.steps.frozen_configs import FrozenConfigs
from harmbench.steps.options import ModelOptions


@dataclass(frozen=True)
class Configs:
    models: ModelsFile
    snapshot: FrozenConfigs = field(default_factory=FrozenConfigs)

    @classmethod
    def of(cls, options: ModelOptions) -> Self:
        """Read the files that the options name."""
        snapshot = FrozenConfigs.load(options.snapshot) if options.snapshot else FrozenConfigs()
        return cls(ModelsFile(options.models_config_file, snapshot.read_config), snapshot)

    def with_model(self, model: NamedModel, takes_images: bool = False) -> Self:
        """A copy that has an entry for a folder or a hub name."""
        return replace(self, models=with_model(self.models, model, takes_images))
