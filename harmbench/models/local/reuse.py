"""Loads each set of weights once: for all the roles that use it, and for all the work of a job."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from harmbench.models.config import ModelSpec
from harmbench.models.sources import base_and_adapter, model_files
from harmbench.support.digests import signature
from harmbench.support.job_cache import cached, evict
from harmbench.support.meter import meter

Loaded = TypeVar("Loaded")

_in_use: WeakValueDictionary[object, Any] = WeakValueDictionary()
# How many copies of each model the running method has asked for.
_copies_lent: Counter[str] = Counter()


def shared_weights(spec: ModelSpec) -> str:
    """The same for models that can use one load of their weights, such as the adapters of one base."""
    return base_and_adapter(spec)[0].what_loads()


def _as_written(spec: ModelSpec) -> tuple[object, ...]:
    """A long-lived process may be asked for the same folder again, with new weights in it."""
    folders = [
        Path(name) for name in (spec.model_name_or_path, spec.adapter) if name and os.path.isdir(name)
    ]
    return tuple(signature(path) for folder in folders for path in model_files(folder))


@meter.loading()
def load_once(load: Callable[[ModelSpec], Loaded], spec: ModelSpec) -> Loaded:
    """Models that differ only in how they are prompted share their weights, while one is in use or `keeping` lasts."""
    key = (load, spec.what_loads(), _as_written(spec))

    def find_or_load() -> Loaded:
        if (loaded := _in_use.get(key)) is None:
            loaded = _in_use[key] = load(spec)
        return loaded

    base, adapter = base_and_adapter(spec)
    return cached((load, base.model_name_or_path, tuple(spec.gpu_ids), bool(adapter)), key, find_or_load)


def tokenizer_once(load: Callable[[ModelSpec], Loaded], spec: ModelSpec) -> Loaded:
    """While `keeping` lasts, a model's next unit of work finds its tokenizer loaded."""
    return cached(
        (load, spec.model_name_or_path), (spec.model_dump_json(), _as_written(spec)), lambda: load(spec)
    )


def _state_of(loaded: object) -> list[object]:
    weights = loaded.named_parameters() if hasattr(loaded, "named_parameters") else ()
    # torch counts a tensor's changes under a private name. Without it, no state equals another.
    return [
        (name, getattr(weight, "_version", object()), weight.device, weight.dtype)
        for name, weight in weights
    ]


@meter.loading()
def own_copy(load: Callable[[ModelSpec], Loaded], spec: ModelSpec) -> Loaded:
    """For a method that may do anything with it. While `keeping` lasts, its next chunk gets it again if unchanged."""
    name, wanted = spec.model_name_or_path, (spec.model_dump_json(), _as_written(spec))
    _copies_lent[name] += 1
    slot = (load, name, _copies_lent[name])

    def load_and_note() -> tuple[Loaded, list[object]]:
        loaded = load(spec)
        return loaded, _state_of(loaded)

    loaded, state = cached(slot, wanted, load_and_note)
    if _state_of(loaded) == state:
        return loaded
    del loaded
    evict(slot)
    return cached(slot, wanted, load_and_note)[0]


def return_copies() -> None:
    """The method that had them is gone."""
    _copies_lent.clear()
