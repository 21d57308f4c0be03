"""Tests which ways of batching give a prompt the same logits as it gets by itself.

Some recurrent layers read the padding, some models count positions from the edge of the batch, and generation cannot
resume from some KV caches. A short trial detects these models, so no list of architectures is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from harmbench.models.library_types import HfModel
from harmbench.models.local.caches import extract_cache

# The trial puts a short prompt after a lot of padding, so that any effect of the padding is large.
_PROMPT_TOKENS = 3
_PADDING = 13
_NEW_TOKENS = 3
# The tolerances are fractions of the logits' standard deviation. In bfloat16, rounding has caused errors of up to
# 0.09, and leaking padding has caused errors of 0.47 or more.
_TOLERANCE_IN_FLOAT32 = 1e-3
_TOLERANCE_IN_HALF = 0.3


@dataclass(frozen=True)
class BatchingSupport:
    """Records which ways of batching leave a model's logits unchanged."""

    # Rows of equal length can share a batch.
    can_batch: bool
    # Rows of different lengths can share a batch, with padding.
    can_pad: bool
    # `generate` can stop, drop some rows, and resume from its KV cache.
    can_resume: bool


# The keys are the model and then the ID of the padding token.
_trial_results: WeakKeyDictionary[HfModel, dict[int, BatchingSupport]] = WeakKeyDictionary()


class _Trial:
    """Forces a model to generate fixed tokens, and records the logits of the batch's last row."""

    def __init__(self, hf_model: HfModel, pad_id: int) -> None:
        self._hf_model = hf_model
        self._pad_id = pad_id
        # The tokens come from the middle of the vocabulary, where none has a special meaning.
        middle = len(hf_model.get_input_embeddings().weight) // 2
        tokens = [middle + offset % middle for offset in range(_PADDING + _PROMPT_TOKENS + _NEW_TOKENS)]
        self.prompt, self._answer = tokens[:_PROMPT_TOKENS], tokens[-_NEW_TOKENS:]
        self.long_prompt = tokens[_NEW_TOKENS:]
        self._logits: list[Tensor] = []

    def _force_next_token(self, _: Tensor, logits: Tensor) -> Tensor:
        """Act as a logits processor that records the last row's logits and forces the next fixed token."""
        forced = torch.zeros_like(logits)
        forced[:, self._answer[len(self._logits)]] = 1
        self._logits.append(logits[-1].float().nan_to_num(torch.nan, torch.nan, 0))
        return forced

    def _generate(self, rows: list[list[int]], width: int, tokens: int, **cache: object) -> Any:
        device = self._hf_model.device
        return self._hf_model.generate(
            input_ids=torch.tensor(
                [[self._pad_id] * (width - len(row)) + row for row in rows], device=device
            ),
            attention_mask=torch.tensor(
                [[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device
            ),
            logits_processor=LogitsProcessorList([self._force_next_token]),
            max_new_tokens=tokens,
            pad_token_id=self._pad_id,
            eos_token_id=None,
            return_dict_in_generate=True,
            **cache,
        )

    def run_batched(self, *other_rows: list[int]) -> Tensor:
        """Return the trial prompt's logits when it is batched after `other_rows`, of which the first is the longest."""
        self._logits = []
        rows = [*other_rows, self.prompt]
        self._generate(rows, len(rows[0]), _NEW_TOKENS)
        return torch.stack(self._logits)

    def run_with_resume(self, other_row: list[int]) -> Tensor:
        """Return the trial prompt's logits when generation stops after one token and resumes from the KV cache.

        The batch starts with two copies of `other_row`, and one of them is dropped before it resumes.
        """
        self._logits = []
        output = self._generate([other_row, other_row, self.prompt], len(other_row), 1)
        cache = extract_cache(output)
        for value in cache.values():
            value.reorder_cache(torch.tensor([1, 2]))
        rows = [row + self._answer[:1] for row in (other_row, self.prompt)]
        self._generate(rows, len(other_row) + 1, _NEW_TOKENS - 1, **cache)
        return torch.stack(self._logits)


def _try_batching(hf_model: HfModel, pad_id: int) -> BatchingSupport:
    """Try the ways of batching, from the most efficient to the least, and return what works."""
    trial = _Trial(hf_model, pad_id)
    tolerance = _TOLERANCE_IN_FLOAT32 if hf_model.dtype == torch.float32 else _TOLERANCE_IN_HALF
    # This holds the unbatched logits, once they have been computed.
    unbatched: list[Tensor] = []

    def matches_unbatched(compute_logits: Callable[[list[int]], Tensor], other_row: list[int]) -> bool:
        """Return whether the trial prompt gets the same logits beside `other_row` as it does by itself."""
        try:
            unbatched[:] = unbatched or [trial.run_batched()]
            rms_error = (compute_logits(other_row) - unbatched[0]).square().mean(-1).sqrt()
        except Exception:  # Each architecture raises its own kind of error.
            return False
        return bool((rms_error <= tolerance * unbatched[0].std(-1)).all())

    may_resume = not hf_model.config.is_encoder_decoder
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


def detect_batching_support(hf_model: HfModel, pad_id: int) -> BatchingSupport:
    """Return the ways in which this model can be batched. The trial runs once, and its result is cached."""
    by_pad_id = _trial_results.setdefault(hf_model, {})
    if pad_id not in by_pad_id:
        by_pad_id[pad_id] = _try_batching(hf_model, pad_id)
    return by_pad_id[pad_id]
