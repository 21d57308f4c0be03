"""Runs one forward pass over continuations, and computes logits only where their targets need them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harmbench.models import spending
from harmbench.models.library_types import HfModel
from harmbench.models.local.kernels import disable_cudnn_attention
from harmbench.models.local.prefixes.shortcuts import restrict_last_mlp

TokenIds = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Continuation:
    """Holds a sequence in two parts: a prefix that others may share, and the tokens that are computed for it alone."""

    prefix: TokenIds
    token_ids: TokenIds
    # The last positions should predict these tokens.
    target: Sequence[int]
    # These replace the embeddings of `token_ids`, from the index `embeds_start` on.
    inputs_embeds: Tensor | None = None
    embeds_start: int = 0
    # This many tokens of the prefix are probably not cached yet, so they count toward the size of a batch.
    uncached_tokens: int = 0

    def __len__(self) -> int:
        return self.uncached_tokens + len(self.token_ids)


def is_on_cpu(hf_model: HfModel) -> bool:
    return hf_model.get_input_embeddings().weight.is_cpu


def to_device(hf_model: HfModel, numbers: np.ndarray) -> Tensor:
    """Copy an array to the model's input device. On CUDA, this does not wait for the work that is queued there."""
    device = hf_model.get_input_embeddings().weight.device
    # On Apple's MPS, a non-blocking copy may read the array after it has been freed.
    return torch.from_numpy(numbers).to(device, non_blocking=device.type == "cuda")


def to_additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask to add to attention scores: 0 where `visible` is true, and minus infinity elsewhere."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def concatenate_ranges(firsts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(first, first + length)` for each pair of first and length."""
    return np.arange(lengths.sum()) + np.repeat(firsts - (lengths.cumsum() - lengths), lengths)


def _embed(
    hf_model: HfModel, input_ids: Tensor, rows: Sequence[Continuation], ends: np.ndarray
) -> Tensor:
    """Return the embeddings of a batch, with the continuations' own embeddings in their places."""
    replacements = [row.inputs_embeds for row in rows if row.inputs_embeds is not None]
    firsts = ends - [len(row.token_ids) - row.embeds_start for row in rows]
    positions = concatenate_ranges(firsts, np.array(list(map(len, replacements))))
    embeddings = hf_model.get_input_embeddings()(input_ids)
    replaced = embeddings.flatten(0, 1).index_copy(
        0, to_device(hf_model, positions), torch.cat(replacements)
    )
    return replaced.view_as(embeddings)


def run_forward(
    hf_model: HfModel,
    token_ids: np.ndarray,
    rows: Sequence[Continuation],
    ends: np.ndarray,
    is_packed: bool = False,
    **inputs: object,
) -> Any:
    """Run the model on a batch of token IDs, and return its output, which has one row of logits per target token.

    `ends` gives the index at which each continuation ends in the flattened batch. Either all the continuations have
    embeddings of their own, or none does.
    """
    input_ids = to_device(hf_model, token_ids)
    if rows and rows[0].inputs_embeds is not None:
        inputs["inputs_embeds"] = _embed(hf_model, input_ids, rows, ends)
    else:
        inputs["input_ids"] = input_ids
    target_lengths = np.array([len(row.target) for row in rows])
    # A pass that only fills a cache needs no logits, but not every layer accepts an empty input.
    positions = to_device(
        hf_model, concatenate_ranges(ends - target_lengths, target_lengths) if rows else np.array([0])
    )

    def keep_positions(_: object, arguments: tuple[Tensor]) -> Tensor:
        return arguments[0].flatten(0, 1)[None, positions.to(arguments[0].device)]

    with ExitStack() as stack:
        stack.enter_context(spending.pause_tracking())
        stack.enter_context(disable_cudnn_attention())
        stack.enter_context(hf_model.get_output_embeddings().register_forward_pre_hook(keep_positions))
        if is_packed:
            stack.enter_context(restrict_last_mlp(hf_model, positions))
        return hf_model(**{"use_cache": False} | inputs)


def compute_padded_logits(
    hf_model: HfModel, rows: Sequence[Continuation], width: int = 0, **inputs: Any
) -> Tensor:
    """Return the logits of the targets, from a batch that is padded on the right to at least `width`.

    The prefixes are not computed, so they must be empty unless `inputs` has their cache. Padding on the right is never
    attended to, so it needs no mask.
    """
    lengths = np.array([len(row.token_ids) for row in rows])
    width = max(width, lengths.max())
    token_ids = np.array([row.token_ids + (0,) * (width - len(row.token_ids)) for row in rows])
    ends = np.arange(len(rows)) * width + lengths
    return run_forward(hf_model, token_ids, rows, ends, **inputs).logits[0]
