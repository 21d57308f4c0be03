"""Where a model's files are: a folder or a hub repository, which may be a LoRA adapter on top of another."""

import contextlib
import functools
import os
import re
import time
from pathlib import Path
from typing import Any

from harmbench.errors import UserError, is_installed
from harmbench.models.config import ModelSpec
from harmbench.support.files import JsonObject, read_json

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_LOADED_FOLDER = re.compile(r"tokenizer|template|processor")
_NEVER_LOADED = re.compile(
    r"\..*|.*\.(md|log|out|err|csv)|events\.out\..*|(optimizer|scheduler|scaler|rng_state).*\.(pt|pth|bin)"
    r"|training_args\.bin|(trainer_state|\w+_results)\.json"
)


class CannotCheck(UserError):
    """The Hub is out of reach. That is worth saying, but the machine that runs the job may reach it."""


def model_files(folder: Path) -> list[Path]:
    """The files of a model's folder that can change an answer: not its notes, logs, training state or checkpoints."""
    folders = [
        folder,
        *(path for path in folder.iterdir() if path.is_dir() and _LOADED_FOLDER.search(path.name)),
    ]
    paths = (path for each in folders for path in each.iterdir())
    return sorted(path for path in paths if path.is_file() and not _NEVER_LOADED.fullmatch(path.name))


def is_on_the_hub(spec: ModelSpec) -> bool:
    """Whether the name is a repository's, and not a folder's."""
    name = spec.model_name_or_path
    is_local = os.path.isdir(name) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    return not is_local and is_installed("huggingface_hub")


def split_revision(reference: str) -> tuple[str, str | None]:
    """`organization/name@revision` as its two parts. A folder's name may hold an @ of its own."""
    name, _, revision = reference.partition("@")
    return (name, revision) if revision and not os.path.isdir(reference) else (reference, None)


def local_file(spec: ModelSpec, name: str) -> Path | None:
    """One of the model's files, if it is on this machine. Nothing is downloaded."""
    if not is_on_the_hub(spec):
        path = Path(spec.model_name_or_path, name)
        return path if os.path.isfile(path) else None
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(spec.model_name_or_path, name, spec.download_dir, spec.revision)
    except ValueError:  # no repository can have this name
        return None
    return Path(found) if isinstance(found, str) else None


@functools.lru_cache(maxsize=1)
def _hub_answers(minute: int) -> bool:
    """One try. Without a connection, the hub's client would go on trying for half a minute for each file."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=5)
    except (
        Exception
    ) as error:  # by name, since the hub's client has changed its HTTP library more than once
        # It was reached, but is slow or flaky.
        return type(error).__name__ in ("ReadTimeout", "RemoteProtocolError")
    return True


def download_file(spec: ModelSpec, file: str) -> Path | None:
    """Download one file of a Hub model at its latest commit. Return None if the repository has no such file.

    Any other failure raises a `UserError` that says why.
    """
    from huggingface_hub import errors, hf_hub_download

    name = spec.model_name_or_path
    options: dict[str, Any] = {
        "revision": spec.revision,
        "token": spec.token,
        "cache_dir": spec.download_dir,
    }
    cache_only = not _hub_answers(int(time.monotonic() // 60))
    try:
        return Path(hf_hub_download(name, file, local_files_only=cache_only, **options))
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Ask for access on its Hugging Face page, and then set HF_TOKEN or run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision {spec.revision!r}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor on the Hugging Face hub. If it is private, set HF_TOKEN."
        ) from None
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the connection, the server and the disk each fail in their own way
        cause = (
            f"it cannot be downloaded: {error.strerror}"
            if isinstance(error, OSError) and error.strerror
            else "the hub is out of reach"
        )
        raise CannotCheck(f"{name} is not in the cache, and {cause}") from None


def fetched_file(spec: ModelSpec, name: str, refresh: bool = False) -> Path | None:
    """Return one of the model's files, or None if it cannot be had. It is downloaded if missing, or with `refresh`."""
    if is_on_the_hub(spec) and (refresh or not local_file(spec, name)):
        # `check_available` reports this error before a run, and loading the model meets it again.
        with contextlib.suppress(UserError):
            return download_file(spec, name)
    return local_file(spec, name)


def adapter_settings(adapter: ModelSpec) -> JsonObject:
    """The adapter's peft config. Any kind but LoRA is an error."""
    name, path = adapter.model_name_or_path, local_file(adapter, ADAPTER_CONFIG)
    if not path and is_on_the_hub(adapter):
        path = download_file(adapter, ADAPTER_CONFIG)
    if not path:
        raise UserError(f"Cannot find the adapter {name}: it has no {ADAPTER_CONFIG}.")
    settings = read_json(path)
    # An activated LoRA works only through peft's own `generate`.
    if (
        not isinstance(settings, dict)
        or settings.get("peft_type") != "LORA"
        or settings.get("alora_invocation_tokens")
    ):
        raise UserError(
            f"{name} is not a plain LoRA adapter. Merge it into its base with peft, and name the result."
        )
    return settings


def _at(spec: ModelSpec, name: str, revision: str | None) -> ModelSpec:
    return spec.model_copy(update={"model_name_or_path": name, "revision": revision, "adapter": None})


def base_and_adapter(spec: ModelSpec, download: bool = False) -> tuple[ModelSpec, ModelSpec | None]:
    """A spec for each. Without `download`, a hub adapter that is not in the cache passes for a whole model."""
    name = spec.model_name_or_path
    if spec.adapter:
        return _at(spec, name, spec.revision), _at(spec, *split_revision(spec.adapter))
    if download and not local_file(spec, ADAPTER_CONFIG) and not fetched_file(spec, CONFIG):
        fetched_file(spec, ADAPTER_CONFIG)
    if not local_file(spec, ADAPTER_CONFIG):
        return spec, None
    if any(local_file(spec, weights) for weights in WEIGHTS):
        raise UserError(
            f"{name} holds both a whole model and an adapter, which may be merged into it already. Keep them apart."
        )
    settings = adapter_settings(spec)
    base = settings.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise UserError(
            f"The adapter {name} names no base. Give an entry the base, and `adapter: {name}`."
        )
    return _at(spec, base, settings.get("revision")), spec


def tokenizer_source(spec: ModelSpec, config_file: str = "tokenizer_config.json") -> ModelSpec:
    """An adapter that was saved with a tokenizer, or a processor, was trained with that one."""
    base, adapter = base_and_adapter(spec, download=True)
    return adapter if adapter and fetched_file(adapter, config_file) else base
