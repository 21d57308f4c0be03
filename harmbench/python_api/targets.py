"""Turns whatever `evaluate` was given as its model into an entry of models.yaml."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from harmbench.errors import UserError
from harmbench.models.config import ModelsFile
from harmbench.models.in_memory import borrowed
from harmbench.models.memory_registry import Answerer, register_in_memory
from harmbench.models.named import entry_for, find_models
from harmbench.support.files import JsonObject, StrPath

GivenModel = StrPath | tuple[Any, Any] | Answerer


def _named(model: StrPath, models: ModelsFile, takes_images: bool) -> tuple[str, JsonObject]:
    found = find_models(os.path.abspath(model) if isinstance(model, os.PathLike) else model, models)
    if len(found) > 1:
        raise UserError(
            f"{model} stands for {len(found)} models. Call evaluate for each, or use run_pipeline."
        )
    name, source = found[0].name, found[0].source
    if source:
        return name, entry_for(source, models, takes_images)
    models.entry(name)
    return name, models.entries[name]


@contextmanager
def target_for(
    model: GivenModel, models: ModelsFile, takes_images: bool
) -> Iterator[tuple[str, JsonObject]]:
    """Yield the model's default name and its entry. A model that is in memory can be used only within this."""
    model_type = "open_source_multimodal" if takes_images else "open_source"
    match model:
        case str() | os.PathLike():
            yield _named(model, models, takes_images)
        case (hf_model, tokenizer) if hasattr(hf_model, "modules"):
            with borrowed(hf_model, tokenizer) as loaded, register_in_memory(loaded) as name:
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
def random_state_kept() -> Iterator[None]:
    """A training run must draw the same numbers afterward as if it had never been evaluated."""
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
