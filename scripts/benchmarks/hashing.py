"""Times reading a folder of weights, hashing it for the first time, and hashing it again."""

import os
import tempfile
from pathlib import Path
from timeit import timeit
from unittest import mock

from tabulate import tabulate

from harmbench.models.config import ModelSpec
from harmbench.models.identity import fingerprint_model
from harmbench.support.console import say

_CHUNK_BYTES, _NUM_CHUNKS = 2**26, 32


def run() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, HARMBENCH_DATA=f"{folder}/data"),
    ):
        path, chunk = Path(folder, "model.safetensors"), os.urandom(_CHUNK_BYTES)
        with path.open("wb") as file:
            file.writelines([chunk] * _NUM_CHUNKS)

        def read() -> None:
            with path.open("rb") as file:
                while file.read(2**20):
                    pass

        spec = ModelSpec(model_name_or_path=folder)
        times = {"reading alone": timeit(read, number=1)}
        times |= {
            name: timeit(lambda: fingerprint_model(spec), number=1)
            for name in ("the first hash", "every later job")
        }
    size = _CHUNK_BYTES * _NUM_CHUNKS / 1e9
    say(f"{size:.1f} GB, in the page cache")
    say(
        tabulate(
            [[name, f"{seconds:.3f}", f"{size / seconds:.1f}"] for name, seconds in times.items()],
            ["", "Seconds", "GB/s"],
        )
    )
