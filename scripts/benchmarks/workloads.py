"""Provides the model and the harmless text that the speed benchmarks share."""

import random

from harmbench.locations import DEMO_DATA, MODELS_CONFIG, SHIPPED_CONFIGS
from harmbench.models.config import ModelsFile
from harmbench.models.interface import Decoding, Request
from harmbench.models.library_types import Tokenizer
from harmbench.models.local.transformers_backend import TransformersModel


def load_small_model() -> TransformersModel:
    """Load SmolLM2-135M, and warm it up with one request."""
    model = TransformersModel(
        ModelsFile(SHIPPED_CONFIGS / MODELS_CONFIG).get_entry("smollm2_135m").model
    )
    model.generate([Request.from_user("Hello")], Decoding(2))
    return model


def make_filler_text(tokenizer: Tokenizer, length: int, seed: int) -> str:
    """Return `length` tokens of text, made of sentences drawn at random from the demo's stories."""
    passages = sorted(DEMO_DATA.glob("*/passage_*.txt"))
    sentences = [
        sentence
        for path in passages
        for sentence in path.read_text(encoding="utf-8").strip(".\n").split(". ")
    ]
    text = ". ".join(random.Random(seed).choices(sentences, k=length))
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False, verbose=False)[:length])
