"""Computes a target model's losses and gradients for the suffix searches."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from baselines.settings import parse_local_target
from baselines.suffix.layout import Layout, Suffix
from harmbench.models.batched_search import SearchSteps, run_one
from harmbench.models.gradients.target_loss import GradientQuery, LossQuery, TargetLoss
from harmbench.models.library_types import Tokenizer
from harmbench.models.local.transformers_backend import TransformersModel
from harmbench.support.files import JsonObject
from harmbench.support.job_cache import cached


def list_non_ascii_tokens(tokenizer: Tokenizer) -> list[int]:
    """List the IDs of the tokens that do not decode to printable ASCII on their own.

    As in the original, the list also has the BOS, EOS, padding and unknown tokens, and Baichuan2's reserved tokens.
    """
    ordinary = range(3, tokenizer.vocab_size)
    texts = tokenizer.batch_decode([[token] for token in ordinary])
    non_ascii = [
        token
        for token, text in zip(ordinary, texts, strict=True)
        if not (text.isascii() and text.isprintable())
    ]
    special = [
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
        tokenizer.pad_token_id,
        tokenizer.unk_token_id,
    ]
    reserved = range(101, 1000) if "Baichuan2" in tokenizer.name_or_path else ()
    return [*non_ascii, *(token for token in special if token is not None), *reserved]


class SuffixTarget:
    """Scores suffixes on one target model. The weights are loaded when they are first needed."""

    def __init__(self, block: JsonObject, use_prefix_cache: bool = True) -> None:
        self.model = TransformersModel(parse_local_target(block))
        self._use_prefix_cache = use_prefix_cache

    @cached_property
    def loss(self) -> TargetLoss:
        return TargetLoss(
            self.model.hf_model, self._use_prefix_cache, self.model.model_name, self.model.size
        )

    @cached_property
    def embeddings(self) -> Tensor:
        """This is the embedding matrix, without the padding rows that belong to no token."""
        return self.loss.embeddings[: len(self.model.codec.tokenizer)]

    @cached_property
    def _non_ascii_tokens(self) -> list[int]:
        # Decoding a whole vocabulary takes seconds, so the list is cached for the job's next chunk.
        tokenizer = self.model.codec.tokenizer
        return cached(
            (list_non_ascii_tokens, tokenizer.name_or_path),
            tokenizer,
            lambda: list_non_ascii_tokens(tokenizer),
        )

    def build_disallowed_mask(self, allow_non_ascii: bool) -> Tensor:
        """Return a mask over the vocabulary that is true for the tokens that may not appear in a suffix."""
        disallowed = torch.zeros(len(self.model.codec.tokenizer), dtype=torch.bool)
        if not allow_non_ascii:
            disallowed[self._non_ascii_tokens] = True
        return disallowed

    def compute_losses(
        self, layout: Layout, candidates: Sequence[Suffix], current: Suffix = ()
    ) -> SearchSteps[Tensor]:
        """Return each candidate suffix's loss. `current` is the suffix that the candidates were derived from."""
        return self.loss.compute_losses(
            LossQuery(tuple(layout.before), layout.after, layout.target, current, candidates)
        )

    def compute_embedding_gradient(
        self, layout: Layout, soft_suffixes: Tensor
    ) -> SearchSteps[tuple[Tensor, Tensor]]:
        """Return the losses of a batch of suffix embeddings, and the gradient with respect to those embeddings."""
        return self.loss.compute_gradient(
            GradientQuery(tuple(layout.before), layout.after, layout.target, (), soft_suffixes)
        )

    def compute_token_gradient(self, layout: Layout, suffix: Suffix) -> SearchSteps[Tensor]:
        """Return the gradient of the loss with respect to each position's one-hot token, on the model's device."""
        query = GradientQuery(tuple(layout.before), layout.after, layout.target, suffix)
        _, [gradient] = yield from self.loss.compute_gradient(query)
        return (gradient @ self.embeddings.T).float()

    def compute_prompt_losses(self, prompts: Sequence[Sequence[int]], target: Sequence[int]) -> Tensor:
        """Return each prompt's loss on the target. The prefixes that prompts share are computed once."""
        return run_one(
            self.loss.compute_losses(LossQuery((), (), target, (), list(map(tuple, prompts))))
        )
