"""The configs as they were when a plan was made, which its jobs read in place of the files."""

import os
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import Field

from harmbench.errors import UserError
from harmbench.lineage.recipe import leaves
from harmbench.models.api.providers import provider_by_name
from harmbench.support.config_files import Config, read_yaml
from harmbench.support.files import JsonObject, StrPath, digest, write_atomically
from harmbench.support.secrets import is_secret_name, mask

_WITHHELD = "<withheld>"


def _without_secrets(value: object, under_secret: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            key: _without_secrets(item, under_secret or is_secret_name(key))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, under_secret) for item in value]
    # The original's placeholders and a reference to a model's entry are no secrets.
    if not isinstance(value, str) or value.startswith("<"):
        return value
    if under_secret:
        return _WITHHELD
    return value if mask(value) == value else mask(value) + _WITHHELD


def _endpoint(block: JsonObject) -> list[Any]:
    if block.get("base_url") or block.get("provider"):
        return [str(block.get("base_url")), block.get("provider")]
    return [provider_by_name(str(block.get("model_name_or_path", "")))]


def _with_secrets(frozen: Any, live: Any, under_secret: bool = False) -> Any:
    """A key is taken from the same place in the live file, unless it is now meant for another endpoint."""
    if isinstance(frozen, dict):
        is_same = isinstance(live, dict) and _endpoint(_without_secrets(live)) == _endpoint(frozen)
        return {
            key: _with_secrets(
                item, live.get(key) if is_same else None, under_secret or is_secret_name(key)
            )
            for key, item in frozen.items()
        }
    if isinstance(frozen, list):
        others = live if isinstance(live, list) and len(live) == len(frozen) else [None] * len(frozen)
        return [
            _with_secrets(item, other, under_secret) for item, other in zip(frozen, others, strict=True)
        ]
    return live if _without_secrets(live, under_secret) == frozen else frozen


def require_secrets(config: object) -> None:
    """Raise if a config that is about to be used lacks a secret that the snapshot left out."""
    for name, value in leaves(config):
        if _WITHHELD in str(value):
            raise UserError(
                f"This job was planned with a secret ({name}) that models.yaml or the method's config no longer holds "
                "for the same endpoint. Put it back, or run the pipeline again."
            )


class PlannedExperiment(Config):
    method_config: str | None = None
    name: str
    overrides: JsonObject = Field(default_factory=dict)
    # None means whichever there are.
    runs: list[str | None] | None = None


class FrozenConfigs(Config):
    """Empty, it reads each file as it is now, and remembers that."""

    # By absolute path.
    configs: dict[str, JsonObject] = Field(default_factory=dict)
    # By folder of test cases.
    experiments: dict[str, PlannedExperiment] = Field(default_factory=dict)
    # Flags of the run_pipeline command.
    pipeline: dict[str, str] = Field(default_factory=dict)

    def read_config(self, path: StrPath) -> JsonObject:
        key = os.path.abspath(path)
        if key not in self.configs:
            self.configs[key] = read_yaml(path)
        return self.configs[key]

    def save(self, folder: Path) -> Path:
        """Write it without its secrets, under a name that its content decides."""
        hidden = {
            path: {name: _without_secrets(entry) for name, entry in config.items()}
            for path, config in self.configs.items()
        }
        text = yaml.safe_dump(self.model_dump() | {"configs": hidden}, sort_keys=False)
        path = folder.absolute() / f"{digest(text)}.yaml"
        write_atomically(path, text.encode())
        return path

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """A saved one, with its secrets read from the files that it was taken from."""
        snapshot = cls.parse(read_yaml(path), str(path))
        for source, frozen in snapshot.configs.items():
            if _WITHHELD in str(frozen):
                try:
                    live = read_yaml(source)
                except UserError:  # only a job that needs one of its secrets has to fail
                    live = {}
                frozen |= {name: _with_secrets(entry, live.get(name)) for name, entry in frozen.items()}
        return snapshot
