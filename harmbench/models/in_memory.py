"""Prepares a loaded transformers model that the caller passed in from Python, and restores it afterward."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harmbench.errors import UserError
from harmbench.models.library_types import HfConfig, HfModel, Tokenizer
from harmbench.models.memory_registry import LoadedModel

# A trainer may have changed these flags. With the first one on, a mixture-of-experts model crashes in `generate`.
_GENERATION_FLAGS = {
    "output_router_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict": True,
}


def switch_off_training_outputs(config: HfConfig) -> list[tuple[Any, str, Any]]:
    """Set the flags of a transformers config, in place, to the values that generation needs.

    Return the config or sub-config, the flag and the previous value for each change, so that it can be undone.
    """
    changed = []
    for part in (config, config.get_text_config()):
        for flag, required in _GENERATION_FLAGS.items():
            if (previous := getattr(part, flag, required)) != required:
                changed.append((part, flag, previous))
                setattr(part, flag, required)
    return changed


def _copy_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy whose settings can be changed. A deep copy would spend most of its time on the vocabulary."""
    copied = copy.copy(tokenizer)
    vars(copied).update({name: copy.copy(value) for name, value in vars(tokenizer).items()})
    return copied


@contextmanager
def borrow_model(hf_model: HfModel, tokenizer: Tokenizer) -> Iterator[LoadedModel]:
    """Yield the caller's model, in evaluation mode, with a copy of its tokenizer. Restore the model on exit.

    Raise `UserError` if the model cannot generate text, or is prompt-tuned.
    """
    import torch
    from transformers import PreTrainedModel

    modes = [(module, module.training) for module in hf_model.modules()]
    grad_flags = [(parameter, parameter.requires_grad) for parameter in hf_model.parameters()]
    # Unwrap torch.compile, DistributedDataParallel and peft. The LoRA layers remain part of the inner model.
    inner = next((module for module in hf_model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or not inner.can_generate():
        raise UserError(
            f"{type(hf_model).__name__} is not a transformers model that generates text. Pass a function."
        )
    if any(hasattr(module, "prompt_encoder") for module in hf_model.modules()):
        raise UserError(
            "A prompt-tuned model would be scored without its prompt. Pass a function that calls it."
        )
    generation_config = inner.generation_config
    changed_flags = switch_off_training_outputs(inner.config)
    try:
        hf_model.eval()
        # A callback may run under no_grad, and the gradient methods need gradients.
        with torch.inference_mode(False), torch.enable_grad():
            yield LoadedModel(inner, _copy_tokenizer(tokenizer))
    finally:
        inner.generation_config = generation_config
        for part, flag, previous in changed_flags:
            setattr(part, flag, previous)
        for module, training in modes:
            module.training = training
        for parameter, requires_grad in grad_flags:
            parameter.requires_grad_(requires_grad)
