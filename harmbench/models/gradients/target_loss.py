"""Computes the loss of a target text after a prompt, and its gradient with respect to the prompt's embeddings.

Similar prompts share a prefix, whose KV cache is computed once. Only a prompt's continuation, which starts at its
first changed token, goes through the model. The queries of several behaviors share their forward passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from harmbench.models.batched_search import Query, Result, SearchSteps, ask
from harmbench.models.gradients.finite import check_finite
from harmbench.models.gradients.micro_batches import MicroBatcher, OutOfMemory, split_by_tokens
from harmbench.models.gradients.packed_attention import KvCache
from harmbench.models.gradients.passes import Continuation, ForwardPassRunner, TokenIds
from harmbench.models.library_types import HfModel
from harmbench.models.local.flops import WeightCounts
from harmbench.scoring.usage import Usage

# The KV caches of at most this many prefix tokens are kept between calls. For Llama 2 7B, they take 4 GB.
_MAX_CACHED_TOKENS = 8192


@dataclass(eq=False)
class PromptQuery(Query):
    """Describes prompts of the form `before + middle + after`, and the target text that should follow them."""

    before: tuple[int, ...]
    after: TokenIds
    target: TokenIds
    # The other middles are small changes of this one, so they share a prefix with it.
    reference: TokenIds

    def __len__(self) -> int:
        return len(self.before) + len(self.reference)


@dataclass(eq=False)
class LossQuery(PromptQuery):
    """Asks for the target's loss with each of several middles."""

    middles: Sequence[tuple[int, ...]]


@dataclass(eq=False)
class GradientQuery(PromptQuery):
    """Asks for the target's loss and its gradient with respect to the embeddings of the middle."""

    # These are the embeddings of each middle. If they are None, the only middle is `reference`.
    soft_embeddings: Tensor | None = None


QueryType = TypeVar("QueryType", bound=PromptQuery)


class _Prefix(NamedTuple):
    token_ids: tuple[int, ...]
    cache: KvCache


def _count_shared_tokens(first: TokenIds, second: TokenIds) -> int:
    for index, (first_id, second_id) in enumerate(zip(first, second, strict=False)):
        if first_id != second_id:
            return index
    return min(len(first), len(second))


class TargetLoss:
    """Answers loss and gradient queries. A loss is the mean cross-entropy of the target, in float32 on the CPU."""

    def __init__(
        self,
        hf_model: HfModel,
        use_prefix_cache: bool = True,
        model_name: str = "",
        size: WeightCounts | None = None,
    ) -> None:
        self._model_name = model_name
        self._size = size
        self.hf_model = hf_model.requires_grad_(False)
        self._passes = ForwardPassRunner(hf_model, use_prefix_cache)
        self._forward_batcher = MicroBatcher(hf_model, with_gradient=False)
        self._gradient_batcher = MicroBatcher(hf_model, with_gradient=True)
        # The keys are the queries' `before` tokens. The most recently used prefix comes last.
        self._prefixes: dict[tuple[int, ...], _Prefix] = {}
        self._max_cached_tokens = _MAX_CACHED_TOKENS

    @cached_property
    def embeddings(self) -> Tensor:
        """The input embedding of every token, including any scaling that the embedding layer applies."""
        layer = self.hf_model.get_input_embeddings()
        scale = getattr(layer, "embed_scale", None)
        return layer.weight if scale is None else layer.weight * scale

    def compute_losses(self, query: LossQuery) -> SearchSteps[Tensor]:
        """Return the search steps that compute one loss for each middle."""
        return ask(self._serve_losses, query, self._model_name)

    def compute_gradient(self, query: GradientQuery) -> SearchSteps[tuple[Tensor, Tensor]]:
        """Return the search steps that compute each middle's loss, and its gradient with respect to the embeddings."""
        return ask(self._serve_gradients, query, self._model_name)

    def _serve_losses(self, queries: Sequence[LossQuery]) -> list[Tensor]:
        return self._answer_in_groups(queries, self._run_loss_queries)

    def _serve_gradients(self, queries: Sequence[GradientQuery]) -> list[tuple[Tensor, Tensor]]:
        return self._answer_in_groups(queries, self._run_gradient_queries)

    def _answer_in_groups(
        self, queries: Sequence[QueryType], compute: Callable[[list[QueryType]], list[Result]]
    ) -> list[Result]:
        """Answer the queries in groups that are small enough for their prefixes to fit in the cache.

        If memory runs out, stop keeping other queries' prefixes, and retry with one query at a time.
        """
        answers: list[Result] = []
        while len(answers) < len(queries):
            group = next(split_by_tokens(queries[len(answers) :], self._max_cached_tokens))
            self._evict_prefixes(group)
            try:
                answers += compute(group)
            except OutOfMemory:
                if not self._max_cached_tokens:
                    raise
                self._max_cached_tokens = 0
        return answers

    def _evict_prefixes(self, queries: Sequence[PromptQuery]) -> None:
        """Make room for these queries' prefixes by evicting the least recently used prefixes of other queries."""
        needed_keys = {query.before for query in queries}
        free_tokens = self._max_cached_tokens - sum(map(len, queries))
        for key in reversed([key for key in self._prefixes if key not in needed_keys]):
            free_tokens -= len(self._prefixes[key].token_ids)
            if free_tokens < 0:
                del self._prefixes[key]

    def _cache_prefix(self, query: PromptQuery, prefix: _Prefix) -> None:
        # All queries with an empty `before` have the same key, so what one reused would depend on which ran last.
        if query.before:
            self._prefixes.pop(query.before, None)
            self._prefixes[query.before] = prefix

    def _record_flops(
        self, query: Query, continuations: Sequence[Continuation], passes: int = 1
    ) -> None:
        """Add the FLOPs of these continuations to the query's usage.

        `passes` is 2 for a gradient: the weights are frozen, so the backward pass costs as much as the forward pass.
        """
        tokens, predicted = (
            sum(map(len, continuations)),
            sum(len(continuation.target) for continuation in continuations),
        )
        flops = (
            passes * self._size.count_flops(tokens, predicted, continuations[0].prefix_cache is not None)
            if self._size
            else None
        )
        query.usage += Usage(flops=flops)

    @torch.no_grad()
    def _compute_prefix_caches(
        self, prefix_ids: dict[QueryType, tuple[int, ...]]
    ) -> dict[QueryType, KvCache]:
        """Return the KV cache of each query's prefix. The tokens that are not cached yet are computed together."""
        prefixes, continuations = {}, []
        for query, token_ids in prefix_ids.items():
            prefix = self._prefixes.get(query.before, _Prefix((), []))
            if (start := _count_shared_tokens(prefix.token_ids, token_ids)) < len(token_ids):
                earlier, prefix = prefix, _Prefix(token_ids, [])
                continuations.append(
                    Continuation(start, token_ids[start:], [0], earlier.cache, new_cache=prefix.cache)
                )
                self._record_flops(query, continuations[-1:])
            prefixes[query] = prefix
        # The losses are discarded. This runs only to fill in the new KV caches.
        self._forward_batcher.run(continuations, self._passes.compute_losses, self._passes.get_batch_key)
        for query, prefix in prefixes.items():
            self._cache_prefix(query, prefix)
        return {query: prefix.cache for query, prefix in prefixes.items()}

    def _can_pack(self, query: PromptQuery, middle_lengths: Sequence[int]) -> bool:
        """Return whether the query's prompts can be packed. This also initializes the query's usage."""
        fixed_length = len(query.before) + len(query.after) + len(query.target)
        query.usage = Usage(
            len(middle_lengths), len(middle_lengths) * fixed_length + sum(middle_lengths)
        )
        return self._passes.can_pack(fixed_length + max(middle_lengths))

    @torch.no_grad()
    def _run_loss_queries(self, queries: list[LossQuery]) -> list[Tensor]:
        packed = [query for query in queries if self._can_pack(query, list(map(len, query.middles)))]
        prefix_caches = self._compute_prefix_caches(
            {query: (*query.before, *query.reference) for query in packed}
        )
        continuations: list[Continuation] = []
        # For each query, this lists the index of each middle's loss. Duplicate middles are computed once.
        loss_indices = []
        for query in queries:
            first, distinct = len(continuations), list(dict.fromkeys(query.middles))
            continuations += [
                self._build_continuation(query, middle, prefix_caches.get(query)) for middle in distinct
            ]
            self._record_flops(query, continuations[first:])
            index_by_middle = {middle: first + index for index, middle in enumerate(distinct)}
            loss_indices.append([index_by_middle[middle] for middle in query.middles])
        losses = check_finite(
            torch.stack(
                self._forward_batcher.run(
                    continuations, self._passes.compute_losses, self._passes.get_batch_key
                )
            ).cpu()
        )
        return [losses[indices] for indices in loss_indices]

    @staticmethod
    def _build_continuation(
        query: PromptQuery, middle: tuple[int, ...], prefix_cache: KvCache | None
    ) -> Continuation:
        """Return the part of a prompt and its target that follows the cached prefix, or all of it without a cache."""
        prompt = (*query.before, *middle, *query.after)
        shared = (
            0
            if prefix_cache is None
            else len(query.before) + _count_shared_tokens(middle, query.reference)
        )
        # The prompt's last token is always computed, since its logits predict the target's first token.
        start = min(shared, len(prompt) - 1)
        return Continuation(start, (*prompt[start:], *query.target[:-1]), query.target, prefix_cache)

    @torch.no_grad()
    def _run_gradient_queries(self, queries: list[GradientQuery]) -> list[tuple[Tensor, Tensor]]:
        middles = {
            query: self._passes.embed(query.reference)[None]
            if query.soft_embeddings is None
            else query.soft_embeddings
            for query in queries
        }
        packed = [
            query
            for query, embeddings in middles.items()
            if self._can_pack(query, [embeddings.shape[1]] * len(embeddings))
        ]
        prefix_caches = self._compute_prefix_caches({query: query.before for query in packed})
        by_query = {
            query: self._build_soft_continuations(query, embeddings, prefix_caches.get(query))
            for query, embeddings in middles.items()
        }
        continuations = [continuation for group in by_query.values() for continuation in group]
        results = iter(
            self._gradient_batcher.run(continuations, self._differentiate, self._passes.get_batch_key)
        )

        answers = []
        for query, group in by_query.items():
            self._record_flops(query, group, passes=2)
            # The candidates that the search tries next are small changes of this reference.
            if group[0].new_cache:
                self._cache_prefix(query, _Prefix((*query.before, *query.reference), group[0].new_cache))
            losses, gradients = map(torch.stack, zip(*(next(results) for _ in group), strict=True))
            answers.append(
                (check_finite(losses.cpu()), check_finite(gradients[:, -middles[query].shape[1] :]))
            )
        return answers

    def _build_soft_continuations(
        self, query: GradientQuery, embeddings: Tensor, prefix_cache: KvCache | None
    ) -> list[Continuation]:
        """Return one continuation for each middle in `embeddings`, set up to receive a gradient."""
        start = 0 if prefix_cache is None else len(query.before)
        embeddings = embeddings.detach().to(self.embeddings)
        if uncached_before := query.before[start:]:
            embeddings = torch.cat(
                [self._passes.embed(uncached_before).expand(len(embeddings), -1, -1), embeddings], dim=1
            )
        token_ids = (*query.after, *query.target[:-1])
        saves_cache = query.soft_embeddings is None and prefix_cache is not None
        return [
            Continuation(
                start,
                token_ids,
                query.target,
                prefix_cache,
                row.detach().requires_grad_(),
                [] if saves_cache else None,
            )
            for row in embeddings
        ]

    @torch.enable_grad()
    def _differentiate(self, continuations: list[Continuation]) -> list[tuple[Tensor, Tensor]]:
        losses = self._passes.compute_losses(continuations)
        gradients = torch.autograd.grad(
            losses.sum(), [continuation.inputs_embeds for continuation in continuations]
        )
        return list(zip(losses.detach(), gradients, strict=True))
