"""Attention for a packed row, a block of tails at a time.

A tail sees only the cached start and itself. Over the whole row, attention would spend nearly all of its
time on pairs of tokens that the mask then discards.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_NAME = "harmbench_packed"


KeysAndValues = list[tuple[Tensor, Tensor]]


@dataclass
class Packing:
    """Serves one pass through the model. The tails' own keys and values are dropped unless `keeps` is set."""

    cached: KeysAndValues
    block_masks: list[Tensor]
    keeps: bool = False
    kept: KeysAndValues = field(default_factory=list)
    layer: int = 0


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any) -> tuple[Tensor, None]:
    packing: Packing = options.pop("packing")
    earlier = packing.cached[packing.layer] if packing.cached else (key[:, :, :0], value[:, :, :0])
    packing.layer += 1
    outputs, start = [], 0
    for mask in packing.block_masks:
        block = slice(start, start := start + mask.shape[2])
        keys, values = torch.cat([earlier[0], key[:, :, block]], 2), torch.cat([earlier[1], value[:, :, block]], 2)
        outputs.append(
            sdpa_attention_forward(module, query[:, :, block], keys, values, mask.to(query.device), **options)[0]
        )
    if packing.keeps:
        packing.kept.append((torch.cat([earlier[0], key], 2), torch.cat([earlier[1], value], 2)))
    return torch.cat(outputs, 1), None


AttentionInterface.register(_NAME, _attend)


def block_mask(starts: Sequence[int], lengths: Sequence[int], cached: int, like: Tensor) -> Tensor:
    """For some tails: each token sees the cache up to its tail's start, and its own tail up to itself."""
    owner = torch.arange(len(starts)).repeat_interleave(torch.tensor(lengths))
    sees_cached = torch.arange(cached) < torch.tensor(starts)[owner, None]
    hidden = ~torch.cat([sees_cached, (owner[:, None] == owner).tril()], dim=1)
    return torch.zeros_like(hidden, dtype=like.dtype).masked_fill_(hidden, -torch.inf)[None, None].to(like.device)


@contextmanager
def packed_attention(config: Any) -> Iterator[None]:
    """Within this, the model must be called with a `packing`."""
    usual = config._attn_implementation
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = usual
