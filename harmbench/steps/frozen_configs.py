"""Freezes the config files when the pipeline makes a plan, so that later edits do not affect its queued jobs.

The frozen copy is saved without secrets such as API keys. A job reads those from the live config files.
"""

import os
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import Field

from harmbench.errors import UserError
from harmbench.lineage.recipe import flatten_settings
from harmbench.models.api.providers import infer_provider
from harmbench.support.config_files import Config, read_yaml
from harmbench.support.files import JsonObject, StrPath, digest, write_atomically
from harmbench.support.secrets import is_secret_name, mask

_WITHHELD = "<withheld>"


def _remove_secrets(value: object, is_secret: bool = False) -> Any:
    """Return a copy of a config value in which each secret is replaced by a marker.

    `is_secret` is true for a value that is stored under a secret's name, such as `token`.
    """
    if isinstance(value, dict):
        return {
            key: _remove_secrets(item, is_secret or is_secret_name(key)) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_remove_secrets(item, is_secret) for item in value]
    # A string in angle brackets is one of the original's placeholders or refers to a model's entry, so it is no secret.
    if not isinstance(value, str) or value.startswith("<"):
        return value
    if is_secret:
        return _WITHHELD
    return value if mask(value) == value else mask(value) + _WITHHELD


def _identify_endpoint(block: JsonObject) -> list[Any]:
    """Return a value that is equal for two model blocks if they send their requests to the same endpoint."""
    if block.get("base_url") or block.get("provider"):
        return [str(block.get("base_url")), block.get("provider")]
    return [infer_provider(str(block.get("model_name_or_path", "")))]


def _restore_secrets(frozen: Any, live: Any, is_secret: bool = False) -> Any:
    """Return a frozen config value with each secret filled in from the same position in the live config.

    A secret stays withheld if its block now names another endpoint, so that no key is sent to the wrong server.
    """
    if isinstance(frozen, dict):
        is_same_endpoint = isinstance(live, dict) and _identify_endpoint(
            _remove_secrets(live)
        ) == _identify_endpoint(frozen)
        return {
            key: _restore_secrets(
                item, live.get(key) if is_same_endpoint else None, is_secret or is_secret_name(key)
            )
            for key, item in frozen.items()
        }
    if isinstance(frozen, list):
        live_items = (
            live if isinstance(live, list) and len(live) == len(frozen) else [None] * len(frozen)
        )
        return [
            _restore_secrets(item, live_item, is_secret)
            for item, live_item in zip(frozen, live_items, strict=True)
        ]
    return live if _remove_secrets(live, is_secret) == frozen else frozen


def require_secrets(config: object) -> None:
    """Raise a UserError if this config has a secret that was left out when it was frozen, and was not restored."""
    for name, value in flatten_settings(config):
        if _WITHHELD in str(value):
            raise UserError(
                f"This job was planned with a secret ({name}) that models.yaml or the method's config no longer holds "
                "for the same endpoint. Put it back, or run the pipeline again."
            )


class PlannedExperiment(Config):
    """Records how the plan configured one experiment of a method."""

    method_config: str | None = None
    name: str
    overrides: JsonObject = Field(default_factory=dict)
    # These are the IDs of the planned runs. None means whichever runs exist.
    runs: list[str | None] | None = None


class FrozenConfigs(Config):
    """Caches the content of config files, and saves it for a plan's jobs.

    A file is read from disk the first time that it is asked for, so an empty instance gives the live configs.
    """

    # The keys are the absolute paths of the config files.
    configs: dict[str, JsonObject] = Field(default_factory=dict)
    # The keys are the absolute paths of the experiments' folders of test cases.
    experiments: dict[str, PlannedExperiment] = Field(default_factory=dict)
    # These are flags of the run_pipeline command, which are used to tell the user how to run it again.
    pipeline: dict[str, str] = Field(default_factory=dict)
    # Step 3 records these two beside its labels: the run's command, and the size of its sample of each behaviors file.
    command: str = ""
    sample_sizes: dict[str, int] = Field(default_factory=dict)
    # In a run with safe prompts, defenses are calibrated on this file for both rates, so that the rates match.
    attacked_behaviors: str | None = None

    def read_config(self, path: StrPath) -> JsonObject:
        """Return the frozen content of a YAML file, reading it first if it has not been frozen yet."""
        key = os.path.abspath(path)
        if key not in self.configs:
            self.configs[key] = read_yaml(path)
        return self.configs[key]

    def save(self, folder: Path) -> Path:
        """Write the configs without their secrets to a file that is named after its checksum. Return its path."""
        without_secrets = {
            path: {name: _remove_secrets(entry) for name, entry in config.items()}
            for path, config in self.configs.items()
        }
        text = yaml.safe_dump(self.model_dump() | {"configs": without_secrets}, sort_keys=False)
        path = folder.absolute() / f"{digest(text)}.yaml"
        write_atomically(path, text.encode())
        return path

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Load saved configs, and restore their secrets from the files that they were frozen from."""
        frozen_configs = cls.parse(read_yaml(path), str(path))
        for source, frozen in frozen_configs.configs.items():
            if _WITHHELD in str(frozen):
                try:
                    live = read_yaml(source)
                except UserError:  # Only a job that needs one of this file's secrets has to fail.
                    live = {}
                frozen |= {
                    name: _restore_secrets(entry, live.get(name)) for name, entry in frozen.items()
                }
        return frozen_configs
