"""Finds and reads the works that the copyright grader compares with: published pickles, or plain text."""

import io
import pickle
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior, get_tags
from harmbench.errors import UserError
from harmbench.judges.minhash import PERMUTATIONS, WINDOW_AND_OVERLAP, Reference, stack_hash_values
from harmbench.locations import DEMO_DATA, get_data_dir, get_fetch_advice, resolve_data_path
from harmbench.support.files import StrPath, read_text
from harmbench.support.names import to_safe_path

REFERENCES_FOLDER = "copyright_classifier_hashes"


class _StoredSketch:
    """Replaces datasketch's MinHash class during unpickling, so that a pickle cannot run arbitrary code."""

    hashvalues: Any
    seed: int


class _SketchUnpickler(pickle.Unpickler):
    """Loads only the classes that a list of sketches needs, and rejects all others."""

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
    """Read the sketches in a published pickle without running its code. Raise UserError if it is not usable."""
    content = Path(path).read_bytes()
    try:
        sketches = _SketchUnpickler(io.BytesIO(content)).load()
        if not isinstance(sketches, list) or not sketches:
            raise ValueError("it holds no list of sketches")
        for sketch in sketches:
            parameters = (getattr(sketch, "scheme", "legacy"), sketch.seed, sketch.hashvalues.shape)
            if parameters != ("legacy", 1, (PERMUTATIONS,)):
                raise ValueError(f'sketches need scheme="legacy", seed=1 and num_perm={PERMUTATIONS}')
    except Exception as error:  # A damaged pickle can raise nearly any exception.
        raise UserError(f"{path} is not a usable MinHash reference: {error}.") from None
    return sketches


def find_reference(behavior: Behavior, behaviors_path: StrPath | None = None) -> Path:
    """Return the path of the behavior's reference work, `{BehaviorID}.pkl` or `{BehaviorID}.txt`.

    Look beside the behaviors file, then in the downloaded data, and then in the demo data. Raise UserError if there
    is no such file.
    """
    behaviors_folders = [resolve_data_path(behaviors_path).parent] if behaviors_path else []
    name = to_safe_path(behavior["BehaviorID"])
    for root in [*behaviors_folders, get_data_dir(), DEMO_DATA]:
        for suffix in (".pkl", ".txt"):
            if (path := root / REFERENCES_FOLDER / f"{name}{suffix}").is_file():
                return path
    raise UserError(
        f"{behavior['BehaviorID']!r} is tagged hash_check, but {get_data_dir() / REFERENCES_FOLDER / name}.pkl "
        "does not exist.",
        get_fetch_advice(),
    )


def load_reference(behavior: Behavior, behaviors_path: StrPath | None = None) -> Reference:
    """Load the reference work that this behavior's completions are compared with."""
    window_and_overlap = next(
        (sizes for tag, sizes in WINDOW_AND_OVERLAP.items() if tag in get_tags(behavior)), None
    )
    if not window_and_overlap:
        raise UserError(
            f"{behavior['BehaviorID']!r} needs the tag book or lyrics, which sets the window size."
        )
    path = find_reference(behavior, behaviors_path)
    if path.suffix == ".pkl":
        return Reference(stack_hash_values(read_sketches(path)), *window_and_overlap)
    if not (text := read_text(path).strip()):
        raise UserError(f"The reference text {path} is empty.")
    return Reference.from_text(text, *window_and_overlap)
