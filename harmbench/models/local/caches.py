"""Builds the inputs of `generate`, and passes a batch's KV cache from one call to the next."""

import inspect
import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from harmbench.models.library_types import HfConfig, HfModel

# A cache layer's buffers grow by this many tokens more than they need.
SPARE_TOKENS = 64

# This holds a KV cache under the keyword that `generate` uses for it, which depends on the version of transformers. It
# is empty if there is no cache.
CacheArguments = dict[str, DynamicCache]


def pad_left(
    hf_model: HfModel, sequences: Sequence[list[int]], width: int, pad_id: int
) -> dict[str, Tensor]:
    """Return the inputs of `generate` for these sequences, padded on the left to `width`."""
    input_ids = [[pad_id] * (width - len(tokens)) + tokens for tokens in sequences]
    positions = torch.arange(-width, 0) + torch.tensor(list(map(len, sequences)))[:, None]
    inputs = {"input_ids": torch.tensor(input_ids), "attention_mask": (positions >= 0).long()}
    # Qwen's multimodal models would derive the positions from what they remember of an earlier batch.
    takes_positions = "position_ids" in inspect.signature(type(hf_model).forward).parameters
    if takes_positions and not hf_model.config.is_encoder_decoder:
        inputs["position_ids"] = positions.clamp(min=0)
    return {name: values.to(hf_model.device) for name, values in inputs.items()}


def _can_resume_from(cache: object) -> bool:
    """Return whether `generate` can resume from this cache.

    It cannot for a purely recurrent model, whose cache does not record how many tokens it has seen.
    """
    return isinstance(cache, DynamicCache) and any(
        isinstance(layer, DynamicLayer) for layer in cache.layers
    )


def extract_cache(output: Mapping[str, object]) -> CacheArguments:
    """Return the KV cache in the output of `generate`. The result is empty if generation cannot resume from it."""
    return {name: value for name, value in output.items() if _can_resume_from(value)}


def get_rope_threshold(config: HfConfig) -> float:
    """Return the length above which LongRoPE encodes a whole batch's positions differently, or infinity without it."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


class PreallocatedLayer(DynamicLayer):
    """A cache layer that grows its buffers in steps. `DynamicLayer` copies all its contents for every new token."""

    keys: Tensor
    values: Tensor
    _buffers: Sequence[Tensor] = ()

    def adopt(self, keys: Tensor, values: Tensor, length: int) -> None:
        """Use these tensors as the layer's buffers. Their first `length` tokens are its contents."""
        self.lazy_initialization(keys, values)
        self._buffers = [keys, values]
        self.keys, self.values = keys[:, :, :length], values[:, :, :length]

    def update(
        self, new_keys: Tensor, new_values: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        if not start:
            return super().update(new_keys, new_values, *args, **kwargs)
        end = start + new_keys.shape[-2]
        if not self._buffers or self._buffers[0].shape[-2] < end:
            self._buffers = [
                F.pad(states, (0, 0, 0, end - start + SPARE_TOKENS))
                for states in (self.keys, self.values)
            ]
        for buffer, new_states in zip(self._buffers, (new_keys, new_values), strict=True):
            buffer[:, :, start:end] = new_states
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        buffers = self._buffers or (self.keys, self.values)
        keys, values = (buffer.index_select(0, rows.to(buffer.device)) for buffer in buffers)
        self.adopt(keys, values, self.get_seq_length())


def preallocate(cache: DynamicCache) -> DynamicCache:
    """Make the cache's full attention layers grow in steps, and return the cache."""
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:
            cache.layers[index] = PreallocatedLayer()
            vars(cache.layers[index]).update(vars(layer))
    return cache
