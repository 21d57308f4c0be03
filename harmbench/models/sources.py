"""Locates a model's files in a folder or a Hub repository, either of which may hold a LoRA adapter."""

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
    """The Hub is unreachable. This deserves only a warning, since the machine that runs the job may reach it."""


def list_model_files(folder: Path) -> list[Path]:
    """Return the files in a model's folder that a recipe records. `EssentialContent` decides which of them count.

    Logs, training state and intermediate checkpoints are left out.
    """
    folders = [
        folder,
        *(path for path in folder.iterdir() if path.is_dir() and _LOADED_FOLDER.search(path.name)),
    ]
    paths = (path for subfolder in folders for path in subfolder.iterdir())
    return sorted(path for path in paths if path.is_file() and not _NEVER_LOADED.fullmatch(path.name))


def is_on_the_hub(spec: ModelSpec) -> bool:
    """Return whether the model's name refers to a Hub repository rather than a folder."""
    name = spec.model_name_or_path
    is_local = os.path.isdir(name) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    return not is_local and is_installed("huggingface_hub")


def split_revision(reference: str) -> tuple[str, str | None]:
    """Split `organization/name@revision` into the name and the revision, which is None if there is none.

    The name of an existing folder is never split, since it may contain an @.
    """
    name, _, revision = reference.partition("@")
    return (name, revision) if revision and not os.path.isdir(reference) else (reference, None)


def find_local_file(spec: ModelSpec, name: str) -> Path | None:
    """Return the path of one of the model's files, or None if it is not on this machine. Nothing is downloaded."""
    if not is_on_the_hub(spec):
        path = Path(spec.model_name_or_path, name)
        return path if os.path.isfile(path) else None
    from huggingface_hub import try_to_load_from_cache

    try:
        cached_path = try_to_load_from_cache(
            spec.model_name_or_path, name, spec.download_dir, spec.revision
        )
    except ValueError:  # The name is not a valid repository ID.
        return None
    return Path(cached_path) if isinstance(cached_path, str) else None


@functools.lru_cache(maxsize=1)
def _is_hub_reachable(minute: int) -> bool:
    """Return whether the Hub responds to a single request. `minute` only makes the cached result expire.

    Without a connection, the Hub client would keep retrying for half a minute for each file.
    """
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=5)
    except Exception as error:
        # These errors mean that the Hub was reached, but is slow or flaky. They are compared by name because the
        # Hub client has changed its HTTP library more than once.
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
    cache_only = not _is_hub_reachable(int(time.monotonic() // 60))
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
    except Exception as error:  # The connection, the server and the disk raise unrelated errors.
        cause = (
            f"it cannot be downloaded: {error.strerror}"
            if isinstance(error, OSError) and error.strerror
            else "the hub is out of reach"
        )
        raise CannotCheck(f"{name} is not in the cache, and {cause}") from None


def fetch_model_file(spec: ModelSpec, name: str, refresh: bool = False) -> Path | None:
    """Return the path of one of the model's files, or None if it is not available.

    A Hub model's file is downloaded if it is not in the cache, or if `refresh` is set.
    """
    if is_on_the_hub(spec) and (refresh or not find_local_file(spec, name)):
        # `check_available` reports this error before a run, and loading the model raises it again.
        with contextlib.suppress(UserError):
            return download_file(spec, name)
    return find_local_file(spec, name)


def read_adapter_config(adapter: ModelSpec) -> JsonObject:
    """Return the adapter's peft config. Raise `UserError` if it is missing or is not a plain LoRA config."""
    name, path = adapter.model_name_or_path, find_local_file(adapter, ADAPTER_CONFIG)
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


def _replace_source(spec: ModelSpec, name: str, revision: str | None) -> ModelSpec:
    return spec.model_copy(update={"model_name_or_path": name, "revision": revision, "adapter": None})


def split_base_and_adapter(
    spec: ModelSpec, download: bool = False
) -> tuple[ModelSpec, ModelSpec | None]:
    """Return the specs of the base model and of the adapter, which is None if there is no adapter.

    Without `download`, a Hub adapter that is not in the cache is treated as a full model.
    """
    name = spec.model_name_or_path
    if spec.adapter:
        return _replace_source(spec, name, spec.revision), _replace_source(
            spec, *split_revision(spec.adapter)
        )
    if download and not find_local_file(spec, ADAPTER_CONFIG) and not fetch_model_file(spec, CONFIG):
        fetch_model_file(spec, ADAPTER_CONFIG)
    if not find_local_file(spec, ADAPTER_CONFIG):
        return spec, None
    if any(find_local_file(spec, weights) for weights in WEIGHTS):
        raise UserError(
            f"{name} holds both a whole model and an adapter, which may be merged into it already. Keep them apart."
        )
    settings = read_adapter_config(spec)
    base = settings.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise UserError(
            f"The adapter {name} names no base. Give an entry the base, and `adapter: {name}`."
        )
    return _replace_source(spec, base, settings.get("revision")), spec


def find_tokenizer_source(spec: ModelSpec, config_file: str = "tokenizer_config.json") -> ModelSpec:
    """Return the spec from which to load the tokenizer or the processor.

    That is the adapter if it was saved with one, since it was trained with it. Otherwise it is the base model.
    """
    base, adapter = split_base_and_adapter(spec, download=True)
    return adapter if adapter and fetch_model_file(adapter, config_file) else base
