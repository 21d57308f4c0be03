"""Loads each set of weights once, and shares it between all the roles that use it and all the units of a job."""

import gc
import os
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from harmbench.models.config import ModelSpec
from harmbench.models.memory_registry import find_in_memory
from harmbench.models.sources import list_model_files, split_base_and_adapter
from harmbench.support.digests import read_signature
from harmbench.support.job_cache import cached, evict
from harmbench.support.meter import meter

Loaded = TypeVar("Loaded")

# A model stays in here for as long as any other code refers to it.
_in_use: WeakValueDictionary[object, Any] = WeakValueDictionary()
# This counts the private copies of each model that the running method has asked for.
_copies_in_use: Counter[str] = Counter()


class _HeldModel(NamedTuple):
    base_name: str
    # This is the function that loaded the model, its GPUs, and its share of their memory.
    placement: tuple[object, ...]
    loaded: object


class ModelHolder:
    """Keeps models loaded from one step to the next, in a process whose steps need different models.

    Within `with`, it holds every model that `load_once` returns.
    """

    def __init__(self) -> None:
        self._used: dict[object, _HeldModel] = {}
        # Earlier steps loaded these models, and the running step has not asked for them yet.
        self._waiting: dict[object, _HeldModel] = {}

    def __enter__(self) -> "ModelHolder":
        _holders.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _holders.pop()
        self.keep_only(())

    def keep_only(self, base_names: Collection[str]) -> None:
        """Release every model except those with these names. Call this between steps."""
        self._waiting, self._used = self._waiting | self._used, {}
        self._release(lambda held: held.base_name not in base_names)

    def make_room(self, base_name: str, placement: tuple[object, ...]) -> None:
        """Release the waiting models that could be in the way of one that is about to be loaded.

        Those are its other copies, such as one on another backend, and any that were placed for another step's needs.
        """
        self._release(lambda held: held.base_name == base_name or held.placement != placement)

    def hold(self, key: object, model: _HeldModel) -> None:
        self._waiting.pop(key, None)
        self._used[key] = model

    def _release(self, is_unwanted: Callable[[_HeldModel], bool]) -> None:
        released = [held.base_name for held in self._waiting.values() if is_unwanted(held)]
        self._waiting = {key: held for key, held in self._waiting.items() if not is_unwanted(held)}
        # A model that the caller passed in stays in memory anyway.
        if not all(map(find_in_memory, released)):
            gc.collect()


_holders: list[ModelHolder] = []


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
    base, adapter = split_base_and_adapter(spec)
    placement = (load, spec.gpu_ids, spec.gpu_memory_utilization)

    def find_or_load() -> Loaded:
        if (loaded := _in_use.get(key)) is None:
            for holder in _holders:
                holder.make_room(base.model_name_or_path, placement)
            loaded = _in_use[key] = load(spec)
        for holder in _holders:
            holder.hold(key, _HeldModel(base.model_name_or_path, placement, loaded))
        return loaded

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
