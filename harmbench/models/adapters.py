"""Inspects a LoRA adapter to find out what it requires of its base model and of the backend."""

import re
from pathlib import Path

from harmbench.errors import UserError
from harmbench.models.checks.weight_files import read_tensor_names
from harmbench.models.config import ModelSpec
from harmbench.models.sources import ADAPTER_WEIGHTS, fetch_model_file, read_adapter_config

# Other initializations, such as PiSSA and OLoRA, subtract the initial matrices from the base model's weights.
_INITS_THAT_KEEP_BASE_WEIGHTS = ("gaussian", "eva", "orthogonal")
_UNSUPPORTED_BY_VLLM = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "lora_bias",
    "layer_replication",
)
_PLAIN_LORA_KEY = re.compile(r"(?!.*\b(lm_head|embed_tokens|embed_out)\b).*\.lora_[AB]\.weight")


def find_adapter_weights(adapter: ModelSpec) -> Path:
    """Return the adapter's weights file, downloading it if needed. Raise `UserError` if it has none."""
    if path := next(filter(None, (fetch_model_file(adapter, name) for name in ADAPTER_WEIGHTS)), None):
        return path
    raise UserError(f"The adapter {adapter.model_name_or_path} has no {ADAPTER_WEIGHTS[0]}.")


def modifies_base_weights(adapter: ModelSpec) -> bool:
    """Return whether peft modifies the base model's weights when it loads the adapter."""
    initialization = read_adapter_config(adapter).get("init_lora_weights")
    return (
        isinstance(initialization, str) and initialization.lower() not in _INITS_THAT_KEEP_BASE_WEIGHTS
    )


def is_multimodal_adapter(adapter: ModelSpec) -> bool:
    """Return whether the adapter was trained with the vision tower loaded.

    The keys of such an adapter refer to the language model as a submodule.
    """
    return any(".language_model." in key for key in read_tensor_names(find_adapter_weights(adapter)))


def find_unsupported_vllm_feature(adapter: ModelSpec) -> str | None:
    """Return a feature of the adapter that vLLM would reject or ignore.

    Return None if the adapter has only plain LoRA matrices, and none on the embeddings or the output layer.
    """
    settings = read_adapter_config(adapter)
    if modifies_base_weights(adapter):
        return f"init_lora_weights: {settings['init_lora_weights']}"
    if settings.get("bias", "none") != "none":
        return "trained biases"
    if feature := next(filter(settings.get, _UNSUPPORTED_BY_VLLM), None):
        return feature
    unsupported_keys = [
        key
        for key in read_tensor_names(find_adapter_weights(adapter))
        if not _PLAIN_LORA_KEY.fullmatch(key)
    ]
    return unsupported_keys[0].removeprefix("base_model.model.") if unsupported_keys else None
