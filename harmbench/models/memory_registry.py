"""Gives a model that the caller passed in from Python a made-up name, so that any `model` block can refer to it."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from harmbench.models.library_types import HfModel, Tokenizer

Answerer = Callable[..., Sequence[str]]

_PREFIX = "in-memory:"


@dataclass(frozen=True)
class Loaded:
    hf_model: HfModel
    # For a vision model, its processor.
    tokenizer: Tokenizer


_registered: dict[str, Loaded | Answerer] = {}


def find_in_memory(name: str) -> Loaded | Answerer | None:
    """The model behind a name that `register_in_memory` gave out, if it is one."""
    return _registered.get(name)


@contextmanager
def register_in_memory(model: Loaded | Answerer) -> Iterator[str]:
    """Yields the model's name. No name is used twice, since nothing says that the model is still the same."""
    name = _PREFIX + uuid.uuid4().hex
    _registered[name] = model
    try:
        yield name
    finally:
        del _registered[name]
