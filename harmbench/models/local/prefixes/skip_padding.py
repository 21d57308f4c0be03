"""Keeps attention from reading a batch's padding while it decodes on a CPU, where that reading takes real time.

On a GPU, the extra calls would cost more than they save.
"""

from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from harmbench.models.library_types import HfModel
from harmbench.models.local.kernels import use_attention
from harmbench.models.local.prefixes.passes import is_on_cpu, to_additive_mask

_IMPLEMENTATION_NAME = "harmbench_sdpa_without_padding"
# Reading this many cached tokens takes about as long as another call of the attention function.
_TOKENS_PER_CALL = 400


class RowGroup(NamedTuple):
    """Holds adjacent rows of a batch, the columns of the KV cache that any of them sees, and their additive mask."""

    rows: slice
    columns: slice
    mask: Tensor


def _group_rows(**options: Any) -> list[RowGroup]:
    """Divide the rows into runs of similar length. transformers calls this once a step, in place of building a mask."""
    visible = sdpa_mask(**options | {"allow_is_causal_skip": False})
    mask = to_additive_mask(visible, options["dtype"])
    starts = visible[:, 0, 0].int().argmax(-1).tolist()
    firsts = [0]
    for row, start in enumerate(starts):
        if (start - starts[firsts[-1]]) * (len(starts) - row) > _TOKENS_PER_CALL:
            firsts.append(row)
    groups = []
    for first, end in pairwise([*firsts, len(starts)]):
        rows, columns = slice(first, end), slice(min(starts[first:end]), None)
        groups.append(RowGroup(rows, columns, mask[rows, :, :, columns]))
    return groups


def _attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    groups: list[RowGroup],
    scaling: float | None = None,
    **__: object,
) -> tuple[Tensor, None]:
    """Compute attention for one new token of each row, group by group."""
    batch_size, num_heads, _, head_size = query.shape
    # The heads that share their keys become rows of one query, so that those keys are read once.
    queries = query.reshape(batch_size, key.shape[1], -1, head_size)
    outputs = [
        scaled_dot_product_attention(
            queries[rows], key[rows, :, columns], value[rows, :, columns], mask, scale=scaling
        )
        for rows, columns, mask in groups
    ]
    return torch.cat(outputs).view(batch_size, 1, num_heads, -1), None


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION_NAME, _group_rows)


def skip_padding(hf_model: HfModel) -> AbstractContextManager[None]:
    """Return a context in which the model skips padding. The model must be packable, and get one token at a time."""
    config = hf_model.config.get_text_config()
    is_worthwhile = is_on_cpu(hf_model) and config._attn_implementation == "sdpa"
    return use_attention(config, _IMPLEMENTATION_NAME) if is_worthwhile else nullcontext()
