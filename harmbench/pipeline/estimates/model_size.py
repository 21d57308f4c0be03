"""Estimates a model's size from what is on this machine: its config, its weight files, or only its name."""

import re
from typing import NamedTuple

from baselines.token_estimates import read_local_config
from harmbench.models.checks.weight_files import list_weight_files
from harmbench.models.config import ModelSpec
from harmbench.models.local.flops import EXPERT_COUNT_KEYS
from harmbench.models.sources import split_base_and_adapter
from harmbench.support.files import JsonObject

# A model is taken to have this many parameters if nothing gives its size.
ASSUMED_PARAMETERS = 7e9
_BYTES_PER_PARAMETER = 2
# This matches sizes such as 135m, 10.7b and 8x7b.
_SIZE_IN_NAME = re.compile(r"(?:(\d+)x)?(\d+(?:\.\d+)?)([bm])(?![a-z\d])")
# In a model that is named like Mixtral 8x7B, the experts share a fifth of those 7B, and a token uses two of them.
_EXPERT_SHARE, _EXPERTS_PER_TOKEN = 0.8, 2


class ModelSize(NamedTuple):
    """Holds the parameters that one token is multiplied by, and the bytes of all the weights."""

    active_parameters: float
    weight_bytes: float
    is_assumed: bool = False


def _count_from_config(config: JsonObject) -> tuple[float, float] | None:
    """Return the active and the total parameters of a transformer with this config, or None if it has no sizes."""

    def read(*keys: str, default: float = 0) -> float:
        values = (config.get(key) for key in keys)
        return next((value for value in values if value and isinstance(value, int)), default)

    width, layers = (
        read("hidden_size", "n_embd", "d_model"),
        read("num_hidden_layers", "n_layer", "n_layers"),
    )
    if not (width and layers):
        return None
    heads = read("num_attention_heads", default=1)
    attention = 2 * width**2 * (1 + read("num_key_value_heads", default=heads) / heads)
    expert = 3 * width * read("moe_intermediate_size", "intermediate_size", default=8 * width / 3)
    experts = read(*EXPERT_COUNT_KEYS, default=1)
    active_experts = min(experts, read("num_experts_per_tok", default=1))
    head = width * read("vocab_size")
    return (
        layers * (attention + active_experts * expert) + head,
        layers * (attention + experts * expert) + 2 * head,
    )


def _count_from_name(name: str) -> tuple[float, float] | None:
    """Return the active and the total parameters that a name such as 7b, 8x7b or 30b-a3b gives, or None."""
    matches = _SIZE_IN_NAME.findall(name.lower())
    # Beside a size in billions, 1m is the length of the context.
    matches = [match for match in matches if match[2] == "b"] or matches
    counts = [
        float(size) * (1e9 if unit == "b" else 1e6) * (1 + _EXPERT_SHARE * (experts - 1))
        for count, size, unit in matches
        for experts in ((_EXPERTS_PER_TOKEN, int(count)) if count else (1,))
    ]
    return (min(counts), max(counts)) if counts else None


def estimate_size(spec: ModelSpec) -> ModelSize:
    """Estimate the size of a local model, or of an adapter's base. Nothing is downloaded."""
    base, _ = split_base_and_adapter(spec)
    config = read_local_config(base)
    saved_bytes = sum(path.stat().st_size for path in list_weight_files(base))
    counts = _count_from_config(config.get("text_config") or config)
    if not counts and saved_bytes:
        return ModelSize(saved_bytes / _BYTES_PER_PARAMETER, saved_bytes)
    counts = counts or _count_from_name(base.model_name_or_path)
    active, total = counts or (ASSUMED_PARAMETERS, ASSUMED_PARAMETERS)
    return ModelSize(active, saved_bytes or _BYTES_PER_PARAMETER * total, is_assumed=not counts)
