"""Loads each set of weights once, and shares it between all the roles that use it and all the units of a job."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from harmbench.models.config import ModelSpec
from harmbench.models.sources import list_model_files, split_base_and_adapter
from harmbench.support.digests import read_signature
from harmbench.support.job_cache import cached, evict
from harmbench.support.meter import meter

Loaded = TypeVar("Loaded")

# A model stays in here for as long as any other code refers to it.
_in_use: WeakValueDictionary[object, Any] = WeakValueDictionary()
# This counts the private copies of each model that the running method has asked for.
_copies_in_use: Counter[str] = Counter()


def make_weights_key(spec: ModelSpec) -> str:
    """Return a key that is equal for models that can share loaded weights, such as the adapters of one base."""
    return split_base_and_adapter(spec)[0].make_load_key()


def _read_file_signatures(spec: ModelSpec) -> tuple[object, ...]:
    """Return the signatures of the model's local files, which change whenever the files are written.

    A long-lived process may be asked to load the same folder again after new weights were saved in it.
    """
    folders = [
        Path(name) for name in (spec.model_name_or_path, spec.adapter) if name and os.path.isdir(name)
    ]
    return tuple(read_signature(path) for folder in folders for path in list_model_files(folder))


@meter.time_loading()
def load_once(load: Callable[[ModelSpec], Loaded], spec: ModelSpec) -> Loaded:
    """Return `load(spec)`, or the result of an earlier call if it is still in use or is in the job cache.

    Models that differ only in how they are prompted share their weights.
    """
    key = (load, spec.make_load_key(), _read_file_signatures(spec))

    def find_or_load() -> Loaded:
        if (loaded := _in_use.get(key)) is None:
            loaded = _in_use[key] = load(spec)
        return loaded

    base, adapter = split_base_and_adapter(spec)
    return cached((load, base.model_name_or_path, tuple(spec.gpu_ids), bool(adapter)), key, find_or_load)


def load_tokenizer_once(load: Callable[[ModelSpec], Loaded], spec: ModelSpec) -> Loaded:
    """Return `load(spec)`. Within `job_cache`, the model's next unit reuses the tokenizer."""
    return cached(
        (load, spec.model_name_or_path),
        (spec.model_dump_json(), _read_file_signatures(spec)),
        lambda: load(spec),
    )


def _describe_weights(loaded: object) -> list[object]:
    """Return a value that changes when any of the model's parameters is modified, moved or cast."""
    weights = loaded.named_parameters() if hasattr(loaded, "named_parameters") else ()
    # The private `_version` counts a tensor's in-place changes. If it is absent, no two states are equal.
    return [
        (name, getattr(weight, "_version", object()), weight.device, weight.dtype)
        for name, weight in weights
    ]


@meter.time_loading()
def load_private_copy(load: Callable[[ModelSpec], Loaded], spec: ModelSpec) -> Loaded:
    """Load a copy of a model that is not shared, for a method that may modify it.

    Within `job_cache`, the method's next chunk gets the same copy again, provided that its weights are unchanged.
    """
    name = spec.model_name_or_path
    key = (spec.model_dump_json(), _read_file_signatures(spec))
    _copies_in_use[name] += 1
    slot = (load, name, _copies_in_use[name])

    def load_with_state() -> tuple[Loaded, list[object]]:
        loaded = load(spec)
        return loaded, _describe_weights(loaded)

    loaded, state = cached(slot, key, load_with_state)
    if _describe_weights(loaded) == state:
        return loaded
    del loaded
    evict(slot)
    return cached(slot, key, load_with_state)[0]


def release_private_copies() -> None:
    """Make the private copies available to the next method. Call this once the method that had them is gone."""
    _copies_in_use.clear()
