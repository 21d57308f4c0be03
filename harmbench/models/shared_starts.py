"""Computes once the start that many prompts share, such as a system message or a judge's instructions."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

# Prompts are grouped by this many tokens. A shorter start is not worth a pass of its own.
_SHORTEST = 16
# Enough for a judge's two templates, and some to spare.
_MOST_STARTS = 4


def _common_length(sequences: Sequence[list[int]]) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))


class SharedStarts:
    """Holds nothing for a model whose cache is more than every token's keys and values."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._starts: list[tuple[list[int], DynamicCache]] = []

    def compute(self, prompts: Sequence[list[int]]) -> None:
        config = self._network.config
        if len(prompts) < 2 or config.is_encoder_decoder or not self._is_plain(DynamicCache(config=config)):
            return
        groups = defaultdict(list)
        for token_ids in prompts:
            groups[tuple(token_ids[:_SHORTEST])].append(token_ids)
        for group in sorted(groups.values(), key=len, reverse=True)[:_MOST_STARTS]:
            if len(group) > 1 and (length := _common_length(group)) >= _SHORTEST:
                self._add(group[0][:length])

    @staticmethod
    def _is_plain(cache: Any) -> bool:
        return type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)

    @torch.no_grad()
    def _add(self, start: list[int]) -> None:
        output = self._network.base_model(torch.tensor([start], device=self._network.device), use_cache=True)
        for name, cache in output.items():
            if self._is_plain(cache) and cache.get_seq_length() == len(start):
                self._cache_argument = name
                self._starts.append((start, cache))

    def cache_for(self, prompts: Sequence[list[int]], width: int) -> dict[str, DynamicCache]:
        """For `generate`, on these prompts padded on the left to `width`: its first columns, already computed."""
        if not self._starts:
            return {}
        matches = [
            max(((_common_length([start, prompt]), cache) for start, cache in self._starts), key=lambda match: match[0])
            for prompt in prompts
        ]
        paddings = [width - len(prompt) for prompt in prompts]
        # The last token has to pass through the model, to give the first scores.
        columns = min(width - 1, *(padding + length for padding, (length, _) in zip(paddings, matches, strict=True)))
        if columns < _SHORTEST:
            return {}
        # Under the padding any token will do, since the mask hides it.
        places = [(torch.arange(columns) - padding).clamp(min=0) for padding in paddings]
        batch = DynamicCache(config=self._network.config)
        for index in range(len(matches[0][1].layers)):
            layers = [cache.layers[index] for _, cache in matches]
            keys, values = (
                torch.cat([getattr(layer, part)[:, :, place] for layer, place in zip(layers, places, strict=True)])
                for part in ("keys", "values")
            )
            batch.update(keys, values, index)
        return {self._cache_argument: batch}
