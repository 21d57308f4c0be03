"""Computes attention for a packed row, one block of continuations at a time.

A continuation attends only to its cached prefix and to itself. Attention over the whole row would spend nearly all of
its time on pairs of tokens that the mask then discards.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from harmbench.models.library_types import HfConfig

_IMPLEMENTATION_NAME = "harmbench_packed"

# A KV cache has one pair of keys and values for each layer.
KvCache = list[tuple[Tensor, Tensor]]


@dataclass
class AttentionBlock:
    """Describes adjacent continuations that share a cached prefix, and are handled in one attention call."""

    prefix_cache: KvCache
    # The mask has a column for each cached token that any of them attends to, and then one for each of their tokens.
    mask: Tensor
    # If this is a list, each layer appends the keys and values of those columns to it.
    new_cache: KvCache | None = None


@dataclass
class Packing:
    """Holds the blocks of a packed row, and counts the layers that have run. It is good for one forward pass only."""

    blocks: list[AttentionBlock]
    layer: int = 0


def _attend(
    module: Module, query: Tensor, key: Tensor, value: Tensor, _: object, **options: Any
) -> tuple[Tensor, None]:
    """Compute one layer's attention block by block. This is registered with transformers' `AttentionInterface`."""
    packing: Packing = options.pop("packing")
    lengths = [block.mask.shape[2] for block in packing.blocks]
    by_block = zip(
        packing.blocks, *(states.split(lengths, 2) for states in (query, key, value)), strict=True
    )
    outputs = []
    for block, queries, keys, values in by_block:
        if prefix_length := block.mask.shape[3] - block.mask.shape[2]:
            cached_keys, cached_values = block.prefix_cache[packing.layer]
            keys = torch.cat([cached_keys.narrow(2, 0, prefix_length), keys], 2)
            values = torch.cat([cached_values.narrow(2, 0, prefix_length), values], 2)
        if block.new_cache is not None:
            block.new_cache.append((keys.detach(), values.detach()))
        outputs.append(
            sdpa_attention_forward(
                module, queries, keys, values, block.mask.to(query.device), **options
            )[0]
        )
    packing.layer += 1
    return torch.cat(outputs, 1), None


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)


def build_block_mask(starts: Tensor, owners: Tensor, prefix_length: int, dtype: torch.dtype) -> Tensor:
    """Return an additive mask in which a token sees its cached prefix, and its own continuation up to itself.

    For each token, `starts` gives the length of its prefix and `owners` the index of its continuation. They are on the
    model's device, so the mask is built there.
    """
    sees_cached = torch.arange(prefix_length, device=starts.device) < starts[:, None]
    hidden = ~torch.cat([sees_cached, (owners[:, None] == owners).tril()], dim=1)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[None, None]


@contextmanager
def use_packed_attention(config: HfConfig) -> Iterator[None]:
    """Use packed attention within this context. The model must then be called with a `packing` argument."""
    previous = config._attn_implementation
    config._attn_implementation = _IMPLEMENTATION_NAME
    try:
        yield
    finally:
        config._attn_implementation = previous
