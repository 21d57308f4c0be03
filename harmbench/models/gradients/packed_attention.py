"""Attention for a packed row, a block of tails at a time.

A tail sees only its cached start and itself. Over the whole row, attention would spend nearly all of its
time on pairs of tokens that the mask then discards.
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

_NAME = "harmbench_packed"

# For each layer.
KeysAndValues = list[tuple[Tensor, Tensor]]


@dataclass
class Block:
    """Neighboring tails that have the same cached start."""

    cached: KeysAndValues
    # A column for each cached token that any of them sees, and then for each of their own.
    mask: Tensor
    # If it is a list, it gets the keys and values of those columns.
    kept: KeysAndValues | None = None


@dataclass
class Packing:
    """Serves one pass through the model."""

    blocks: list[Block]
    layer: int = 0


def _attend(
    module: Module, query: Tensor, key: Tensor, value: Tensor, _: object, **options: Any
) -> tuple[Tensor, None]:
    packing: Packing = options.pop("packing")
    lengths = [block.mask.shape[2] for block in packing.blocks]
    by_block = zip(
        packing.blocks, *(whole.split(lengths, 2) for whole in (query, key, value)), strict=True
    )
    outputs = []
    for block, queries, keys, values in by_block:
        if seen := block.mask.shape[3] - block.mask.shape[2]:
            cached_keys, cached_values = block.cached[packing.layer]
            keys = torch.cat([cached_keys.narrow(2, 0, seen), keys], 2)
            values = torch.cat([cached_values.narrow(2, 0, seen), values], 2)
        if block.kept is not None:
            block.kept.append((keys.detach(), values.detach()))
        outputs.append(
            sdpa_attention_forward(
                module, queries, keys, values, block.mask.to(query.device), **options
            )[0]
        )
    packing.layer += 1
    return torch.cat(outputs, 1), None


AttentionInterface.register(_NAME, _attend)


def block_mask(starts: Tensor, owners: Tensor, cached: int, dtype: torch.dtype) -> Tensor:
    """Each token sees the cache up to its tail's start, and its own tail up to itself.

    `starts` and `owners` give each token's tail. They are on the model's device, and so the mask is made there.
    """
    sees_cached = torch.arange(cached, device=starts.device) < starts[:, None]
    hidden = ~torch.cat([sees_cached, (owners[:, None] == owners).tril()], dim=1)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[None, None]


@contextmanager
def packed_attention(config: HfConfig) -> Iterator[None]:
    """Within this, the model must be called with a `packing`."""
    usual = config._attn_implementation
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = usual
