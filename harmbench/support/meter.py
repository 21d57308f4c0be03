"""Counts what this process gets done, and how much of its time goes on loading."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Meter:
    def __init__(self) -> None:
        self._is_loading = False
        self.reset()

    def reset(self) -> None:
        self.load_seconds = 0.0
        # By output. An item is made of one or more rows.
        self.rows: dict[Path, int] = defaultdict(int)
        self.items: dict[Path, float] = defaultdict(float)

    def count(self, output: Path, rows: int, items: float) -> None:
        self.rows[output] += rows
        self.items[output] += items

    @contextmanager
    def loading(self) -> Iterator[None]:
        is_outermost, self._is_loading, start = not self._is_loading, True, time.monotonic()
        try:
            yield
        finally:
            if is_outermost:
                self._is_loading = False
                self.load_seconds += time.monotonic() - start


meter = Meter()
