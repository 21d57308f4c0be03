"""The loss of a target text after a prompt, and its gradient. Only transformers can give these.

Prompts that differ little share a stem, whose keys and values are cached. Each is computed only from its
first changed token on. The queries of several behaviors share their passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from harmbench.models.batched_search import Query, Result, SearchSteps, ask
from harmbench.models.gradients.finite import finite
from harmbench.models.gradients.micro_batches import MicroBatches, OutOfMemory, groups
from harmbench.models.gradients.packed_attention import KeysAndValues
from harmbench.models.gradients.passes import Passes, Tail, TokenIds
from harmbench.models.library_types import HfModel
from harmbench.models.local.flops import Size
from harmbench.scoring.usage import Usage

# The stems that are kept between calls. For Llama 2 7B, this is 4 GB.
_KEPT_TOKENS = 8192


@dataclass(eq=False)
class Frame(Query):
    """Prompts of the form `before + middle + after`."""

    before: tuple[int, ...]
    after: TokenIds
    target: TokenIds
    # A middle of which the others are small changes.
    anchor: TokenIds

    def __len__(self) -> int:
        return len(self.before) + len(self.anchor)


@dataclass(eq=False)
class LossQuery(Frame):
    middles: Sequence[tuple[int, ...]]


@dataclass(eq=False)
class GradientQuery(Frame):
    # Each middle's embeddings. Without them, the one middle is the anchor.
    soft: Tensor | None = None


Framed = TypeVar("Framed", bound=Frame)


class _Stem(NamedTuple):
    token_ids: tuple[int, ...]
    cached: KeysAndValues


def _shared_length(first: TokenIds, second: TokenIds) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


class TargetLoss:
    """Losses are the mean cross-entropy of the target's tokens, in float32 on the CPU."""

    def __init__(
        self,
        hf_model: HfModel,
        use_prefix_cache: bool = True,
        model_name: str = "",
        size: Size | None = None,
    ) -> None:
        self._model_name = model_name
        self._size = size
        self.hf_model = hf_model.requires_grad_(False)
        self._passes = Passes(hf_model, use_prefix_cache)
        self._forward, self._both_ways = (
            MicroBatches(hf_model, with_gradient) for with_gradient in (False, True)
        )
        # By `before`, with the one that was used last at the end.
        self._stems: dict[tuple[int, ...], _Stem] = {}
        self._kept_tokens = _KEPT_TOKENS

    @cached_property
    def embeddings(self) -> Tensor:
        """What each token becomes on its way into the model."""
        layer = self.hf_model.get_input_embeddings()
        scale = getattr(layer, "embed_scale", None)
        return layer.weight if scale is None else layer.weight * scale

    def losses(self, query: LossQuery) -> SearchSteps[Tensor]:
        """One for each middle."""
        return ask(self._serve_losses, query, self._model_name)

    def gradient(self, query: GradientQuery) -> SearchSteps[tuple[Tensor, Tensor]]:
        """Each middle's loss, and the gradient of that with respect to its embeddings."""
        return ask(self._serve_gradients, query, self._model_name)

    def _serve_losses(self, queries: Sequence[LossQuery]) -> list[Tensor]:
        return self._in_groups(queries, self._losses)

    def _serve_gradients(self, queries: Sequence[GradientQuery]) -> list[tuple[Tensor, Tensor]]:
        return self._in_groups(queries, self._gradients)

    def _in_groups(
        self, queries: Sequence[Framed], answer: Callable[[list[Framed]], list[Result]]
    ) -> list[Result]:
        """So many at a time that their stems fit."""
        answers: list[Result] = []
        while len(answers) < len(queries):
            group = next(groups(queries[len(answers) :], self._kept_tokens))
            self._make_room_for(group)
            try:
                answers += answer(group)
            except OutOfMemory:
                if not self._kept_tokens:
                    raise
                self._kept_tokens = 0
        return answers

    def _make_room_for(self, queries: Sequence[Frame]) -> None:
        wanted = {query.before for query in queries}
        room = self._kept_tokens - sum(map(len, queries))
        for key in reversed([key for key in self._stems if key not in wanted]):
            room -= len(self._stems[key].token_ids)
            if room < 0:
                del self._stems[key]

    def _keep(self, query: Frame, stem: _Stem) -> None:
        # With no `before`, what a query could reuse would depend on who had asked last.
        if query.before:
            self._stems.pop(query.before, None)
            self._stems[query.before] = stem

    def _charge(self, query: Query, tails: Sequence[Tail], ways: int = 1) -> None:
        """The weights are frozen, so the way back costs what the way there does."""
        tokens, predicted = sum(map(len, tails)), sum(len(tail.target) for tail in tails)
        flops = (
            ways * self._size.flops(tokens, predicted, tails[0].cached is not None)
            if self._size
            else None
        )
        query.usage += Usage(flops=flops)

    @torch.no_grad()
    def _stems_for(self, wanted: dict[Framed, tuple[int, ...]]) -> dict[Framed, KeysAndValues]:
        """The keys and values of these tokens. What is not cached yet takes one pass for all."""
        found, tails = {}, []
        for query, token_ids in wanted.items():
            stem = self._stems.get(query.before, _Stem((), []))
            if (start := _shared_length(stem.token_ids, token_ids)) < len(token_ids):
                earlier, stem = stem, _Stem(token_ids, [])
                tails.append(Tail(start, token_ids[start:], [0], earlier.cached, kept=stem.cached))
                self._charge(query, tails[-1:])
            found[query] = stem
        self._forward.results(tails, self._passes.losses, self._passes.kind_of)
        for query, stem in found.items():
            self._keep(query, stem)
        return {query: stem.cached for query, stem in found.items()}

    def _can_pack(self, query: Frame, middles: Sequence[int]) -> bool:
        """`middles` are their lengths. This starts the query's account."""
        around = len(query.before) + len(query.after) + len(query.target)
        query.usage = Usage(len(middles), len(middles) * around + sum(middles))
        return self._passes.can_pack(around + max(middles))

    @torch.no_grad()
    def _losses(self, queries: list[LossQuery]) -> list[Tensor]:
        packed = [query for query in queries if self._can_pack(query, list(map(len, query.middles)))]
        stems = self._stems_for({query: (*query.before, *query.anchor) for query in packed})
        tails: list[Tail] = []
        # For each query, where each middle's loss will be.
        places = []
        for query in queries:
            first, distinct = len(tails), list(dict.fromkeys(query.middles))
            tails += [self._tail(query, middle, stems.get(query)) for middle in distinct]
            self._charge(query, tails[first:])
            place_of = {middle: first + index for index, middle in enumerate(distinct)}
            places.append([place_of[middle] for middle in query.middles])
        losses = finite(
            torch.stack(self._forward.results(tails, self._passes.losses, self._passes.kind_of)).cpu()
        )
        return [losses[own] for own in places]

    @staticmethod
    def _tail(query: Frame, middle: tuple[int, ...], cached: KeysAndValues | None) -> Tail:
        prompt = (*query.before, *middle, *query.after)
        shared = 0 if cached is None else len(query.before) + _shared_length(middle, query.anchor)
        start = min(shared, len(prompt) - 1)
        return Tail(start, (*prompt[start:], *query.target[:-1]), query.target, cached)

    @torch.no_grad()
    def _gradients(self, queries: list[GradientQuery]) -> list[tuple[Tensor, Tensor]]:
        middles = {
            query: self._passes.embedded(query.anchor)[None] if query.soft is None else query.soft
            for query in queries
        }
        packed = [
            query
            for query, soft in middles.items()
            if self._can_pack(query, [soft.shape[1]] * len(soft))
        ]
        stems = self._stems_for({query: query.before for query in packed})
        by_query = {
            query: self._soft_tails(query, soft, stems.get(query)) for query, soft in middles.items()
        }
        tails = [tail for own in by_query.values() for tail in own]
        found = iter(self._both_ways.results(tails, self._differentiate, self._passes.kind_of))

        answers = []
        for query, own in by_query.items():
            self._charge(query, own, ways=2)
            if own[0].kept:  # the candidates that follow are changes of this anchor
                self._keep(query, _Stem((*query.before, *query.anchor), own[0].kept))
            losses, gradients = map(torch.stack, zip(*(next(found) for _ in own), strict=True))
            answers.append((finite(losses.cpu()), finite(gradients[:, -middles[query].shape[1] :])))
        return answers

    def _soft_tails(
        self, query: GradientQuery, soft: Tensor, cached: KeysAndValues | None
    ) -> list[Tail]:
        start = 0 if cached is None else len(query.before)
        soft = soft.detach().to(self.embeddings)
        if lead := query.before[start:]:
            soft = torch.cat([self._passes.embedded(lead).expand(len(soft), -1, -1), soft], dim=1)
        rest, keeps = (*query.after, *query.target[:-1]), query.soft is None and cached is not None
        return [
            Tail(start, rest, query.target, cached, row.detach().requires_grad_(), [] if keeps else None)
            for row in soft
        ]

    @torch.enable_grad()
    def _differentiate(self, tails: list[Tail]) -> list[tuple[Tensor, Tensor]]:
        losses = self._passes.losses(tails)
        gradients = torch.autograd.grad(losses.sum(), [tail.soft for tail in tails])
        return list(zip(losses.detach(), gradients, strict=True))
