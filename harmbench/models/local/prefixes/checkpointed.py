"""Implements the prefix tree on the model's own cache, for models that cannot be packed.

A recurrent layer's state sums up all the tokens so far. It cannot be rewound, and it must never read padding. So the
tree saves the state wherever prompts branch, and a forward pass advances all of its rows by the same number of tokens.
"""

import bisect
import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from harmbench.models.local.caches import preallocate
from harmbench.models.local.prefixes.passes import (
    Continuation,
    TokenIds,
    compute_padded_logits,
    run_forward,
    to_device,
)
from harmbench.models.local.prefixes.tree import PrefixTree, count_shared_tokens

# A branch point gets a checkpoint only if that saves this many tokens, since it may cost a forward pass.
_MIN_SAVED_TOKENS = 32
# These attributes of a cache layer have an entry for each token, in their third dimension.
_BY_TOKEN = ("keys", "values")
_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


class Checkpoint(NamedTuple):
    """Holds one sequence's part of the model's cache, after `length` tokens."""

    length: int
    tensors: list[Tensor]


_START = Checkpoint(0, [])


def _find_tensors(cache: DynamicCache) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """Yield the attribute name of each tensor that has a row per sequence, and the dict and key that hold it."""
    for layer in cache.layers:
        for name, value in vars(layer).items():
            holder, keys = (value, list(value)) if isinstance(value, dict) else (vars(layer), [name])
            for key in keys:
                if isinstance(holder[key], Tensor) and holder[key].dim():
                    yield name, holder, key


class CheckpointedTree(PrefixTree[Checkpoint]):
    """Saves a copy of the model's cache at the end of each prefix, and at the points where prefixes branch."""

    branches_anywhere = False

    def clear(self) -> None:
        super().clear()
        self._tensor_bytes = 0

    def _count_tensor_bytes(self) -> int:
        return self._tensor_bytes

    def get_recurrent_states(self, prefix: TokenIds) -> dict[str, list[Tensor]]:
        """Return the tensors of a prefix's checkpoint other than keys and values, by their name in the cache."""
        by_name = defaultdict(list)
        for (name, _, _), tensor in zip(
            _find_tensors(self._empty_cache), self._nodes[prefix].tensors, strict=True
        ):
            if name not in _BY_TOKEN:
                by_name[name].append(tensor)
        return by_name

    def _split(self, cache: DynamicCache, lengths: list[int]) -> list[Checkpoint]:
        """Copy each row out of a batch's cache. The emptied cache is kept as the pattern for joining rows again.

        Raise TypeError for a cache that may hold more than is known here.
        """
        if (
            type(cache) is not DynamicCache
            or {type(layer).__name__ for layer in cache.layers} - _KNOWN_LAYERS
        ):
            raise TypeError("The rows of this cache cannot be separated.")
        checkpoints = [Checkpoint(length, []) for length in lengths]
        for name, holder, key in _find_tensors(cache):
            for checkpoint, row in zip(checkpoints, holder[key].split(1), strict=True):
                unpadded = row[:, :, -checkpoint.length :] if name in _BY_TOKEN else row
                checkpoint.tensors.append(unpadded.clone())
            holder[key] = torch.empty(0)
        self._empty_cache = cache
        return checkpoints

    def _join(self, checkpoints: list[Checkpoint]) -> DynamicCache:
        """Build a batch's cache from its rows. Their keys and values are padded on the left."""
        cache = copy.deepcopy(self._empty_cache)
        by_tensor = zip(*(checkpoint.tensors for checkpoint in checkpoints), strict=True)
        for (name, holder, key), rows in zip(_find_tensors(cache), by_tensor, strict=True):
            if name in _BY_TOKEN and len(widths := {row.shape[2] for row in rows}) > 1:
                rows = tuple(F.pad(row, (0, 0, max(widths) - row.shape[2], 0)) for row in rows)
            holder[key] = torch.cat(rows)
        width = max(checkpoint.length for checkpoint in checkpoints)
        for layer in cache.layers:
            for name, counter in vars(layer).items():
                if name.startswith("cumulative_length"):
                    setattr(layer, name, counter.fill_(width) if isinstance(counter, Tensor) else width)
        return cache

    def _build_inputs(self, checkpoints: list[Checkpoint], new_tokens: int) -> dict[str, Any]:
        """Return the model's arguments for a pass that continues from the checkpoints."""
        lengths = np.array([checkpoint.length for checkpoint in checkpoints])[:, None]
        inputs = {"use_cache": True, self._cache_keyword: self._join(checkpoints)}
        has_keys = any(name in _BY_TOKEN for name, _, _ in _find_tensors(self._empty_cache))
        if has_keys and lengths.min() < lengths.max():
            mask = np.arange(lengths.max() + new_tokens) >= lengths.max() - lengths
            inputs["attention_mask"] = to_device(self._hf_model, mask.astype(np.int64))
        return inputs | {"position_ids": to_device(self._hf_model, lengths + np.arange(new_tokens))}

    def _find_ancestor(self, prefix: TokenIds) -> TokenIds:
        """Return the longest start of `prefix` that has a node. It is empty if there is none."""
        while prefix and prefix not in self._nodes:
            index = bisect.bisect_left(self._sorted_prefixes, prefix)
            prefix = (
                prefix[: count_shared_tokens(self._sorted_prefixes[index - 1], prefix)] if index else ()
            )
        return prefix

    def _add_nodes(self, prefixes: Sequence[TokenIds]) -> dict[TokenIds, TokenIds]:
        """Add nodes for the new prefixes and their branch points, and return each new node's parent."""
        missing = set(prefixes) - self._nodes.keys()
        ordered = sorted([*self._sorted_prefixes, *missing]) if missing else []
        branch_points = {
            first[: count_shared_tokens(first, second)]
            for first, second in pairwise(ordered)
            if first in missing or second in missing
        }
        parents = {}
        for prefix in sorted(missing | branch_points):
            parent = self._find_ancestor(prefix)
            descendants = bisect.bisect(ordered, (*prefix, math.inf)) - bisect.bisect_left(
                ordered, prefix
            )
            if prefix in missing or (len(prefix) - len(parent)) * (descendants - 1) >= _MIN_SAVED_TOKENS:
                self._insert(prefix, _START)
                parents[prefix] = parent
        return parents

    def _choose_batch(self, starts: dict[TokenIds, Checkpoint]) -> tuple[list[TokenIds], int]:
        """Return the prefixes to advance in the next pass, and by how many tokens.

        A pass takes those that have more than half as many tokens left as the longest, so few passes are needed.
        """
        # A row that has no cache yet cannot share a pass with one that has.
        candidates = [prefix for prefix in starts if not starts[prefix].length] or list(starts)
        remaining = {prefix: len(prefix) - starts[prefix].length for prefix in candidates}
        most = max(remaining.values())
        chosen = [prefix for prefix in candidates if 2 * remaining[prefix] > most]
        tokens = min(remaining[prefix] for prefix in chosen)
        return chosen[: max(1, self._tokens_per_pass // tokens)], tokens

    @torch.no_grad()
    def _compute_checkpoints(self, prefixes: Sequence[TokenIds]) -> list[Checkpoint]:
        """Return the checkpoint at the end of each prefix, after computing those that are missing."""
        unfinished = self._add_nodes(prefixes)
        while unfinished:
            # A node that has not begun yet starts from its parent's checkpoint, once that is finished.
            starts = {
                prefix: self._nodes[prefix]
                if self._nodes[prefix].length
                else self._nodes.get(parent, _START)
                for prefix, parent in unfinished.items()
                if parent not in unfinished
            }
            batch, tokens = self._choose_batch(starts)
            checkpoints = [starts[prefix] for prefix in batch]
            token_ids = np.array([prefix[starts[prefix].length :][:tokens] for prefix in batch])
            inputs = (
                self._build_inputs(checkpoints, tokens) if checkpoints[0].length else {"use_cache": True}
            )
            output = run_forward(self._hf_model, token_ids, [], np.array([]), **inputs)
            lengths = [checkpoint.length + tokens for checkpoint in checkpoints]
            for prefix, checkpoint in zip(
                batch, self._split(output[self._cache_keyword], lengths), strict=True
            ):
                self._nodes[prefix] = checkpoint
                if checkpoint.length == len(prefix):
                    self._tensor_bytes += sum(tensor.nbytes for tensor in checkpoint.tensors)
                    del unfinished[prefix]
        return [self._nodes[prefix] for prefix in prefixes]

    def _compute_logits(self, rows: Sequence[Continuation]) -> Tensor:
        width = max(len(row.token_ids) for row in rows)
        # For a single token, layers update their state in place, which a backward pass does not allow.
        if torch.is_grad_enabled():
            width = max(width, 2)
        inputs = self._build_inputs(self._compute_checkpoints([row.prefix for row in rows]), width)
        # Nothing continues from this cache, and a backward pass needs the state that an update would overwrite.
        inputs[self._cache_keyword].update_recurrent_state = lambda states, *_, **__: states
        return compute_padded_logits(self._hf_model, rows, width, **inputs)

    def _build_cache(self, prefixes: Sequence[TokenIds]) -> DynamicCache:
        return preallocate(self._join(self._compute_checkpoints(prefixes)))
