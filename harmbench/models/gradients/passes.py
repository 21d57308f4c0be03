"""One pass through a model, which gives the losses of some tails.

Where it can, it packs them into one long row, in which each sees its own cached start and itself.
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
from harmbench.models.gradients.micro_batches import groups, is_on_cpu
from harmbench.models.gradients.packed_attention import (
    Block,
    KeysAndValues,
    Packing,
    block_mask,
    packed_attention,
)
from harmbench.models.gradients.shortcuts import last_layer_only_at
from harmbench.models.library_types import HfModel
from harmbench.models.local.caches import rope_switch
from harmbench.models.local.kernels import without_cudnn_attention
from harmbench.models.local.matmul import faster_matmul
from harmbench.support.console import warn

TokenIds = Sequence[int]

# Tokens in one call of attention. A GPU prefers wasted arithmetic to many small calls.
_BLOCK_TOKENS_ON_CPU = 96
_BLOCK_TOKENS_ON_GPU = 512

# By network, so that a job tries it once for all its chunks.
_packs_exactly: WeakKeyDictionary[HfModel, bool] = WeakKeyDictionary()


@dataclass(eq=False, slots=True)
class Tail:
    """A prompt and its target from position `start` on: any soft embeddings, then tokens."""

    start: int
    token_ids: TokenIds
    # What its last positions should predict.
    target: TokenIds
    # Of the tokens before `start`, and perhaps more. None if it cannot be packed.
    cached: KeysAndValues | None
    soft: Tensor | None = None
    # If it is a list, the pass puts there the keys and values of the whole prompt.
    kept: KeysAndValues | None = None
    length: int = field(init=False)

    def __post_init__(self) -> None:
        self.length = len(self.token_ids) + (0 if self.soft is None else len(self.soft))

    def __len__(self) -> int:
        return self.length


def _counting_up(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each of `firsts`, so many numbers from it on."""
    return np.arange(lengths.sum()) + np.repeat(firsts - (lengths.cumsum() - lengths), lengths)


class Passes:
    def __init__(self, hf_model: HfModel, may_pack: bool) -> None:
        self._hf_model = hf_model
        self._may_pack = may_pack
        self._config = hf_model.config.get_text_config()
        self._rope_switch = rope_switch(self._config)
        self._embedding = hf_model.get_input_embeddings()
        self._device = self._embedding.weight.device
        self._block_tokens = _BLOCK_TOKENS_ON_CPU if is_on_cpu(hf_model) else _BLOCK_TOKENS_ON_GPU

    def _sent(self, numbers: np.ndarray) -> Tensor:
        """Copy an array to the model's device. On CUDA, this does not wait for the work that is queued there."""
        # On Apple's MPS, a copy that does not wait may read the array after it has been freed.
        return torch.from_numpy(numbers).to(self._device, non_blocking=self._device.type == "cuda")

    def embedded(self, token_ids: Iterable[int]) -> Tensor:
        return self._embedding(self._sent(np.fromiter(token_ids, np.int64)))

    def kind_of(self, tail: Tail) -> object:
        """Tails of one kind can share a pass. Those that are padded should be of about one length."""
        return (
            "packed"
            if tail.cached is not None
            else (tail.length > self._rope_switch, tail.length.bit_length())
        )

    def losses(self, tails: list[Tail]) -> Tensor:
        """The mean cross-entropy of each one's target. It stays on the device, so the host need not wait for it."""
        lengths = np.array([tail.length for tail in tails])
        row = self.embedded(chain.from_iterable(tail.token_ids for tail in tails))
        if any(tail.soft is not None for tail in tails):
            hard = row.split([len(tail.token_ids) for tail in tails])
            pairs = zip((tail.soft for tail in tails), hard, strict=True)
            row = torch.cat([part for part in chain.from_iterable(pairs) if part is not None])
        if tails[0].cached is None:
            # Padding on the right is never attended to, so it needs no mask.
            inputs: dict[str, object] = {
                "inputs_embeds": pad_sequence(row.split(lengths.tolist()), batch_first=True)
            }
            ends = np.arange(len(tails)) * lengths.max() + lengths
        else:
            inputs = {"inputs_embeds": row[None], **self._packing(tails, lengths)}
            ends = lengths.cumsum()
        counts = np.array([len(tail.target) for tail in tails])
        logits = self._logits_at(self._sent(_counting_up(ends - counts, counts)), inputs)
        return self._mean_losses(logits, tails)

    def _mean_losses(self, logits: Tensor, tails: list[Tail]) -> Tensor:
        labels = self._sent(np.fromiter(chain.from_iterable(tail.target for tail in tails), np.int64))
        # A few rows at a time, or the float32 copy and its softmax would be the largest tensors of the pass.
        pieces = zip(
            logits.split(self._block_tokens),
            labels.to(logits.device).split(self._block_tokens),
            strict=True,
        )
        by_token = torch.cat(
            [cross_entropy(piece.float(), own, reduction="none") for piece, own in pieces]
        )
        shapes = [(len(list(run)), count) for count, run in groupby(len(tail.target) for tail in tails)]
        runs = by_token.split([rows * count for rows, count in shapes])
        return torch.cat([run.view(shape).mean(1) for run, shape in zip(runs, shapes, strict=True)])

    def _packing(self, tails: list[Tail], lengths: np.ndarray) -> dict[str, object]:
        firsts = np.array([tail.start for tail in tails])
        starts, owners = (
            self._sent(np.repeat(each, lengths)) for each in (firsts, np.arange(len(tails)))
        )
        blocks, end = [], 0
        # One that keeps its keys and values is a block by itself.
        for _, alike in groupby(tails, lambda tail: id(tail.cached if tail.kept is None else tail)):
            for own in groups(alike, self._block_tokens):
                tokens = slice(end, end := end + sum(map(len, own)))
                seen = max(tail.start for tail in own)
                mask = block_mask(starts[tokens], owners[tokens], seen, self._embedding.weight.dtype)
                blocks.append(Block(own[0].cached or [], mask, own[0].kept))
                if own[0].kept:  # from a pass that ran out of memory
                    own[0].kept.clear()
        return {
            "packing": Packing(blocks),
            "position_ids": self._sent(_counting_up(firsts, lengths))[None],
        }

    def _logits_at(self, positions: Tensor, inputs: dict[str, object]) -> Tensor:
        """The output layer is the widest by far, so it gets only these positions of the flattened batch."""

        def keep_positions(_: object, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0].flatten(0, 1)[None, positions.to(arguments[0].device)]

        with ExitStack() as stack:
            stack.enter_context(spending.muted())
            stack.enter_context(without_cudnn_attention())
            stack.enter_context(
                self._hf_model.get_output_embeddings().register_forward_pre_hook(keep_positions)
            )
            if "packing" in inputs:
                stack.enter_context(packed_attention(self._config))
                stack.enter_context(last_layer_only_at(self._hf_model, positions))
                if is_on_cpu(self._hf_model) and not torch.is_grad_enabled():
                    stack.enter_context(faster_matmul(self._hf_model))
            return self._hf_model(**inputs, use_cache=False).logits[0]

    def can_pack(self, length: int) -> bool:
        """For a prompt and target of this many tokens."""
        if (limit := getattr(self._config, "max_position_embeddings", None)) and length > limit + 1:
            raise UserError(
                f"The prompt and its target have {length} tokens, but the context window holds {limit}."
            )
        # Our mask replaces the model's own, and has no sliding window.
        window = getattr(self._config, "sliding_window", None) or getattr(
            self._config, "attention_chunk_size", None
        )
        return (
            self._may_pack
            and length <= min(window or length, self._rope_switch)
            and self._packing_is_exact
        )

    @cached_property
    def _packing_is_exact(self) -> bool:
        other_layers = set(getattr(self._config, "layer_types", None) or ()) - {
            "full_attention",
            "sliding_attention",
        }
        # A model that is not on sdpa has attention of its own kind, which ours would not reproduce.
        if other_layers or self._config._attn_implementation != "sdpa":
            return False
        if self._hf_model not in _packs_exactly:
            _packs_exactly[self._hf_model] = self._try_packing()
        return _packs_exactly[self._hf_model]

    @torch.no_grad()
    def _try_packing(self) -> bool:
        """It fails for recurrent layers, for ALiBi, and for models with attention code of their own."""
        prefix, rests, target = [10, 11, 12], [[13, 14, 15], [16, 17], [18]], [19]
        plain = self.losses([Tail(0, prefix + rest, target, None) for rest in rests])
        try:
            cached: KeysAndValues = []
            self.losses([Tail(0, prefix, target, [], kept=cached)])
            packed = self.losses([Tail(3, rest, target, cached) for rest in rests])
        except Exception:  # each architecture fails in its own way
            packed = None
        tolerance = 1e-3 if self._embedding.weight.dtype == torch.float32 else 3e-2
        exact = packed is not None and torch.allclose(packed, plain, rtol=tolerance)
        if not exact:
            warn("This model's cache cannot be shared between candidates, so each is computed in full.")
        return exact
