"""Gives a generated name to a model that was passed in from Python, so that any `model` block can refer to it."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from harmbench.models.library_types import HfModel, Tokenizer

# A model function takes a list of conversations and returns one answer for each.
ModelFunction = Callable[..., Sequence[object]]

_PREFIX = "in-memory:"


@dataclass(frozen=True)
class LoadedModel:
    """Holds a transformers model that the caller has already loaded, with its tokenizer."""

    hf_model: HfModel
    # For a vision model, this is the processor.
    tokenizer: Tokenizer


_registered: dict[str, LoadedModel | ModelFunction] = {}


def find_in_memory(name: str) -> LoadedModel | ModelFunction | None:
    """Return the model that `register_in_memory` registered under this name, or None if there is none."""
    return _registered.get(name)


@contextmanager
def register_in_memory(model: LoadedModel | ModelFunction) -> Iterator[str]:
    """Register the model for the duration of the context, and yield its name.

    A name is never reused, because the model may have changed between two registrations.
    """
    name = _PREFIX + uuid.uuid4().hex
    _registered[name] = model
    try:
        yield name
    finally:
        del _registered[name]
