"""What a file was made with, and how that differs from what is asked for now."""

import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harmbench import __version__
from harmbench.errors import UserError
from harmbench.support.files import read_json, to_json, write_json
from harmbench.support.secrets import is_secret_name, mask

FORMAT_VERSION = 1

Settings = dict[str, Any]

# These decide where and how fast a model runs, not what it answers.
_OPERATIONAL = {
    *("num_gpus", "gpu_ids", "device_map", "batch_size", "gpu_memory_utilization", "download_dir", "vllm_args"),
    *("base_url", "token_env", "max_concurrency", "requests_per_minute", "tokens_per_minute"),
    *("max_retries", "timeout", "prices", "max_api_calls"),
}
_DISTRIBUTION_OF = {"fastchat": "fschat"}


def comparable(config: Any) -> Any:
    """`config` as provenance stores it. A new key or another GPU count is not a different experiment."""

    def essential(value: Any) -> Any:
        if isinstance(value, list):
            return [essential(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            name: essential(item)
            for name, item in value.items()
            if name not in _OPERATIONAL and not (is_secret_name(name) and isinstance(item, str | list | None))
        }

    return essential(json.loads(to_json(mask(config))))


def _changes(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key), new.get(key), f"{name}.{key}")
    elif old != new:
        yield f"{name} was {old!r:.120} and is now {new!r:.120}"


def differences(recorded: Settings, wanted: Settings) -> list[str]:
    """Only top-level keys that both have count, so either side may know less than the other."""
    shared = [name for name in wanted if name in recorded and recorded[name] != wanted[name]]
    return [change for name in shared for change in _changes(recorded[name], wanted[name], name)]


def settings_conflict(what: object, changes: list[str]) -> UserError:
    return UserError(
        f"{what} was made with other settings: {'; '.join(changes)}. "
        "Add --overwrite to redo it, or save somewhere else."
    )


def check_format(stored: Any, path: Path) -> None:
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise UserError(f"{path} is not a provenance file. Move it away.")
    if stored["format"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {stored['format']}, from a newer release. Upgrade to read it.")


def versions(modules: tuple[str, ...] = ("torch", "transformers", "vllm", "ray", "fastchat")) -> Settings:
    """Installed versions, found without importing anything. None stands for not installed."""
    found: Settings = {"harmbench": __version__}
    for module in modules:
        try:
            found[module] = importlib.metadata.version(_DISTRIBUTION_OF.get(module, module))
        except importlib.metadata.PackageNotFoundError:
            found[module] = None
    return found


def provenance_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.provenance")


def read_provenance(path: Path) -> Settings | None:
    """The provenance of a completions or results file. The original's files have none."""
    sidecar = provenance_path(path)
    if not sidecar.exists():
        return None
    stored = read_json(sidecar, f"Without it, the records in {path.name} count as finished.")
    check_format(stored, sidecar)
    return stored


def write_provenance(path: Path, settings: Settings, runs: list[Settings]) -> None:
    write_json(provenance_path(path), {"format": FORMAT_VERSION, "settings": settings, "runs": runs})
