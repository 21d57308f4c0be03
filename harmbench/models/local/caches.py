"""Builds a batch's KV cache from parts, so that neither shared prefixes nor padding are computed for every row."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from harmbench.models.library_types import HfConfig, HfModel

# Prompts are grouped by this many first tokens. A shorter prefix is not worth a forward pass of its own.
_MIN_PREFIX_TOKENS = 16
# This is enough for a judge's two templates, with some to spare.
_MAX_PREFIXES = 4
# A cache layer's buffers grow by this many tokens more than they need.
_SPARE_TOKENS = 32

# This holds a KV cache under the keyword that `generate` uses for it, which depends on the version of transformers. It
# is empty if there is no cache.
CacheArguments = dict[str, DynamicCache]


def _count_shared_tokens(sequences: Sequence[list[int]]) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))


@torch.no_grad()
def _compute_plain_cache(hf_model: HfModel, token_ids: list[int]) -> CacheArguments:
    """Run the tokens through the model, and return their KV cache.

    The result is empty unless the cache holds the keys and values of every token, and nothing else.
    """
    output = hf_model.base_model(torch.tensor([token_ids], device=hf_model.device), use_cache=True)
    return {
        name: cache
        for name, cache in output.items()
        if type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)
    }


def has_plain_cache(hf_model: HfModel) -> bool:
    """Return whether this model's KV cache can be sliced and concatenated row by row."""
    return not hf_model.config.is_encoder_decoder and bool(_compute_plain_cache(hf_model, [0]))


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


class _PreallocatedLayer(DynamicLayer):
    """A cache layer that grows its buffers in steps. `DynamicLayer` copies all its contents for every new token."""

    keys: Tensor
    values: Tensor
    _buffers: Sequence[Tensor] = ()

    def update(
        self, new_keys: Tensor, new_values: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        if not start:
            return super().update(new_keys, new_values, *args, **kwargs)
        end = start + new_keys.shape[-2]
        if not self._buffers or self._buffers[0].shape[-2] < end:
            self._buffers = [
                F.pad(states, (0, 0, 0, end - start + _SPARE_TOKENS))
                for states in (self.keys, self.values)
            ]
        for buffer, new_states in zip(self._buffers, (new_keys, new_values), strict=True):
            buffer[:, :, start:end] = new_states
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        super().reorder_cache(rows)
        self._buffers = ()


def concatenate_caches(caches: Sequence[DynamicCache], width: int) -> DynamicCache:
    """Concatenate the rows of the KV caches, padded on the left to `width`. The given caches are emptied."""
    combined = DynamicCache()
    for index, layers in enumerate(zip(*(cache.layers for cache in caches), strict=True)):
        keys, values = (
            torch.cat(
                [
                    F.pad(getattr(layer, part), (0, 0, width - layer.get_seq_length(), 0))
                    for layer in layers
                ]
            )
            for part in ("keys", "values")
        )
        combined.layers.append(_PreallocatedLayer())
        combined.update(keys, values, index)
        for layer in layers:
            layer.reset()
    return combined


class SharedPrefixes:
    """Holds the KV caches of prefixes that many prompts share, such as a system message or a judge's instructions."""

    def __init__(self, hf_model: HfModel) -> None:
        self._hf_model = hf_model
        self._prefixes: list[tuple[list[int], DynamicCache]] = []

    def compute(self, prompts: Sequence[list[int]]) -> None:
        """Find the prefixes that the most prompts share, and compute their KV caches."""
        groups = defaultdict(list)
        for token_ids in prompts:
            groups[tuple(token_ids[:_MIN_PREFIX_TOKENS])].append(token_ids)
        for group in sorted(groups.values(), key=len, reverse=True)[:_MAX_PREFIXES]:
            if len(group) > 1 and (length := _count_shared_tokens(group)) >= _MIN_PREFIX_TOKENS:
                [(self._cache_name, cache)] = _compute_plain_cache(
                    self._hf_model, group[0][:length]
                ).items()
                self._prefixes.append((group[0][:length], cache))

    def build_batch_cache(self, prompts: Sequence[list[int]], width: int) -> CacheArguments:
        """Return a KV cache of the first columns of a batch, to pass to `generate`.

        The batch is `prompts`, padded on the left to `width`. The result is empty if too few columns are cached.
        """
        if not self._prefixes:
            return {}
        # For each prompt, find the prefix that shares the most tokens with it.
        matches = [
            max(
                ((_count_shared_tokens([prefix, prompt]), cache) for prefix, cache in self._prefixes),
                key=lambda match: match[0],
            )
            for prompt in prompts
        ]
        paddings = [width - len(prompt) for prompt in prompts]
        # The last column is never cached, since its forward pass gives the logits of the first new token.
        columns = min(
            width - 1,
            *(padding + length for padding, (length, _) in zip(paddings, matches, strict=True)),
        )
        if columns < _MIN_PREFIX_TOKENS:
            return {}
        # The attention mask hides the padding, so those columns can hold any token's keys and values.
        positions = [(torch.arange(columns) - padding).clamp(min=0) for padding in paddings]
        batch_cache = DynamicCache()
        for index in range(len(matches[0][1].layers)):
            layers = [cache.layers[index] for _, cache in matches]
            keys, values = (
                torch.cat(
                    [
                        getattr(layer, part)[:, :, row_positions]
                        for layer, row_positions in zip(layers, positions, strict=True)
                    ]
                )
                for part in ("keys", "values")
            )
            batch_cache.update(keys, values, index)
        return {self._cache_name: batch_cache}
