"""Turns whatever `evaluate` was given as its model into an entry of models.yaml."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from harmbench.errors import UserError
from harmbench.models.config import ModelsFile
from harmbench.models.in_memory import borrow_model
from harmbench.models.memory_registry import ModelFunction, register_in_memory
from harmbench.models.named import build_model_entry, find_models
from harmbench.support.files import JsonObject, StrPath

GivenModel = StrPath | tuple[Any, Any] | ModelFunction


def _find_entry(model: StrPath, models: ModelsFile, takes_images: bool) -> tuple[str, JsonObject]:
    """Return the name and the entry of a model that is given by name or path. Raise a UserError if several match."""
    matches = find_models(os.path.abspath(model) if isinstance(model, os.PathLike) else model, models)
    if len(matches) > 1:
        raise UserError(
            f"{model} matches {len(matches)} models. Call evaluate for each, or use run_pipeline."
        )
    name, source = matches[0].name, matches[0].source
    if source:
        return name, build_model_entry(source, models, takes_images)
    models.get_entry(name)  # This raises an error if the entry is missing or invalid.
    return name, models.entries[name]


@contextmanager
def register_target(
    model: GivenModel, models: ModelsFile, takes_images: bool
) -> Iterator[tuple[str, JsonObject]]:
    """Yield the model's default name and its entry. A loaded model or a function is usable only inside the context."""
    model_type = "open_source_multimodal" if takes_images else "open_source"
    match model:
        case str() | os.PathLike():
            yield _find_entry(model, models, takes_images)
        case (hf_model, tokenizer) if hasattr(hf_model, "modules"):
            with borrow_model(hf_model, tokenizer) as loaded, register_in_memory(loaded) as name:
                yield "in_memory", {"model": {"model_name_or_path": name}, "model_type": model_type}
        case _ if callable(model) and not hasattr(model, "modules"):
            with register_in_memory(model) as name:
                yield "function", {"model": {"model_name_or_path": name}, "model_type": "closed_source"}
        case _:
            raise UserError(
                "The model must be a name, a folder, a (model, tokenizer) pair, or a function from conversations "
                f"to answers, not a {type(model).__name__}."
            )


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the random states of Python, NumPy and torch on exit.

    A training run must draw the same numbers after an evaluation as it would have without one.
    """
    import numpy

    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        if "torch" in sys.modules:
            torch = sys.modules["torch"]
            # Asking for a GPU's state would start CUDA.
            devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            stack.enter_context(torch.random.fork_rng(devices, device_type="cuda"))
        yield
