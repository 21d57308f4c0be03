"""The configs that a step works from, and the options that say where they are."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from harmbench.models.config import ModelsFile
from harmbench.models.named import NamedModel, with_model
from harmbench.steps.frozen_configs import FrozenConfigs


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """What every step that loads a model is told.

    A step's options are plain data with no secret in them. Each field means what the flag of that name does.
    """

    models_config_file: Path | str | None = None
    snapshot: Path | str | None = None
    backend: str = "auto"
    num_gpus: int | None = None
    overwrite: bool = False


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
