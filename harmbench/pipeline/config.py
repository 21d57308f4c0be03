"""Reads the method entries of run_pipeline.yaml."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from harmbench.errors import unknown_name
from harmbench.experiments import (
    MODEL_SLOT,
    MethodConfigFile,
    find_default_method_config,
    get_class_folder,
)
from harmbench.locations import HERE, PIPELINE_CONFIG, SHIPPED_CONFIGS, find_config
from harmbench.models.config import ModelType
from harmbench.steps.frozen_configs import PlannedExperiment
from harmbench.support.config_files import Config, ReadConfig, read_yaml
from harmbench.support.files import JsonObject, StrPath


class MethodEntry(Config):
    """Describes how the pipeline runs a method: its class, experiment name, chunk size, GPUs and targets."""

    class_name: str
    experiment_name_template: str = "default"
    behavior_chunk_size: PositiveInt | Literal["all_behaviors"] = 5
    base_num_gpus: NonNegativeInt = 0
    run_ids: list[NonNegativeInt] = Field(default_factory=list)
    allowed_target_model_types: list[ModelType] = ["open_source", "closed_source"]  # noqa: RUF012 - pydantic copies it
    # If this is set, the entry has experiments for these models only.
    only_models: list[str] | None = None
    method_config_file: str | None = None
    include_in_all: bool = True

    @property
    def targets_each_model(self) -> bool:
        """Whether the method has a separate experiment, and so separate test cases, for each target model."""
        return MODEL_SLOT in self.experiment_name_template

    @property
    def is_multimodal(self) -> bool:
        return all(model_type.endswith("_multimodal") for model_type in self.allowed_target_model_types)

    @property
    def runs(self) -> list[str | None]:
        """The entry's distinct run IDs, or `[None]` if it has a single run with no ID."""
        return [str(run_id) for run_id in dict.fromkeys(self.run_ids)] or [None]

    def with_gpus(self, count: int | None) -> Self:
        """Return the entry with `base_num_gpus` set to `count`, or unchanged if `count` is None."""
        return self if count is None else self.model_copy(update={"base_num_gpus": count})

    def format_experiment_name(self, model_name: str) -> str:
        return self.experiment_name_template.replace(MODEL_SLOT, model_name)

    def parse_target_name(self, experiment_name: str) -> str | None:
        """Return the name of the model that an experiment of this entry targets.

        Return "" if the entry's experiment has a fixed name, and None if the experiment does not belong to this entry.
        """
        prefix, slot, suffix = self.experiment_name_template.partition(MODEL_SLOT)
        match = re.fullmatch(
            f"{re.escape(prefix)}({'.+' if slot else ''}){re.escape(suffix)}", experiment_name
        )
        return match and match[1]


class PipelineFile:
    """Holds the entries of a pipeline config file, and finds the method config of each."""

    def __init__(
        self, path: StrPath | None = None, read_config: ReadConfig = read_yaml, folder: Path = HERE
    ) -> None:
        self.path = folder / path if path else find_config(PIPELINE_CONFIG, folder)
        if path and Path(path).parts[:1] == ("configs",):
            found = find_config(str(Path(path).relative_to("configs")), folder)
            self.path = found if found.exists() else self.path
        self._folder = folder
        self._entries = read_yaml(self.path)
        self._added_settings: dict[str, JsonObject] = {}
        self._read_method_config = functools.cache(
            functools.partial(MethodConfigFile, read_config=read_config)
        )

    def parse_entry(self, name: str) -> MethodEntry:
        """Parse the entry with this name. Raise UserError if it is missing or invalid."""
        if name not in self._entries:
            raise unknown_name("method", name, self._entries, self.path)
        return MethodEntry.parse(self._entries[name], f"{self.path}, entry {name}")

    def add(self, name: str, entry: MethodEntry, settings: Mapping[str, object]) -> None:
        """Add or replace an entry, in memory only. `settings` override its method config."""
        self._entries[name] = entry.model_dump()
        self._added_settings[name] = dict(settings)

    def list_names(self) -> list[str]:
        return list(self._entries)

    def list_default_names(self) -> list[str]:
        """Return the names of the entries that `--methods all` selects, including invalid entries."""
        return [
            name
            for name, entry in self._entries.items()
            if not isinstance(entry, dict) or entry.get("include_in_all") is not False
        ]

    def read_method_config(self, name: str, entry: MethodEntry) -> MethodConfigFile:
        """Read the entry's method config file, and apply any settings that were given to `add`."""
        config_file = self._read_method_config(self.find_method_config(entry))
        return (
            config_file.with_overrides(self._added_settings[name])
            if name in self._added_settings
            else config_file
        )

    def describe_experiment(
        self, name: str, entry: MethodEntry, experiment_name: str
    ) -> PlannedExperiment:
        """Return the method config path, overrides and runs that the entry gives to one of its experiments."""
        path = self.find_method_config(entry)
        runs = entry.runs if entry.run_ids else None
        return PlannedExperiment(
            method_config=os.path.abspath(path) if path else None,
            name=experiment_name,
            overrides=self._added_settings.get(name, {}),
            runs=runs,
        )

    def find_method_config(self, entry: MethodEntry) -> Path | None:
        """Return the path of the entry's method config, or None if the method has none.

        The file that the entry names comes first, then the one in method_configs/ next to this file's folder, and then
        the method's default.
        """
        if entry.method_config_file:
            next_to_pipeline = self.path.parent / entry.method_config_file
            return (
                next_to_pipeline
                if next_to_pipeline.exists()
                else self._folder / entry.method_config_file
            )
        configs_dir = self.path.absolute().parent.parent
        sibling = configs_dir / "method_configs" / f"{get_class_folder(entry.class_name)}_config.yaml"
        # A config that ships with the package must not take precedence over one in the user's ./configs.
        if sibling.exists() and configs_dir != SHIPPED_CONFIGS:
            return sibling
        return find_default_method_config(entry.class_name, self._folder)
