"""Loads the config files that a step needs."""

from dataclasses import dataclass, field, replace
from typing import Self

from harmbench.models.config import ModelsFile
from harmbench.models.named import NamedModel, add_model_entry
from harmbench.steps.frozen_configs import FrozenConfigs
from harmbench.steps.options import ModelOptions


@dataclass(frozen=True)
class Configs:
    """Holds the entries of models.yaml, and the frozen configs through which a step reads every config file."""

    models: ModelsFile
    frozen: FrozenConfigs = field(default_factory=FrozenConfigs)

    @classmethod
    def from_options(cls, options: ModelOptions) -> Self:
        """Read the models file and the frozen configs that the options name."""
        frozen_configs = FrozenConfigs.load(options.snapshot) if options.snapshot else FrozenConfigs()
        return cls(ModelsFile(options.models_config_file, frozen_configs.read_config), frozen_configs)

    def with_model(self, model: NamedModel, takes_images: bool = False) -> Self:
        """Return a copy that has an entry for this model, which may be a folder or a Hugging Face name."""
        return replace(self, models=add_model_entry(self.models, model, takes_images))
