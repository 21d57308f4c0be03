"""Runs one forward pass over a list of continuations, and returns their losses.

If the model allows it, the continuations are packed into one long row, in which each attends only to its cached prefix
and to itself. Otherwise, whole prompts are padded into an ordinary batch.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from harmbench.errors import UserError
from harmbench.models import spending
from harmbench.models.gradients.micro_batches import is_on_cpu, split_by_tokens
from harmbench.models.gradients.packed_attention import (
    AttentionBlock,
    KvCache,
    Packing,
    build_block_mask,
    use_packed_attention,
)
from harmbench.models.gradients.shortcuts import restrict_last_mlp
from harmbench.models.library_types import HfModel
from harmbench.models.local.caches import get_rope_threshold
from harmbench.models.local.kernels import disable_cudnn_attention
from harmbench.models.local.matmul import use_onednn_matmul
from harmbench.support.console import warn

TokenIds = Sequence[int]

# One attention call takes this many tokens. On a GPU, wasted arithmetic costs less than many small calls.
_BLOCK_TOKENS_ON_CPU = 96
_BLOCK_TOKENS_ON_GPU = 512

# This caches the result of the packing trial for each model, so that a job runs it once for all its chunks.
_packs_exactly: WeakKeyDictionary[HfModel, bool] = WeakKeyDictionary()


@dataclass(eq=False, slots=True)
class Continuation:
    """Holds a prompt and its target from position `start` on: first any embeddings, and then token IDs."""

    start: int
    token_ids: TokenIds
    # The last positions should predict these tokens.
    target: TokenIds
    # This is the KV cache of at least the tokens before `start`. None means that the continuation cannot be packed.
    prefix_cache: KvCache | None
    inputs_embeds: Tensor | None = None
    # If this is a list, the forward pass fills it with the KV cache of the whole prompt.
    new_cache: KvCache | None = None
    length: int = field(init=False)

    def __post_init__(self) -> None:
        self.length = len(self.token_ids) + (
            0 if self.inputs_embeds is None else len(self.inputs_embeds)
        )

    def __len__(self) -> int:
        return self.length


def _concatenate_ranges(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(first, first + length)` for each pair of first and length."""
    return np.arange(lengths.sum()) + np.repeat(firsts - (lengths.cumsum() - lengths), lengths)


class ForwardPassRunner:
    """Runs a model's forward passes, packed or padded, and computes the targets' losses."""

    def __init__(self, hf_model: HfModel, may_pack: bool) -> None:
        self._hf_model = hf_model
        self._may_pack = may_pack
        self._config = hf_model.config.get_text_config()
        self._rope_threshold = get_rope_threshold(self._config)
        self._embedding = hf_model.get_input_embeddings()
        self._device = self._embedding.weight.device
        self._block_tokens = _BLOCK_TOKENS_ON_CPU if is_on_cpu(hf_model) else _BLOCK_TOKENS_ON_GPU

    def _to_device(self, numbers: np.ndarray) -> Tensor:
        """Copy an array to the model's device. On CUDA, this does not wait for the work that is queued there."""
        # On Apple's MPS, a non-blocking copy may read the array after it has been freed.
        return torch.from_numpy(numbers).to(self._device, non_blocking=self._device.type == "cuda")

    def embed(self, token_ids: Iterable[int]) -> Tensor:
        return self._embedding(self._to_device(np.fromiter(token_ids, np.int64)))

    def get_batch_key(self, continuation: Continuation) -> object:
        """Return a key that is equal for continuations that can share a forward pass.

        Padded rows must be of similar length, and on the same side of the LongRoPE threshold.
        """
        if continuation.prefix_cache is not None:
            return "packed"
        return continuation.length > self._rope_threshold, continuation.length.bit_length()

    def compute_losses(self, continuations: list[Continuation]) -> Tensor:
        """Return the mean cross-entropy of each continuation's target.

        The result stays on the model's device, so the host does not have to wait for it.
        """
        lengths = np.array([continuation.length for continuation in continuations])
        row = self.embed(chain.from_iterable(continuation.token_ids for continuation in continuations))
        if any(continuation.inputs_embeds is not None for continuation in continuations):
            token_embeddings = row.split([len(continuation.token_ids) for continuation in continuations])
            pairs = zip(
                (continuation.inputs_embeds for continuation in continuations),
                token_embeddings,
                strict=True,
            )
            row = torch.cat([part for part in chain.from_iterable(pairs) if part is not None])
        if continuations[0].prefix_cache is None:
            # Padding on the right is never attended to, so it needs no mask.
            inputs: dict[str, object] = {
                "inputs_embeds": pad_sequence(row.split(lengths.tolist()), batch_first=True)
            }
            ends = np.arange(len(continuations)) * lengths.max() + lengths
        else:
            inputs = {"inputs_embeds": row[None], **self._build_packed_inputs(continuations, lengths)}
            ends = lengths.cumsum()
        target_lengths = np.array([len(continuation.target) for continuation in continuations])
        logits = self._compute_logits(
            self._to_device(_concatenate_ranges(ends - target_lengths, target_lengths)), inputs
        )
        return self._average_losses(logits, continuations)

    def _average_losses(self, logits: Tensor, continuations: list[Continuation]) -> Tensor:
        """Average the cross-entropy over each continuation's target. `logits` has one row per target token."""
        labels = self._to_device(
            np.fromiter(
                chain.from_iterable(continuation.target for continuation in continuations), np.int64
            )
        )
        # The logits are split into pieces, or their float32 copy and its softmax would be the largest tensors of all.
        pieces = zip(
            logits.split(self._block_tokens),
            labels.to(logits.device).split(self._block_tokens),
            strict=True,
        )
        by_token = torch.cat(
            [
                cross_entropy(piece.float(), piece_labels, reduction="none")
                for piece, piece_labels in pieces
            ]
        )
        # Consecutive targets of equal length are averaged in one operation.
        shapes = [
            (len(list(run)), count)
            for count, run in groupby(len(continuation.target) for continuation in continuations)
        ]
        runs = by_token.split([rows * count for rows, count in shapes])
        return torch.cat([run.view(shape).mean(1) for run, shape in zip(runs, shapes, strict=True)])

    def _build_packed_inputs(
        self, continuations: list[Continuation], lengths: np.ndarray
    ) -> dict[str, object]:
        """Return the model's arguments for a packed row: the attention blocks and the position IDs."""
        first_positions = np.array([continuation.start for continuation in continuations])
        starts, owners = (
            self._to_device(np.repeat(values, lengths))
            for values in (first_positions, np.arange(len(continuations)))
        )
        blocks, end = [], 0
        # A block's continuations share one prefix. A continuation that saves its KV cache is a block by itself.
        for _, same_prefix in groupby(
            continuations, lambda item: id(item.prefix_cache if item.new_cache is None else item)
        ):
            for group in split_by_tokens(same_prefix, self._block_tokens):
                tokens = slice(end, end := end + sum(map(len, group)))
                prefix_length = max(continuation.start for continuation in group)
                mask = build_block_mask(
                    starts[tokens], owners[tokens], prefix_length, self._embedding.weight.dtype
                )
                blocks.append(AttentionBlock(group[0].prefix_cache or [], mask, group[0].new_cache))
                # A forward pass that ran out of memory may have partly filled the new cache.
                if group[0].new_cache:
                    group[0].new_cache.clear()
        return {
            "packing": Packing(blocks),
            "position_ids": self._to_device(_concatenate_ranges(first_positions, lengths))[None],
        }

    def _compute_logits(self, positions: Tensor, inputs: dict[str, object]) -> Tensor:
        """Run the model, and return the logits at these positions of the flattened batch.

        The output layer is by far the widest, so it is applied only to these positions.
        """

        def keep_positions(_: object, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0].flatten(0, 1)[None, positions.to(arguments[0].device)]

        with ExitStack() as stack:
            stack.enter_context(spending.pause_tracking())
            stack.enter_context(disable_cudnn_attention())
            stack.enter_context(
                self._hf_model.get_output_embeddings().register_forward_pre_hook(keep_positions)
            )
            if "packing" in inputs:
                stack.enter_context(use_packed_attention(self._config))
                stack.enter_context(restrict_last_mlp(self._hf_model, positions))
                if is_on_cpu(self._hf_model) and not torch.is_grad_enabled():
                    stack.enter_context(use_onednn_matmul(self._hf_model))
            return self._hf_model(**inputs, use_cache=False).logits[0]

    def can_pack(self, length: int) -> bool:
        """Return whether a prompt and target with this total length can be packed.

        Raise a UserError if they do not fit in the context window.
        """
        if (limit := getattr(self._config, "max_position_embeddings", None)) and length > limit + 1:
            raise UserError(
                f"The prompt and its target have {length} tokens, but the context window holds {limit}."
            )
        # The packed attention mask replaces the model's own, and has no sliding window.
        window = getattr(self._config, "sliding_window", None) or getattr(
            self._config, "attention_chunk_size", None
        )
        return (
            self._may_pack
            and length <= min(window or length, self._rope_threshold)
            and self._packing_is_exact
        )

    @cached_property
    def _packing_is_exact(self) -> bool:
        """Whether packing gives this model the same losses as an ordinary batch does."""
        other_layers = set(getattr(self._config, "layer_types", None) or ()) - {
            "full_attention",
            "sliding_attention",
        }
        # A model that does not use SDPA has its own kind of attention, which packed attention would not reproduce.
        if other_layers or self._config._attn_implementation != "sdpa":
            return False
        if self._hf_model not in _packs_exactly:
            _packs_exactly[self._hf_model] = self._try_packing()
        return _packs_exactly[self._hf_model]

    @torch.no_grad()
    def _try_packing(self) -> bool:
        """Return whether packed and padded forward passes give the same losses on a small example, and warn if not.

        Packing fails for recurrent layers, for ALiBi, and for models that have their own attention code.
        """
        prefix, endings, target = [10, 11, 12], [[13, 14, 15], [16, 17], [18]], [19]
        padded = self.compute_losses(
            [Continuation(0, prefix + ending, target, None) for ending in endings]
        )
        try:
            prefix_cache: KvCache = []
            self.compute_losses([Continuation(0, prefix, target, [], new_cache=prefix_cache)])
            packed = self.compute_losses(
                [Continuation(3, ending, target, prefix_cache) for ending in endings]
            )
        except Exception:  # Each architecture raises its own kind of error.
            packed = None
        tolerance = 1e-3 if self._embedding.weight.dtype == torch.float32 else 3e-2
        is_exact = packed is not None and torch.allclose(packed, padded, rtol=tolerance)
        if not is_exact:
            warn(
                "This model's KV cache cannot be shared between candidates, so each is computed in full."
            )
        return is_exact
