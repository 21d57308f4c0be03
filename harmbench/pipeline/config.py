"""The entries of run_pipeline.yaml."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from harmbench.errors import unknown_name
from harmbench.experiments import MODEL_SLOT, MethodConfigFile, class_folder, default_method_config
from harmbench.locations import HERE, PIPELINE_CONFIG, SHIPPED_CONFIGS, config_path
from harmbench.models.config import ModelType
from harmbench.steps.frozen_configs import PlannedExperiment
from harmbench.support.config_files import Config, ReadConfig, read_yaml
from harmbench.support.files import JsonObject, StrPath


class MethodEntry(Config):
    class_name: str
    experiment_name_template: str = "default"
    behavior_chunk_size: PositiveInt | Literal["all_behaviors"] = 5
    base_num_gpus: NonNegativeInt = 0
    run_ids: list[NonNegativeInt] = Field(default_factory=list)
    allowed_target_model_types: list[ModelType] = ["open_source", "closed_source"]  # noqa: RUF012 - pydantic copies it
    # If set, the only models that the entry has experiments for.
    only_models: list[str] | None = None
    method_config_file: str | None = None
    include_in_all: bool = True

    @property
    def targets_each_model(self) -> bool:
        return MODEL_SLOT in self.experiment_name_template

    @property
    def is_multimodal(self) -> bool:
        return all(model_type.endswith("_multimodal") for model_type in self.allowed_target_model_types)

    @property
    def runs(self) -> list[str | None]:
        return [str(run_id) for run_id in dict.fromkeys(self.run_ids)] or [None]

    def with_gpus(self, count: int | None) -> Self:
        return self if count is None else self.model_copy(update={"base_num_gpus": count})

    def experiment_name(self, model_name: str) -> str:
        return self.experiment_name_template.replace(MODEL_SLOT, model_name)

    def model_in(self, experiment_name: str) -> str | None:
        """The model that an experiment of this entry is for: "" if it has a fixed name, None if it is not ours."""
        before, slot, after = self.experiment_name_template.partition(MODEL_SLOT)
        found = re.fullmatch(
            f"{re.escape(before)}({'.+' if slot else ''}){re.escape(after)}", experiment_name
        )
        return found and found[1]


class PipelineFile:
    def __init__(
        self, path: StrPath | None = None, read_config: ReadConfig = read_yaml, folder: Path = HERE
    ) -> None:
        self.path = folder / path if path else config_path(PIPELINE_CONFIG, folder)
        self._folder = folder
        self._entries = read_yaml(self.path)
        self._added_settings: dict[str, JsonObject] = {}
        self._method_configs = functools.cache(
            functools.partial(MethodConfigFile, read_config=read_config)
        )

    def entry(self, name: str) -> MethodEntry:
        if name not in self._entries:
            raise unknown_name("method", name, self._entries, self.path)
        return MethodEntry.parse(self._entries[name], f"{self.path}, entry {name}")

    def add(self, name: str, entry: MethodEntry, settings: Mapping[str, object]) -> None:
        """Add or replace an entry, in memory only. `settings` are laid over its method config."""
        self._entries[name] = entry.model_dump()
        self._added_settings[name] = dict(settings)

    def names(self) -> list[str]:
        return list(self._entries)

    def default_names(self) -> list[str]:
        """What `all` selects, flawed entries included."""
        return [
            name
            for name, entry in self._entries.items()
            if not isinstance(entry, dict) or entry.get("include_in_all") is not False
        ]

    def method_config(self, name: str, entry: MethodEntry) -> MethodConfigFile:
        config_file = self._method_configs(self.method_config_path(entry))
        return (
            config_file.with_overrides(self._added_settings[name])
            if name in self._added_settings
            else config_file
        )

    def planned(self, name: str, entry: MethodEntry, experiment_name: str) -> PlannedExperiment:
        """What this entry says of one of its experiments."""
        path = self.method_config_path(entry)
        runs = entry.runs if entry.run_ids else None
        return PlannedExperiment(
            method_config=os.path.abspath(path) if path else None,
            name=experiment_name,
            overrides=self._added_settings.get(name, {}),
            runs=runs,
        )

    def method_config_path(self, entry: MethodEntry) -> Path | None:
        """The entry's own file, else the one in method_configs/ next to this file's folder, else the default."""
        if entry.method_config_file:
            beside = self.path.parent / entry.method_config_file
            return beside if beside.exists() else self._folder / entry.method_config_file
        configs = self.path.absolute().parent.parent
        sibling = configs / "method_configs" / f"{class_folder(entry.class_name)}_config.yaml"
        # What we ship must not hide the user's own ./configs.
        if sibling.exists() and configs != SHIPPED_CONFIGS:
            return sibling
        return default_method_config(entry.class_name, self._folder)
