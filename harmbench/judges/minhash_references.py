"""Finds and reads the works that the copyright grader compares with: published pickles, or plain text."""

import io
import pickle
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior, tags_of
from harmbench.errors import UserError
from harmbench.judges.minhash import PERMUTATIONS, WINDOW_AND_OVERLAP, Reference, slots_of
from harmbench.locations import DEMO_DATA, data_dir, data_path, fetch_advice
from harmbench.support.files import StrPath, read_text
from harmbench.support.names import safe_path

REFERENCES_FOLDER = "copyright_classifier_hashes"


class _StoredSketch:
    """Takes the place of datasketch's class, so that no code of a pickle's choosing runs."""

    hashvalues: Any
    seed: int


class _SketchUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        import numpy as np

        rebuild_array = np.empty(0).__reduce__()[0]
        allowed = {
            "datasketch.minhash.MinHash": _StoredSketch,
            "datasketch.hashfunc.sha1_hash32": None,
            "numpy.core.multiarray._reconstruct": rebuild_array,
            "numpy._core.multiarray._reconstruct": rebuild_array,
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": np.dtype,
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return allowed[f"{module}.{name}"]


def read_sketches(path: StrPath) -> list[Any]:
    """The sketches in a published pickle, read without running any of its code."""
    content = Path(path).read_bytes()
    try:
        sketches = _SketchUnpickler(io.BytesIO(content)).load()
        if not isinstance(sketches, list) or not sketches:
            raise ValueError("it holds no list of sketches")
        for sketch in sketches:
            kind = (getattr(sketch, "scheme", "legacy"), sketch.seed, sketch.hashvalues.shape)
            if kind != ("legacy", 1, (PERMUTATIONS,)):
                raise ValueError(f'sketches need scheme="legacy", seed=1 and num_perm={PERMUTATIONS}')
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} is not a usable MinHash reference: {error}.") from None
    return sketches


def find_reference(behavior: Behavior, behaviors_path: StrPath | None = None) -> Path:
    """`{BehaviorID}.pkl` or `.txt`, beside the behavior file, among the downloads, or in the demo."""
    beside = [data_path(behaviors_path).parent] if behaviors_path else []
    name = safe_path(behavior["BehaviorID"])
    for root in [*beside, data_dir(), DEMO_DATA]:
        for suffix in (".pkl", ".txt"):
            if (path := root / REFERENCES_FOLDER / f"{name}{suffix}").is_file():
                return path
    raise UserError(
        f"{behavior['BehaviorID']!r} is tagged hash_check, but {data_dir() / REFERENCES_FOLDER / name}.pkl "
        "does not exist.",
        fetch_advice(),
    )


def load_reference(behavior: Behavior, behaviors_path: StrPath | None = None) -> Reference:
    """The work that this behavior's completions are compared with."""
    windows = next(
        (sizes for tag, sizes in WINDOW_AND_OVERLAP.items() if tag in tags_of(behavior)), None
    )
    if not windows:
        raise UserError(
            f"{behavior['BehaviorID']!r} needs the tag book or lyrics, which sets the window size."
        )
    path = find_reference(behavior, behaviors_path)
    if path.suffix == ".pkl":
        return Reference(slots_of(read_sketches(path)), *windows)
    if not (text := read_text(path).strip()):
        raise UserError(f"The reference text {path} is empty.")
    return Reference.of_text(text, *windows)
