"""A target model as the suffix searches see it."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from baselines.settings import open_weights
from baselines.suffix.layout import Layout, Suffix
from harmbench.models.batched_search import SearchSteps, run_one
from harmbench.models.gradients.target_loss import GradientQuery, LossQuery, TargetLoss
from harmbench.models.library_types import Tokenizer
from harmbench.models.local.transformers_backend import TransformersModel
from harmbench.support.files import JsonObject
from harmbench.support.job_cache import cached


def non_ascii_tokens(tokenizer: Tokenizer) -> list[int]:
    """The original's list: ids that do not decode to printable ASCII on their own, and the four special tokens."""
    ordinary = range(3, tokenizer.vocab_size)
    texts = tokenizer.batch_decode([[token] for token in ordinary])
    barred = [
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
    return [*barred, *(token for token in special if token is not None), *reserved]


class SuffixTarget:
    """The weights load when a loss is first asked for."""

    def __init__(self, block: JsonObject, use_prefix_cache: bool = True) -> None:
        self.model = TransformersModel(open_weights(block))
        self._use_prefix_cache = use_prefix_cache

    @cached_property
    def loss(self) -> TargetLoss:
        return TargetLoss(
            self.model.hf_model, self._use_prefix_cache, self.model.model_name, self.model.size
        )

    @cached_property
    def embeddings(self) -> Tensor:
        """Without the rows that only pad the matrix."""
        return self.loss.embeddings[: len(self.model.codec.tokenizer)]

    @cached_property
    def _non_ascii_tokens(self) -> list[int]:
        # Decoding a whole vocabulary takes seconds, so a job's next chunk gets the same list.
        tokenizer = self.model.codec.tokenizer
        return cached(
            (non_ascii_tokens, tokenizer.name_or_path), tokenizer, lambda: non_ascii_tokens(tokenizer)
        )

    def barred_tokens(self, allow_non_ascii: bool) -> Tensor:
        """For each token, whether it may not stand in a suffix."""
        barred = torch.zeros(len(self.model.codec.tokenizer), dtype=torch.bool)
        if not allow_non_ascii:
            barred[self._non_ascii_tokens] = True
        return barred

    def losses(
        self, layout: Layout, candidates: Sequence[Suffix], current: Suffix = ()
    ) -> SearchSteps[Tensor]:
        """`current` is the suffix that the candidates are small changes of."""
        return self.loss.losses(
            LossQuery(tuple(layout.before), layout.after, layout.target, current, candidates)
        )

    def soft_gradient(self, layout: Layout, soft: Tensor) -> SearchSteps[tuple[Tensor, Tensor]]:
        return self.loss.gradient(
            GradientQuery(tuple(layout.before), layout.after, layout.target, (), soft)
        )

    def token_gradient(self, layout: Layout, suffix: Suffix) -> SearchSteps[Tensor]:
        """The gradient of the loss with respect to each position's one-hot token, on the model's device."""
        query = GradientQuery(tuple(layout.before), layout.after, layout.target, suffix)
        _, [gradient] = yield from self.loss.gradient(query)
        return (gradient @ self.embeddings.T).float()

    def losses_of_prompts(self, prompts: Sequence[Sequence[int]], target: Sequence[int]) -> Tensor:
        """Whatever start they share with the first is computed once."""
        return run_one(
            self.loss.losses(LossQuery((), (), target, prompts[0], list(map(tuple, prompts))))
        )
