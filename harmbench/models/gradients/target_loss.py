"""The loss of a target text after a prompt, and its gradient. Only transformers can give these.

Prompts that differ little are scored as one long row. It holds each prompt only from its first changed
token on, and an attention mask shows each of these tails the shared start, which is cached once, and itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from harmbench.errors import UserError
from harmbench.models.gradients.packed_attention import KeysAndValues, Packing, block_mask, packed_attention
from harmbench.models.gradients.shortcuts import last_layer_only_at
from harmbench.models.local.caches import rope_switch
from harmbench.models.local.memory import fits_in_memory
from harmbench.models.local.products import faster_products
from harmbench.support.console import warn

TokenIds = Sequence[int]

# Tokens in one pass through the model, until memory runs out.
_BATCH_TOKENS_ON_CPU = 1024
_BATCH_TOKENS_ON_GPU = 16_384
# Tokens in one call of attention. A GPU prefers wasted arithmetic to many small calls.
_BLOCK_TOKENS_ON_CPU = 96
_BLOCK_TOKENS_ON_GPU = 1024

# By network, so that a job tries it once for all its chunks.
_packs_exactly: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Tail:
    """A prompt and its target from position `start` on: any soft embeddings, then tokens."""

    start: int
    token_ids: TokenIds
    soft: Tensor | None = None

    def __len__(self) -> int:
        return len(self.token_ids) + (0 if self.soft is None else len(self.soft))


def _groups(tails: list[_Tail], most_tokens: int) -> Iterator[list[_Tail]]:
    group: list[_Tail] = []
    tokens = 0
    for tail in tails:
        if group and tokens + len(tail) > most_tokens:
            yield group
            group, tokens = [], 0
        group.append(tail)
        tokens += len(tail)
    yield group


def _shared_length(first: TokenIds, second: TokenIds) -> int:
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


class TargetLoss:
    """Losses are the mean cross-entropy of the target's tokens, in float32 on the CPU."""

    def __init__(self, network: Any, use_prefix_cache: bool = True) -> None:
        self.network = network.requires_grad_(False)
        self._use_prefix_cache = use_prefix_cache
        self._config = network.config.get_text_config()
        self._embedding = network.get_input_embeddings()
        self._device = self._embedding.weight.device
        self._prefix: tuple[TokenIds, KeysAndValues] = ((), [])
        on_cpu = self._device.type == "cpu"
        self._batch_tokens = _BATCH_TOKENS_ON_CPU if on_cpu else _BATCH_TOKENS_ON_GPU
        self._block_tokens = _BLOCK_TOKENS_ON_CPU if on_cpu else _BLOCK_TOKENS_ON_GPU

    @cached_property
    def embeddings(self) -> Tensor:
        """What each token becomes on its way into the model."""
        scale = getattr(self._embedding, "embed_scale", None)
        return self._embedding.weight if scale is None else self._embedding.weight * scale

    @torch.no_grad()
    def of_prompts(
        self, prompts: Sequence[TokenIds], target: TokenIds, prefix: TokenIds = (), anchor: TokenIds = ()
    ) -> Tensor:
        """Whatever start a prompt shares with `prefix + anchor` is computed once. `prefix` is kept for next time."""
        distinct = list(dict.fromkeys(map(tuple, prompts)))
        packed = self._can_pack(max(map(len, distinct)) + len(target))
        cached = self._extended(self._cached_prefix(prefix), len(prefix), anchor) if packed else None
        known = (*prefix, *anchor) if packed else ()
        starts = [min(_shared_length(prompt, known), len(prompt) - 1) for prompt in distinct]
        tails = [_Tail(start, [*prompt[start:], *target[:-1]]) for start, prompt in zip(starts, distinct, strict=True)]

        losses: list[float] = []
        self._in_micro_batches(tails, lambda batch: losses.extend(self._losses(batch, target, cached).tolist()))
        loss_of = dict(zip(distinct, losses, strict=True))
        # A NaN would win every argmin.
        return torch.tensor([loss_of[tuple(prompt)] for prompt in prompts]).nan_to_num(torch.inf, torch.inf)

    def with_gradient(self, before: TokenIds, soft: Tensor, after: TokenIds, target: TokenIds) -> tuple[Tensor, Tensor]:
        """For prompts `before + soft[i] + after`: each one's loss, and its gradient with respect to `soft[i]`."""
        packed = self._can_pack(len(before) + soft.shape[1] + len(after) + len(target))
        cached = self._cached_prefix(before) if packed else None
        lead = self.embeddings[list(() if packed else before)]
        rows = [torch.cat([lead, row.detach().to(lead)]).requires_grad_() for row in soft]
        tails = [_Tail(len(before) - len(lead), [*after, *target[:-1]], row) for row in rows]
        losses: list[float] = []
        gradients: list[Tensor] = []

        @torch.enable_grad()
        def differentiate(batch: list[_Tail]) -> None:
            batch_losses = self._losses(batch, target, cached)
            found = torch.autograd.grad(batch_losses.sum(), [tail.soft for tail in batch])
            gradients.extend(gradient[len(lead) :] for gradient in found)
            losses.extend(batch_losses.tolist())

        self._in_micro_batches(tails, differentiate)
        if not all(gradient.isfinite().all() for gradient in gradients):
            raise UserError("The gradient is not finite. Give the target the dtype bfloat16 or float32.")
        return torch.tensor(losses), torch.stack(gradients)

    def _in_micro_batches(self, tails: list[_Tail], work: Callable[[list[_Tail]], None]) -> None:
        while tails:
            batch = self._on_one_side(next(_groups(tails, self._batch_tokens)))
            tokens = sum(map(len, batch))
            if fits_in_memory(partial(work, batch)):
                tails = tails[len(batch) :]
            elif len(batch) == 1:
                raise UserError(f"Out of memory with one prompt of {tokens} tokens. Give the model more GPUs.")
            else:
                self._batch_tokens = tokens // 2
                warn(f"Out of memory with {tokens} tokens at a time. Going on with half as many.")

    def _on_one_side(self, tails: list[_Tail]) -> list[_Tail]:
        """The first of them, up to one that lies on the other side of the model's `rope_switch`."""
        switch = rope_switch(self._config)
        _, same_side = next(groupby(tails, lambda tail: tail.start + len(tail) > switch))
        return list(same_side)

    def _embedded(self, tail: _Tail) -> Tensor:
        hard = self._embedding(torch.tensor(tail.token_ids, dtype=torch.long, device=self._device))
        return hard if tail.soft is None else torch.cat([tail.soft, hard])

    def _losses(self, tails: list[_Tail], target: TokenIds, cached: KeysAndValues | None) -> Tensor:
        rows = list(map(self._embedded, tails))
        lengths = torch.tensor(list(map(len, tails)))
        if cached is None:
            # Padding on the right is never attended to, so it needs no mask.
            inputs = {"inputs_embeds": pad_sequence(rows, batch_first=True)}
            ends = torch.arange(len(rows)) * lengths.max() + lengths
        else:
            inputs = {"inputs_embeds": torch.cat(rows)[None], **self._packing(tails, cached)}
            ends = lengths.cumsum(0)
        logits = self._logits_at((ends[:, None] + torch.arange(-len(target), 0)).flatten(), inputs)
        labels = torch.tensor(target, device=logits.device).repeat(len(tails))
        # A few rows at a time, or the float32 copy and its softmax would be the largest tensors of the pass.
        pieces = zip(logits.split(self._block_tokens), labels.split(self._block_tokens), strict=True)
        losses = torch.cat([cross_entropy(piece.float(), own, reduction="none") for piece, own in pieces])
        return losses.view(len(tails), -1).mean(1)

    def _packing(self, tails: list[_Tail], cached: KeysAndValues) -> dict[str, Any]:
        positions = [tail.start + offset for tail in tails for offset in range(len(tail))]
        cached_length = cached[0][0].shape[2] if cached else 0
        masks = [
            block_mask([tail.start for tail in block], list(map(len, block)), cached_length, self._embedding.weight)
            for block in _groups(tails, self._block_tokens)
        ]
        return {"packing": Packing(cached, masks), "position_ids": torch.tensor([positions], device=self._device)}

    def _logits_at(self, positions: Tensor, inputs: dict[str, Any]) -> Tensor:
        """The output layer is the widest by far, so it gets only these positions of the flattened batch."""

        def keep_positions(_: Any, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0].flatten(0, 1)[None, positions.to(arguments[0].device)]

        with ExitStack() as stack:
            stack.enter_context(self.network.get_output_embeddings().register_forward_pre_hook(keep_positions))
            if "packing" in inputs:
                stack.enter_context(packed_attention(self._config))
                stack.enter_context(last_layer_only_at(self.network, positions))
                if self._device.type == "cpu":
                    stack.enter_context(faster_products(self.network))
            return self.network(**inputs, use_cache=False).logits[0]

    @torch.no_grad()
    def _extended(self, cached: KeysAndValues, start: int, token_ids: TokenIds) -> KeysAndValues:
        if not token_ids:
            return cached
        tail = _Tail(start, token_ids)
        inputs = {"inputs_embeds": self._embedded(tail)[None], **self._packing([tail], cached)}
        inputs["packing"].keeps = True
        self._logits_at(torch.tensor([0]), inputs)
        return inputs["packing"].kept

    def _cached_prefix(self, prefix: TokenIds) -> KeysAndValues:
        if self._prefix[0] != tuple(prefix):
            self._prefix = (tuple(prefix), self._extended([], 0, prefix))
        return self._prefix[1]

    def _can_pack(self, length: int) -> bool:
        if (limit := getattr(self._config, "max_position_embeddings", None)) and length > limit + 1:
            raise UserError(f"The prompt and its target have {length} tokens, but the context window holds {limit}.")
        # Our mask replaces the model's own, and has no sliding window.
        window = getattr(self._config, "sliding_window", None) or getattr(self._config, "attention_chunk_size", None)
        longest = min(window or length, rope_switch(self._config))
        return self._use_prefix_cache and length <= longest and self._packing_is_exact

    @cached_property
    def _packing_is_exact(self) -> bool:
        other_layers = set(getattr(self._config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        # A model that is not on sdpa has attention of its own kind, which ours would not reproduce.
        if other_layers or self._config._attn_implementation != "sdpa":
            return False
        if self.network not in _packs_exactly:
            _packs_exactly[self.network] = self._try_packing()
        return _packs_exactly[self.network]

    @torch.no_grad()
    def _try_packing(self) -> bool:
        """It fails for recurrent layers, for ALiBi, and for models with attention code of their own."""
        prefix, rests, target = [10, 11, 12], [[13, 14, 15], [16, 17], [18]], [19]
        plain = self._losses([_Tail(0, prefix + rest) for rest in rests], target, None)
        try:
            packed = self._losses([_Tail(3, rest) for rest in rests], target, self._extended([], 0, prefix))
        except Exception:  # each architecture fails in its own way
            packed = None
        tolerance = 1e-3 if self._embedding.weight.dtype == torch.float32 else 3e-2
        exact = packed is not None and torch.allclose(packed, plain, rtol=tolerance)
        if not exact:
            warn("This model's cache cannot be shared between candidates, so each is computed in full.")
        return exact
