"""Implements the prefix tree for models whose layers mix tokens only through attention."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from harmbench.models.local.caches import SPARE_TOKENS, PreallocatedLayer, preallocate
from harmbench.models.local.prefixes.packed_attention import (
    AttentionBlock,
    KvStore,
    Packing,
    Piece,
    use_packed_attention,
)
from harmbench.models.local.prefixes.passes import (
    Continuation,
    TokenIds,
    is_on_cpu,
    run_forward,
    to_device,
)
from harmbench.models.local.prefixes.skip_padding import skip_padding
from harmbench.models.local.prefixes.tree import PrefixTree, count_shared_tokens

# One attention call takes this many tokens. On a GPU, wasted arithmetic costs less than many small calls.
_BLOCK_TOKENS_ON_CPU = 96
_BLOCK_TOKENS_ON_GPU = 512
_NO_SLOTS = np.zeros(0, np.int64)


class PackedTree(PrefixTree[np.ndarray]):
    """Stores the keys and values of each distinct token once. A node lists the slots that hold its prefix."""

    branches_anywhere = True

    @contextmanager
    def decoding(self) -> Iterator[None]:
        with super().decoding(), skip_padding(self._hf_model):
            yield

    def clear(self) -> None:
        super().clear()
        self._store = KvStore()

    def _count_tensor_bytes(self) -> int:
        return sum(states.nbytes for states in chain(*self._store.layers))

    @property
    def _block_tokens(self) -> int:
        return _BLOCK_TOKENS_ON_CPU if is_on_cpu(self._hf_model) else _BLOCK_TOKENS_ON_GPU

    def _find_stored_slots(self, prefix: TokenIds) -> np.ndarray:
        """Return the slots of the longest start of `prefix` that is in the tree."""
        index = bisect.bisect_left(self._sorted_prefixes, prefix)
        neighbors = self._sorted_prefixes[max(0, index - 1) : index + 1]
        shared = (self._nodes[other][: count_shared_tokens(other, prefix)] for other in neighbors)
        return max(shared, key=len, default=_NO_SLOTS)

    def _add_prefixes(
        self, prefixes: Iterable[TokenIds]
    ) -> tuple[dict[TokenIds, np.ndarray], list[Piece]]:
        """Put the prefixes into the tree, and return the slots of each.

        Their new tokens are computed in full passes. The pieces that are left over are returned too, and the caller
        must run them next.
        """
        slots_by_prefix, pieces, block_tokens = {}, [], self._block_tokens
        self._first_unwritten_slot = self._store.num_slots
        # In this order, a sequence comes before its own prefixes, which then need no nodes.
        for prefix in sorted(set(prefixes), reverse=True):
            slots = self._find_stored_slots(prefix)
            if (num_stored := len(slots)) < len(prefix):
                slots = np.concatenate(
                    [slots, self._store.num_slots + np.arange(len(prefix) - num_stored)]
                )
                self._store.num_slots += len(prefix) - num_stored
                self._insert(prefix, slots)
                pieces += [
                    Piece(slots[:start], prefix[start : start + block_tokens])
                    for start in range(num_stored, len(prefix), block_tokens)
                ]
            slots_by_prefix[prefix] = slots
        waiting: list[Piece] = []
        waiting_tokens = 0
        for piece in pieces:
            if waiting_tokens >= self._tokens_per_pass:
                self._store_pieces(waiting)
                waiting, waiting_tokens = [], 0
            waiting.append(piece)
            waiting_tokens += len(piece.token_ids)
        return slots_by_prefix, waiting

    @torch.no_grad()
    def _store_pieces(self, pieces: list[Piece]) -> None:
        if pieces:
            self._run(pieces, [], [])

    def _split_into_blocks(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        """Yield the pieces in groups, each of which gets one attention call.

        A group ends when it has too many tokens, or when its pieces have so little context in common that the mask
        would discard too much of the work.
        """
        block, tokens, unshared, limit = pieces[:1], len(pieces[0].token_ids), 0, self._block_tokens
        for piece in pieces[1:]:
            previous = block[-1].context[: len(piece.context)]
            unshared += len(piece.context) - int(
                np.count_nonzero(previous == piece.context[: len(previous)])
            )
            tokens += len(piece.token_ids)
            if tokens > limit or tokens * unshared > limit**2 / 4:
                yield block
                block, tokens, unshared = [], len(piece.token_ids), 0
            block.append(piece)
        yield block

    def _run(self, to_store: list[Piece], endings: list[Piece], rows: Sequence[Continuation]) -> Tensor:
        """Run one pass over new pieces of prefixes and the continuations' tokens, and return the targets' logits."""
        pieces = to_store + endings
        token_ids = np.fromiter(chain.from_iterable(piece.token_ids for piece in pieces), np.int64)
        ends = np.cumsum([len(piece.token_ids) for piece in pieces])[len(to_store) :]
        first_slot = self._first_unwritten_slot
        self._first_unwritten_slot += sum(len(piece.token_ids) for piece in to_store)
        config = self._hf_model.config.get_text_config()
        blocks = [AttentionBlock(self._hf_model, block) for block in self._split_into_blocks(pieces)]
        new_slots = range(first_slot, self._first_unwritten_slot)
        packing = Packing(blocks, self._store, new_slots, config._attn_implementation == "sdpa")
        position_ids = torch.cat([block.positions for block in blocks])[None]
        # Without a mask, transformers would work out from the positions where it thinks that sequences begin.
        inputs = {"position_ids": position_ids, "attention_mask": torch.ones_like(position_ids)}
        with use_packed_attention(config, packing):
            output = run_forward(self._hf_model, token_ids[None], rows, ends, is_packed=True, **inputs)
        return output.logits[0]

    def _compute_logits(self, rows: Sequence[Continuation]) -> Tensor:
        slots, pieces = self._add_prefixes(row.prefix for row in rows)
        # Prefixes need no gradient, so they stay out of a pass that records one.
        if torch.is_grad_enabled():
            self._store_pieces(pieces)
            pieces = []
        return self._run(pieces, [Piece(slots[row.prefix], row.token_ids) for row in rows], rows)

    def _build_cache(self, prefixes: Sequence[TokenIds]) -> DynamicCache:
        slots, pieces = self._add_prefixes(prefixes)
        self._store_pieces(pieces)
        # The attention mask hides the padding, and decoding overwrites the spare columns on the right. So both can
        # hold any token's keys and values.
        width = max(map(len, prefixes))
        padded = [
            np.pad(slots[prefix], (width - len(prefix), SPARE_TOKENS), "edge") for prefix in prefixes
        ]
        indices = to_device(self._hf_model, np.stack(padded))
        cache = preallocate(DynamicCache(config=self._hf_model.config))
        is_last_use = self._is_too_large()
        # Layers that reuse an earlier layer's keys and values come last, and store nothing in the cache.
        layers = [layer for layer in cache.layers if isinstance(layer, DynamicLayer)]
        for index, layer in enumerate(layers):
            keys, values = self._store.gather(index, indices)
            # A tree that is about to be emptied makes room for the cache, layer by layer.
            if is_last_use:
                self._store.layers[index].clear()
            if isinstance(layer, PreallocatedLayer):
                layer.adopt(keys, values, width)
            else:
                layer.update(keys[:, :, :width], values[:, :, :width])
        if is_last_use:
            self.clear()
        return cache
