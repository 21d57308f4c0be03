"""Computes attention for a packed row, which holds pieces of many sequences, one block of pieces at a time.

A piece attends only to the stored tokens that precede it in its own sequence, and to itself. Attention over the whole
row would spend nearly all of its time on pairs of tokens that the mask then discards.

The model still supplies its own attention function and its own rule for which positions a layer sees. So sliding
windows, attention sinks and soft capping work as they do in an ordinary pass.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from harmbench.models.library_types import HfConfig, HfModel
from harmbench.models.local.kernels import use_attention
from harmbench.models.local.prefixes.passes import (
    TokenIds,
    concatenate_ranges,
    to_additive_mask,
    to_device,
)

_IMPLEMENTATION_NAME = "harmbench_packed"
_MIN_SPARE_SLOTS = 256

# Given a batch index, a head index, query positions and key positions, this says which keys each query sees.
MaskFunction = Callable[[Any, Any, Tensor, Tensor], Tensor]


class Piece(NamedTuple):
    """Holds consecutive tokens of a sequence, and the slots of the `KvStore` that hold all the tokens before them."""

    context: np.ndarray
    token_ids: TokenIds


class KvStore:
    """Stores each layer's keys and values, with one slot for each token.

    A tensor's dimensions are slot, head and feature. A run of slots is then contiguous, and so is quick to copy.
    """

    def __init__(self) -> None:
        self.layers: list[list[Tensor]] = []
        # This many slots have been handed out. Some of them may not have been written yet.
        self.num_slots = 0

    def write(self, layer: int, first_slot: int, new_states: Sequence[Tensor]) -> None:
        """Write keys and values to consecutive slots, and enlarge the layer's tensors if they are too small."""
        if layer == len(self.layers):
            self.layers.append([states[:0] for states in new_states])
        for index, states in enumerate(new_states):
            stored = self.layers[layer][index]
            if len(stored) < self.num_slots:
                size = self.num_slots + max(self.num_slots // 4, _MIN_SPARE_SLOTS)
                larger = states.new_empty(size, *states.shape[1:])
                larger[:first_slot] = stored[:first_slot]
                stored = self.layers[layer][index] = larger
            stored[first_slot : first_slot + len(states)] = states

    def gather(self, layer: int, slots: Tensor) -> list[Tensor]:
        """Return a layer's keys and values in the layout of a KV cache, with a row for each row of `slots`."""
        batches = []
        for stored in self.layers[layer]:
            _, heads, width = stored.shape
            indices = (
                heads * slots.to(stored.device)[:, None]
                + torch.arange(heads, device=stored.device)[:, None]
            )
            batches.append(torch.nn.functional.embedding(indices, stored.view(-1, width)))
        return batches


class AttentionBlock:
    """Describes adjacent pieces that are handled in one attention call.

    The call's keys are the stored tokens that any of the pieces sees, followed by the pieces' own tokens.
    """

    def __init__(self, hf_model: HfModel, pieces: Sequence[Piece]) -> None:
        # Many pieces have the very same context, which is examined once.
        contexts = {id(piece.context): piece.context for piece in pieces}
        context_lengths = np.array(list(map(len, contexts.values())))
        slots, columns = np.unique(np.concatenate(list(contexts.values())), return_inverse=True)
        in_context = np.zeros((len(contexts), len(slots)), bool)
        in_context[np.repeat(np.arange(len(contexts)), context_lengths), columns] = True
        slot_positions = np.empty_like(slots)
        slot_positions[columns] = concatenate_ranges(0, context_lengths)
        context_indices = [list(contexts).index(id(piece.context)) for piece in pieces]
        in_context, context_lengths = in_context[context_indices], context_lengths[context_indices]
        lengths = np.array([len(piece.token_ids) for piece in pieces])
        owners = np.repeat(np.arange(len(pieces)), lengths)

        self.num_stored = len(slots)
        # Slices need no copy, and the slots form few runs, since those of a piece are handed out together.
        runs = np.split(slots, np.flatnonzero(np.diff(slots) > 1) + 1)
        self.slot_ranges = [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
        key_positions = np.concatenate([slot_positions, concatenate_ranges(context_lengths, lengths)])
        self._key_positions = to_device(hf_model, key_positions)
        self.positions = self._key_positions[len(slots) :]
        in_sequence = np.hstack([in_context, np.arange(len(pieces))[:, None] == owners])
        self._in_sequence = to_device(hf_model, in_sequence)[to_device(hf_model, owners)]
        self._masks: dict[MaskFunction, Tensor] = {}

    def build_mask(self, mask_function: MaskFunction, dtype: torch.dtype) -> Tensor:
        """Return an additive mask in which a token sees those tokens of its own sequence that the layer allows."""
        if mask_function not in self._masks:
            allowed = mask_function(0, 0, self.positions[:, None], self._key_positions[None])
            self._masks[mask_function] = to_additive_mask(allowed & self._in_sequence, dtype)[None, None]
        return self._masks[mask_function]


@dataclass
class Packing:
    """Describes a packed row, and counts the layers that have run. It is good for one forward pass only."""

    blocks: list[AttentionBlock]
    store: KvStore
    # The row begins with tokens that are saved in these slots. Later pieces of the same row may attend to them.
    new_slots: range
    uses_sdpa: bool
    layer: int = 0


# Not every architecture passes its keyword arguments on to the attention function.
_current_packing: ContextVar[Packing] = ContextVar("packing")


def _attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_function: MaskFunction,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute one layer's attention block by block. This is registered with transformers' `AttentionInterface`."""
    packing = _current_packing.get()
    new_states = [states[0].transpose(0, 1).contiguous() for states in (key, value)]
    if packing.new_slots:
        to_store = [states[: len(packing.new_slots)] for states in new_states]
        packing.store.write(packing.layer, packing.new_slots.start, to_store)
    attend = sdpa_attention_forward
    if not packing.uses_sdpa:
        attend = sys.modules[type(module).__module__].eager_attention_forward
    lengths = [len(block.positions) for block in packing.blocks]
    by_block = zip(
        packing.blocks,
        query.split(lengths, 2),
        *(states.split(lengths) for states in new_states),
        strict=True,
    )
    outputs = []
    for block, queries, *own_states in by_block:
        keys, values = (
            torch.cat([*(stored[slots] for slots in block.slot_ranges), own]).transpose(0, 1)[None]
            for stored, own in zip(packing.store.layers[packing.layer], own_states, strict=True)
        )
        mask = block.build_mask(mask_function, query.dtype).to(query.device)
        outputs.append(attend(module, queries, keys, values, mask, **options)[0])
    packing.layer += 1
    return torch.cat(outputs, 1), None


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)
# In place of a mask, each layer receives the function from which the model would have built it.
AttentionMaskInterface.register(_IMPLEMENTATION_NAME, lambda *, mask_function, **_: mask_function)


@contextmanager
def use_packed_attention(config: HfConfig, packing: Packing) -> Iterator[None]:
    """Make the model's next forward pass, within this context, treat its input as this packed row."""
    token = _current_packing.set(packing)
    try:
        with use_attention(config, _IMPLEMENTATION_NAME):
            yield
    finally:
        _current_packing.reset(token)
