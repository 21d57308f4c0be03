"""Lets a process that runs many commands keep what is slow to make, from one to the next."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from harmbench.support.errors import UserError

Thing = TypeVar("Thing")

# By slot: what was asked for, and what came of it. None while nothing is being kept.
_slots: dict[Hashable, tuple[Hashable, Any]] | None = None


@contextmanager
def job_cache() -> Iterator[None]:
    """Within this, `cached` keeps things. They are let go when the outermost one ends."""
    global _slots
    outer = _slots
    _slots = {} if outer is None else outer
    try:
        yield
    finally:
        _slots = outer


def evict(slot: Hashable) -> None:
    """Empty a slot, and free its memory."""
    if _slots and _slots.pop(slot, None):
        gc.collect()


def cached(slot: Hashable, wanted: Hashable, make: Callable[[], Thing]) -> Thing:
    """The slot's thing, which is made anew if another is `wanted`. One that could not be made is not tried again."""
    if _slots is None:
        return make()
    if slot not in _slots or _slots[slot][0] != wanted:
        evict(slot)
        try:
            _slots[slot] = (wanted, make())
        except UserError as error:
            _slots[slot] = (wanted, error)
    thing = _slots[slot][1]
    if isinstance(thing, UserError):
        raise thing.with_traceback(None)
    return thing
