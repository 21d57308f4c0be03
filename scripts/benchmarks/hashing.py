"""Hashing a folder of weights: the first time, against only reading it, and again."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from tabulate import tabulate

from harmbench.models.config import ModelSpec
from harmbench.models.identity import model_content
from harmbench.support.console import say

_PIECE, _PIECES = 2**26, 32


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, HARMBENCH_DATA=f"{folder}/data"),
    ):
        path, piece = Path(folder, "model.safetensors"), os.urandom(_PIECE)
        with path.open("wb") as file:
            file.writelines([piece] * _PIECES)

        def read() -> None:
            with path.open("rb") as file:
                while file.read(2**20):
                    pass

        spec = ModelSpec(model_name_or_path=folder)
        times = {"reading alone": _seconds(read)}
        times |= {
            name: _seconds(lambda: model_content(spec)) for name in ("the first hash", "every later job")
        }
    size = _PIECE * _PIECES / 1e9
    say(f"{size:.1f} GB, in the page cache")
    say(
        tabulate(
            [[name, f"{seconds:.3f}", f"{size / seconds:.1f}"] for name, seconds in times.items()],
            ["", "Seconds", "GB/s"],
        )
    )
