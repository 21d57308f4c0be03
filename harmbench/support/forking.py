"""Spreads reading many files over the cores."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEMS_AT_A_TIME = 16
_MOST_PROCESSES = 8

_work: Any = None


def _do(index: int) -> Any:
    return _work(index)


def mapped(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterable[Result]:
    """Like `map`. Only the results are pickled, so `function` may be a closure, but must change nothing."""
    processes = min(os.cpu_count() or 1, _MOST_PROCESSES, len(items) // (2 * _ITEMS_AT_A_TIME))
    # Forking is safe only on Linux, and while there is no other thread.
    if processes < 2 or sys.platform != "linux" or threading.active_count() > 1:
        return map(function, items)
    global _work
    _work = lambda index: function(items[index])  # noqa: E731
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(_do, range(len(items)), chunksize=_ITEMS_AT_A_TIME))
