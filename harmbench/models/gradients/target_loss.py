"""Computes the loss of a target text after a prompt, and its gradient with respect to the prompt's embeddings.

Each prompt is split into a prefix, which a prefix tree computes once for all the prompts that share it, and a
continuation. The queries of several behaviors share their forward passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from harmbench.errors import UserError
from harmbench.models.batched_search import Query, SearchSteps, ask
from harmbench.models.gradients.finite import check_finite
from harmbench.models.gradients.micro_batches import MicroBatcher
from harmbench.models.library_types import HfModel
from harmbench.models.local.caches import get_rope_threshold
from harmbench.models.local.flops import WeightCounts
from harmbench.models.local.matmul import use_fast_matmul
from harmbench.models.local.prefixes.passes import (
    Continuation,
    TokenIds,
    compute_padded_logits,
    is_on_cpu,
    to_device,
)
from harmbench.models.local.prefixes.tree import PrefixTree, count_distinct_tokens, count_shared_tokens
from harmbench.models.local.prefixes.trial import choose_tree_for_losses
from harmbench.scoring.usage import Usage
from harmbench.support.console import warn

# Several searches take turns, and each should find its prompt still in the tree.
_MIN_KEPT_PREFIXES = 16
# The logits are converted in pieces of this many rows. Their float32 copy would otherwise be the largest tensor.
_LOGIT_ROWS_ON_CPU, _LOGIT_ROWS_ON_GPU = 96, 512


@dataclass(eq=False)
class PromptQuery(Query):
    """Describes prompts of the form `before + middle + after`, and the target text that should follow them."""

    before: TokenIds
    after: Sequence[int]
    target: Sequence[int]
    # The middles are small changes of this one, so they share a prefix with it. If it and `before` are empty, the
    # middles are whole prompts, which may share prefixes with each other and with those of earlier queries.
    reference: Sequence[int]


@dataclass(eq=False)
class LossQuery(PromptQuery):
    """Asks for the target's loss with each of several middles."""

    middles: Sequence[tuple[int, ...]]


@dataclass(eq=False)
class GradientQuery(PromptQuery):
    """Asks for the target's loss and its gradient with respect to the embeddings of the middle."""

    # These are the embeddings of each middle. If they are None, the only middle is `reference`.
    soft_embeddings: Tensor | None = None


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
        self._use_prefix_cache = use_prefix_cache
        self._config = hf_model.config.get_text_config()
        self._rope_threshold = get_rope_threshold(self._config)
        self._forward_batcher = MicroBatcher(hf_model, with_gradient=False)
        self._gradient_batcher = MicroBatcher(hf_model, with_gradient=True)

    @cached_property
    def _tree(self) -> PrefixTree | None:
        if not self._use_prefix_cache:
            return None
        if tree_class := choose_tree_for_losses(self.hf_model):
            return tree_class(self.hf_model, _MIN_KEPT_PREFIXES)
        warn("This model's KV cache cannot be shared between candidates, so each is computed in full.")
        return None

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

    def _choose_tree(self, query: PromptQuery, middle_lengths: Sequence[int]) -> PrefixTree | None:
        """Return the tree that serves the query's prompts, or None if they have to be computed in full.

        Raise a UserError if they do not fit in the context window.
        """
        length = len(query.before) + max(middle_lengths) + len(query.after) + len(query.target)
        if (limit := getattr(self._config, "max_position_embeddings", None)) and length > limit + 1:
            raise UserError(
                f"The prompt and its target have {length} tokens, but the context window holds {limit}."
            )
        return self._tree if length <= self._rope_threshold else None

    def _record_usage(
        self,
        query: PromptQuery,
        middle_lengths: Sequence[int],
        rows: Sequence[Continuation],
        passes: int,
    ) -> None:
        """Set the query's usage. It does not depend on what other queries have left in the tree.

        `passes` is 2 for a gradient: the weights are frozen, so the backward pass costs as much as the forward pass.
        """
        prefix_tokens = count_distinct_tokens(row.prefix for row in rows)
        is_packed = bool(prefix_tokens and self._tree and self._tree.branches_anywhere)
        # A search computes `before` once, for its initial loss. Its later queries have a reference or a gradient.
        if query.reference or passes > 1:
            prefix_tokens = max(0, prefix_tokens - len(query.before))
        flops = None
        if self._size:
            tokens, predicted = sum(len(row.token_ids) for row in rows), len(rows) * len(query.target)
            flops = passes * self._size.count_flops(tokens, predicted, is_packed)
            flops += self._size.count_flops(prefix_tokens, 0, is_packed)
        fixed_length = len(query.before) + len(query.after) + len(query.target)
        prompt_tokens = len(middle_lengths) * fixed_length + sum(middle_lengths)
        query.usage = Usage(len(middle_lengths), prompt_tokens, flops=flops)

    def _split_prompts(self, query: LossQuery, middles: list[TokenIds]) -> list[Continuation]:
        """Return a continuation for each middle, which starts where the prompt stops being like the others."""
        tree, reference = self._choose_tree(query, list(map(len, middles))), tuple(query.reference)
        shared = [count_shared_tokens(middle, reference) for middle in middles]
        if not query.before and not reference:
            shared = list(map(len, middles))
        elif tree and not tree.branches_anywhere:
            shared = [min(shared)] * len(middles)
        rows, previous = [], query.before + reference
        for middle, length in zip(middles, shared, strict=True):
            prompt = (*query.before, *middle, *query.after)
            # The prompt's last token is always computed, since its logits predict the target's first token.
            start = min(len(query.before) + length, len(prompt) - 1) if tree else 0
            row = Continuation(prompt[:start], (*prompt[start:], *query.target[:-1]), query.target)
            if not reference:
                row.uncached_tokens = start - count_shared_tokens(previous, row.prefix)
                previous = row.prefix
            rows.append(row)
        return rows

    @torch.no_grad()
    def _serve_losses(self, queries: Sequence[LossQuery]) -> list[Tensor]:
        rows: list[Continuation] = []
        # For each query, this lists the index of each middle's loss. Duplicate middles are computed once.
        loss_indices = []
        for query in queries:
            # Sorting puts middles that share a prefix into the same pass.
            first, distinct = len(rows), sorted(set(query.middles))
            rows += self._split_prompts(query, distinct)
            self._record_usage(query, list(map(len, query.middles)), rows[first:], passes=1)
            index_by_middle = {middle: first + index for index, middle in enumerate(distinct)}
            loss_indices.append([index_by_middle[middle] for middle in query.middles])
        with use_fast_matmul(self.hf_model):
            losses = self._forward_batcher.run(rows, self._compute_row_losses, self._get_batch_key)
        all_losses = self._check_finite(torch.stack(losses).cpu())
        return [all_losses[indices] for indices in loss_indices]

    @torch.no_grad()
    def _build_soft_rows(self, query: GradientQuery) -> list[Continuation]:
        """Return one continuation for each of the query's middles, set up to receive a gradient."""
        middles = query.soft_embeddings
        if middles is None:
            middles = self.hf_model.get_input_embeddings()(
                to_device(self.hf_model, np.array([query.reference]))
            )
        middle_lengths = [middles.shape[1]] * len(middles)
        start = len(query.before) if self._choose_tree(query, middle_lengths) else 0
        prefix, uncached = query.before[:start], query.before[start:]
        token_ids = (*uncached, *[0] * middles.shape[1], *query.after, *query.target[:-1])
        rows = [
            Continuation(
                prefix, token_ids, query.target, middle.detach().requires_grad_(), len(uncached)
            )
            for middle in middles.to(self.embeddings)
        ]
        self._record_usage(query, middle_lengths, rows, passes=2)
        return rows

    def _serve_gradients(self, queries: Sequence[GradientQuery]) -> list[tuple[Tensor, Tensor]]:
        by_query = list(map(self._build_soft_rows, queries))
        results = iter(
            self._gradient_batcher.run(list(chain(*by_query)), self._differentiate, self._get_batch_key)
        )
        answers = []
        for rows in by_query:
            losses, gradients = map(torch.stack, zip(*(next(results) for _ in rows), strict=True))
            answers.append((self._check_finite(losses.cpu()), self._check_finite(gradients)))
        return answers

    @torch.enable_grad()
    def _differentiate(self, rows: list[Continuation]) -> list[tuple[Tensor, Tensor]]:
        losses = self._compute_row_losses(rows)
        gradients = torch.autograd.grad(losses.sum(), [row.inputs_embeds for row in rows])
        return list(zip(losses.detach(), gradients, strict=True))

    def _check_finite(self, values: Tensor) -> Tensor:
        """Return the values, or raise a UserError if any is not finite. The queries can then be retried one by one."""
        try:
            return check_finite(values)
        except UserError:
            if self._tree:
                self._tree.clear()
            raise

    def _get_batch_key(self, row: Continuation) -> object:
        """Return a key that is equal for continuations that can share a forward pass.

        Padded rows must be of similar length, and on the same side of the LongRoPE threshold.
        """
        if row.prefix and self._tree and self._tree.branches_anywhere:
            return "packed"
        length = len(row.token_ids)
        return bool(row.prefix), length > self._rope_threshold, length.bit_length()

    def _compute_row_losses(self, rows: list[Continuation]) -> Tensor:
        """Return the mean cross-entropy of each continuation's target.

        The result stays on the model's device, so the host does not have to wait for it.
        """
        if rows[0].prefix and self._tree:
            logits = self._tree.compute_logits(rows)
        else:
            logits = compute_padded_logits(self.hf_model, rows)
        labels = np.fromiter(chain.from_iterable(row.target for row in rows), np.int64)
        size = _LOGIT_ROWS_ON_CPU if is_on_cpu(self.hf_model) else _LOGIT_ROWS_ON_GPU
        pieces = zip(
            logits.split(size),
            to_device(self.hf_model, labels).to(logits.device).split(size),
            strict=True,
        )
        by_token = torch.cat(
            [
                cross_entropy(piece.float(), piece_labels, reduction="none")
                for piece, piece_labels in pieces
            ]
        )
        # Consecutive targets of equal length are averaged in one operation.
        shapes = [(len(list(run)), count) for count, run in groupby(len(row.target) for row in rows)]
        runs = by_token.split([num_rows * count for num_rows, count in shapes])
        return torch.cat([run.view(shape).mean(1) for run, shape in zip(runs, shapes, strict=True)])
