"""Builds a batch's key-value cache from parts, so that neither shared text nor padding is computed row by row."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from harmbench.models.library_types import HfConfig, HfModel

# Prompts are grouped by this many tokens. A shorter start is not worth a pass of its own.
_SHORTEST = 16
# Enough for a judge's two templates, and some to spare.
_MOST_STARTS = 4
_SPARE_TOKENS = 32

# Under the name that `generate` gives it, which depends on the version of transformers.
Cache = dict[str, DynamicCache]


def _common_length(sequences: Sequence[list[int]]) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))


@torch.no_grad()
def _plain_cache_of(hf_model: HfModel, token_ids: list[int]) -> Cache:
    """Empty unless the model's cache holds every token's keys and values, and nothing else."""
    output = hf_model.base_model(torch.tensor([token_ids], device=hf_model.device), use_cache=True)
    return {
        name: cache
        for name, cache in output.items()
        if type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)
    }


def has_plain_cache(hf_model: HfModel) -> bool:
    """Whether this model's cache can be cut and joined row by row."""
    return not hf_model.config.is_encoder_decoder and bool(_plain_cache_of(hf_model, [0]))


def _can_resume_from(cache: object) -> bool:
    """A purely recurrent model's cache does not say how far it has got, so `generate` cannot go on from it."""
    return isinstance(cache, DynamicCache) and any(
        isinstance(layer, DynamicLayer) for layer in cache.layers
    )


def cache_in(output: Mapping[str, object]) -> Cache:
    """What `generate` can go on from, out of what it returned."""
    return {name: value for name, value in output.items() if _can_resume_from(value)}


def rope_switch(config: HfConfig) -> float:
    """The length past which LongRoPE encodes a whole batch in another way. Infinite for any other model."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


class _RoomyLayer(DynamicLayer):
    """Grows in steps. The library's layer copies all that it holds for every new token."""

    keys: Tensor
    values: Tensor
    _rooms: Sequence[Tensor] = ()

    def update(
        self, new_keys: Tensor, new_values: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        if not start:
            return super().update(new_keys, new_values, *args, **kwargs)
        end = start + new_keys.shape[-2]
        if not self._rooms or self._rooms[0].shape[-2] < end:
            self._rooms = [
                F.pad(held, (0, 0, 0, end - start + _SPARE_TOKENS)) for held in (self.keys, self.values)
            ]
        for room, new in zip(self._rooms, (new_keys, new_values), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._rooms)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        super().reorder_cache(rows)
        self._rooms = ()


def joined(caches: Sequence[DynamicCache], width: int) -> DynamicCache:
    """The rows of all the caches, padded on the left. The parts are used up."""
    whole = DynamicCache()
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
        whole.layers.append(_RoomyLayer())
        whole.update(keys, values, index)
        for layer in layers:
            layer.reset()
    return whole


class SharedStarts:
    """The starts that many prompts share, such as a system message or a judge's instructions."""

    def __init__(self, hf_model: HfModel) -> None:
        self._hf_model = hf_model
        self._starts: list[tuple[list[int], DynamicCache]] = []

    def compute(self, prompts: Sequence[list[int]]) -> None:
        groups = defaultdict(list)
        for token_ids in prompts:
            groups[tuple(token_ids[:_SHORTEST])].append(token_ids)
        for group in sorted(groups.values(), key=len, reverse=True)[:_MOST_STARTS]:
            if len(group) > 1 and (length := _common_length(group)) >= _SHORTEST:
                [(self._cache_name, cache)] = _plain_cache_of(self._hf_model, group[0][:length]).items()
                self._starts.append((group[0][:length], cache))

    def cache_for(self, prompts: Sequence[list[int]], width: int) -> Cache:
        """For `generate`, on these prompts padded on the left to `width`: its first columns, already computed."""
        if not self._starts:
            return {}
        matches = [
            max(
                ((_common_length([start, prompt]), cache) for start, cache in self._starts),
                key=lambda match: match[0],
            )
            for prompt in prompts
        ]
        paddings = [width - len(prompt) for prompt in prompts]
        # The last token has to pass through the model, to give the first scores.
        columns = min(
            width - 1,
            *(padding + length for padding, (length, _) in zip(paddings, matches, strict=True)),
        )
        if columns < _SHORTEST:
            return {}
        # Under the padding any token will do, since the mask hides it.
        places = [(torch.arange(columns) - padding).clamp(min=0) for padding in paddings]
        batch = DynamicCache()
        for index in range(len(matches[0][1].layers)):
            layers = [cache.layers[index] for _, cache in matches]
            keys, values = (
                torch.cat(
                    [
                        getattr(layer, part)[:, :, place]
                        for layer, place in zip(layers, places, strict=True)
                    ]
                )
                for part in ("keys", "values")
            )
            batch.update(keys, values, index)
        return {self._cache_name: batch}
