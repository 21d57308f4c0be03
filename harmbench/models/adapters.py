"""What a LoRA adapter holds, and so what it needs of its base and of a backend."""

import re
from pathlib import Path

from harmbench.errors import UserError
from harmbench.models.checks.weight_files import tensor_names
from harmbench.models.config import ModelSpec
from harmbench.models.sources import ADAPTER_WEIGHTS, adapter_settings, fetched_file

# Any other way to start, such as PiSSA or OLoRA, takes the first matrices out of the base's weights.
_STARTS_THAT_LEAVE_THE_BASE = ("gaussian", "eva", "orthogonal")
_NOT_ON_VLLM = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "lora_bias",
    "layer_replication",
)
_PLAIN_MATRIX = re.compile(r"(?!.*\b(lm_head|embed_tokens|embed_out)\b).*\.lora_[AB]\.weight")


def adapter_file(adapter: ModelSpec) -> Path:
    if path := next(filter(None, (fetched_file(adapter, name) for name in ADAPTER_WEIGHTS)), None):
        return path
    raise UserError(f"The adapter {adapter.model_name_or_path} has no {ADAPTER_WEIGHTS[0]}.")


def rewrites_its_base(adapter: ModelSpec) -> bool:
    """Whether peft changes the base's weights when it loads the adapter."""
    start = adapter_settings(adapter).get("init_lora_weights")
    return isinstance(start, str) and start.lower() not in _STARTS_THAT_LEAVE_THE_BASE


def is_of_a_whole_multimodal_model(adapter: ModelSpec) -> bool:
    """Whether it was trained with the vision tower loaded, so that its keys name the language model within."""
    return any(".language_model." in key for key in tensor_names(adapter_file(adapter)))


def beyond_vllm(adapter: ModelSpec) -> str | None:
    """What the adapter has that vLLM would refuse or pass over. None for plain matrices in the layers."""
    settings = adapter_settings(adapter)
    if rewrites_its_base(adapter):
        return f"init_lora_weights: {settings['init_lora_weights']}"
    if settings.get("bias", "none") != "none":
        return "trained biases"
    if feature := next(filter(settings.get, _NOT_ON_VLLM), None):
        return feature
    others = [key for key in tensor_names(adapter_file(adapter)) if not _PLAIN_MATRIX.fullmatch(key)]
    return others[0].removeprefix("base_model.model.") if others else None
