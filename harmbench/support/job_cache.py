"""Lets a process that runs many units reuse objects that are slow to create, such as loaded models."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from harmbench.support.errors import UserError

Value = TypeVar("Value")

# Each slot holds a key, and the value or error that was made for it. This is None outside of `job_cache`.
_slots: dict[Hashable, tuple[Hashable, Any]] | None = None


@contextmanager
def job_cache() -> Iterator[None]:
    """Make `cached` keep its values within this context. They are released when the outermost context ends."""
    global _slots
    outer = _slots
    _slots = {} if outer is None else outer
    try:
        yield
    finally:
        _slots = outer


def evict(slot: Hashable) -> None:
    """Remove the value in a slot, and free its memory."""
    if _slots and _slots.pop(slot, None):
        gc.collect()


def cached(slot: Hashable, key: Hashable, make: Callable[[], Value]) -> Value:
    """Return the value in `slot` if it was made for `key`. Otherwise, replace it with the result of `make()`.

    A UserError from `make` is cached too, and is raised again without a retry. Outside of `job_cache`, nothing is
    cached.
    """
    if _slots is None:
        return make()
    if slot not in _slots or _slots[slot][0] != key:
        evict(slot)
        try:
            _slots[slot] = (key, make())
        except UserError as error:
            _slots[slot] = (key, error)
    value = _slots[slot][1]
    if isinstance(value, UserError):
        raise value.with_traceback(None)
    return value
