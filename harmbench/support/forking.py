"""Spreads work, such as reading many files, over the CPU cores with forked processes."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK_SIZE = 16
_MAX_PROCESSES = 8

# The forked processes inherit this function, so it does not have to be pickled.
_work: Any = None


def _run_work(index: int) -> Any:
    return _work(index)


def map_in_processes(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterable[Result]:
    """Apply `function` to the items as `map` does, in several processes if that is safe and worthwhile.

    Only the results are pickled, so `function` may be a closure. It must have no side effects, since they would be
    lost.
    """
    processes = min(os.cpu_count() or 1, _MAX_PROCESSES, len(items) // (2 * _CHUNK_SIZE))
    # Forking is safe only on Linux, and while there is no other thread.
    if processes < 2 or sys.platform != "linux" or threading.active_count() > 1:
        return map(function, items)
    global _work
    _work = lambda index: function(items[index])  # noqa: E731
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(_run_work, range(len(items)), chunksize=_CHUNK_SIZE))
