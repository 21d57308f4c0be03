"""Counts the work that this process completes, and how much of its time is spent loading models."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Meter:
    """Accumulates the rows written and the loading time, from which later runs' durations are estimated."""

    def __init__(self) -> None:
        self._is_loading = False
        self.reset()

    def reset(self) -> None:
        self.load_seconds = 0.0
        # The keys are the output files. An item consists of one or more rows.
        self.rows: dict[Path, int] = defaultdict(int)
        self.items: dict[Path, float] = defaultdict(float)

    def count(self, output: Path, rows: int, items: float) -> None:
        self.rows[output] += rows
        self.items[output] += items

    @contextmanager
    def time_loading(self) -> Iterator[None]:
        """Count the time within this context as loading time. Nested uses are counted once."""
        is_outermost, self._is_loading = not self._is_loading, True
        start = time.monotonic()
        try:
            yield
        finally:
            if is_outermost:
                self._is_loading = False
                self.load_seconds += time.monotonic() - start


meter = Meter()
