"""Tests which ways of batching give a prompt the same logits as it gets by itself.

Some recurrent layers read the padding, some models count positions from the edge of the batch, and generation cannot
resume from some KV caches. A short trial detects these models, so no list of architectures is needed. In half
precision, the trial cannot tell a very small effect of the padding from rounding, which also varies with the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from harmbench.models.library_types import HfModel
from harmbench.models.local.caches import extract_cache, pad_left
from harmbench.models.local.prefixes.tree import PrefixTree
from harmbench.models.local.prefixes.trial import TreeClass, are_close, choose_tree, make_trial_tokens

# The trial puts a short prompt after a lot of padding, so that any effect of the padding is large.
_PROMPT_TOKENS = 3
_PADDING = 13
_NEW_TOKENS = 3
# A tree reads a prompt in two passes and leaves out its last token, so it needs a longer one.
_PROMPT_TOKENS_WITH_TREE = 5


@dataclass(frozen=True)
class BatchingSupport:
    """Records which ways of batching leave a model's logits unchanged."""

    # Rows of equal length can share a batch.
    can_batch: bool
    # Rows of different lengths can share a batch, with padding.
    can_pad: bool
    # `generate` can stop, drop some rows, and resume from its KV cache.
    can_resume: bool
    # This kind of tree can build a batch's KV cache. None means that each prompt has to be read in full.
    tree_class: TreeClass | None = None


# The keys are the model and then the other arguments of the trial.
_trial_results: WeakKeyDictionary[HfModel, dict[tuple[int, bool], BatchingSupport]] = WeakKeyDictionary()


class _Trial:
    """Forces a model to generate fixed tokens, and records the logits of the batch's last row."""

    def __init__(self, hf_model: HfModel, pad_id: int, prompt_tokens: int) -> None:
        self._hf_model = hf_model
        self._pad_id = pad_id
        tokens = list(make_trial_tokens(hf_model, _PADDING + prompt_tokens + _NEW_TOKENS))
        self.prompt, self._answer = tokens[:prompt_tokens], tokens[-_NEW_TOKENS:]
        self.long_prompt = tokens[_NEW_TOKENS:]
        self._logits: list[Tensor] = []

    def _force_next_token(self, _: Tensor, logits: Tensor) -> Tensor:
        """Act as a logits processor that records the last row's logits and forces the next fixed token."""
        forced = torch.zeros_like(logits)
        forced[:, self._answer[len(self._logits)]] = 1
        self._logits.append(logits[-1].clone())
        return forced

    def _generate(self, rows: list[list[int]], width: int, tokens: int, **options: object) -> Any:
        return self._hf_model.generate(
            **pad_left(self._hf_model, rows, width, self._pad_id),
            logits_processor=LogitsProcessorList([self._force_next_token]),
            max_new_tokens=tokens,
            pad_token_id=self._pad_id,
            eos_token_id=None,
            return_dict_in_generate=True,
            **options,
        )

    def run_batched(self, *other_rows: list[int]) -> Tensor:
        """Return the trial prompt's logits when it is batched after `other_rows`, of which the first is the longest."""
        self._logits = []
        rows = [*other_rows, self.prompt]
        self._generate(rows, len(rows[0]), _NEW_TOKENS)
        return torch.stack(self._logits)

    def run_from_tree(self, tree: PrefixTree) -> Tensor:
        """Return the trial prompt's logits when it is decoded, beside a longer prompt, from the tree's KV cache.

        The tree reads the prompts in two calls, so that the trial also covers continuing from a stored prefix.
        """
        prompts = [tuple(prompt) for prompt in (self.long_prompt, self.long_prompt, self.prompt)]
        tree.build_cache([prompt[:-3] for prompt in prompts])
        prefilled = tree.build_cache([prompt[:-1] for prompt in prompts])
        with tree.decoding():
            return self.run_with_resume(self.long_prompt, **prefilled)

    def run_with_resume(self, other_row: list[int], **prefilled: object) -> Tensor:
        """Return the trial prompt's logits when generation stops after one token and resumes from the KV cache.

        The batch starts with two copies of `other_row`, and one of them is dropped before it resumes.
        """
        self._logits = []
        output = self._generate([other_row, other_row, self.prompt], len(other_row), 1, **prefilled)
        resumed = extract_cache(output)
        for value in resumed.values():
            value.reorder_cache(torch.tensor([1, 2]))
        rows = [row + self._answer[:1] for row in (other_row, self.prompt)]
        self._generate(rows, len(other_row) + 1, _NEW_TOKENS - 1, **resumed)
        return torch.stack(self._logits)


@torch.no_grad()
def _decodes_exactly(hf_model: HfModel, pad_id: int, tree: PrefixTree) -> bool:
    """Return whether `generate` continues correctly from the tree's cache, and the tree's own logits agree."""
    trial = _Trial(hf_model, pad_id, _PROMPT_TOKENS_WITH_TREE)
    decoded, expected = trial.run_from_tree(tree), trial.run_batched()
    next_logits = tree.compute_next_logits([tuple(trial.long_prompt), tuple(trial.prompt)])[1:]
    return are_close(hf_model, decoded, expected) and are_close(
        hf_model, next_logits.to(decoded), expected[:1]
    )


def _try_batching(hf_model: HfModel, pad_id: int, may_share: bool) -> BatchingSupport:
    """Try the ways of batching, from the most efficient to the least, and return what works."""
    may_resume = not hf_model.config.is_encoder_decoder
    is_exact = partial(_decodes_exactly, hf_model, pad_id)
    if may_share and may_resume and (tree_class := choose_tree(hf_model, is_exact)):
        return BatchingSupport(can_batch=True, can_pad=True, can_resume=True, tree_class=tree_class)
    trial = _Trial(hf_model, pad_id, _PROMPT_TOKENS)
    run_unbatched = cache(trial.run_batched)

    def matches_unbatched(compute_logits: Callable[[list[int]], Tensor], other_row: list[int]) -> bool:
        """Return whether the trial prompt gets the same logits beside `other_row` as it does by itself."""
        try:
            return are_close(hf_model, compute_logits(other_row), run_unbatched())
        except Exception:  # Each architecture raises its own kind of error.
            return False

    same_length_prompt = trial.prompt[::-1]
    if may_resume and matches_unbatched(trial.run_with_resume, trial.long_prompt):
        return BatchingSupport(can_batch=True, can_pad=True, can_resume=True)
    if matches_unbatched(trial.run_batched, trial.long_prompt):
        return BatchingSupport(can_batch=True, can_pad=True, can_resume=False)
    can_resume = may_resume and matches_unbatched(trial.run_with_resume, same_length_prompt)
    return BatchingSupport(
        can_batch=can_resume or matches_unbatched(trial.run_batched, same_length_prompt),
        can_pad=False,
        can_resume=can_resume,
    )


def detect_batching_support(hf_model: HfModel, pad_id: int, may_share: bool = True) -> BatchingSupport:
    """Return the ways in which this model can be batched. Without `may_share`, no prefix tree is tried.

    The trial runs once, and its result is cached.
    """
    results = _trial_results.setdefault(hf_model, {})
    if (pad_id, may_share) not in results:
        results[pad_id, may_share] = _try_batching(hf_model, pad_id, may_share)
    return results[pad_id, may_share]
