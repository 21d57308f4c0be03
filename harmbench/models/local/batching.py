"""Tries which ways of batching leave a model's scores as they are for a prompt alone.

Some recurrent layers read the padding, some models count positions from the edge of the batch, and some caches
cannot be taken up again. A trial finds these without a list of architectures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from harmbench.models.library_types import HfModel
from harmbench.models.local.caches import cache_in

# A short prompt behind much padding, so that any leak is large.
_PROMPT_TOKENS = 3
_PADDING = 13
_NEW_TOKENS = 3
# As a share of the scores' spread. In bfloat16, rounding has given up to 0.09, and a leak 0.47 or more.
_TOLERANCE_IN_FLOAT32 = 1e-3
_TOLERANCE_IN_HALF = 0.3


@dataclass(frozen=True)
class Batching:
    # Whether rows of one length can share a batch, and whether rows of any length can.
    mixes: bool
    pads: bool
    # Whether `generate` can stop, lose rows, and go on from its cache.
    resumes: bool


_tried: WeakKeyDictionary[HfModel, dict[int, Batching]] = WeakKeyDictionary()


class _Trial:
    """Generates a fixed text, and notes the scores of the batch's last row."""

    def __init__(self, hf_model: HfModel, pad_id: int) -> None:
        self._hf_model = hf_model
        self._pad_id = pad_id
        # From the middle of the vocabulary, where no token has a special meaning.
        middle = len(hf_model.get_input_embeddings().weight) // 2
        tokens = [middle + offset % middle for offset in range(_PADDING + _PROMPT_TOKENS + _NEW_TOKENS)]
        self.prompt, self._answer = tokens[:_PROMPT_TOKENS], tokens[-_NEW_TOKENS:]
        self.long_prompt = tokens[_NEW_TOKENS:]
        self._scores: list[Tensor] = []

    def _dictate(self, _: Tensor, scores: Tensor) -> Tensor:
        chosen = torch.zeros_like(scores)
        chosen[:, self._answer[len(self._scores)]] = 1
        self._scores.append(scores[-1].float().nan_to_num(torch.nan, torch.nan, 0))
        return chosen

    def _generate(self, rows: list[list[int]], width: int, tokens: int, **cache: object) -> Any:
        device = self._hf_model.device
        return self._hf_model.generate(
            input_ids=torch.tensor(
                [[self._pad_id] * (width - len(row)) + row for row in rows], device=device
            ),
            attention_mask=torch.tensor(
                [[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device
            ),
            logits_processor=LogitsProcessorList([self._dictate]),
            max_new_tokens=tokens,
            pad_token_id=self._pad_id,
            eos_token_id=None,
            return_dict_in_generate=True,
            **cache,
        )

    def scores_behind(self, *mates: list[int]) -> Tensor:
        self._scores = []
        rows = [*mates, self.prompt]
        self._generate(rows, len(rows[0]), _NEW_TOKENS)
        return torch.stack(self._scores)

    def scores_after_a_pause(self, mate: list[int]) -> Tensor:
        """One of two mates leaves after the first token."""
        self._scores = []
        output = self._generate([mate, mate, self.prompt], len(mate), 1)
        cache = cache_in(output)
        for value in cache.values():
            value.reorder_cache(torch.tensor([1, 2]))
        rows = [row + self._answer[:1] for row in (mate, self.prompt)]
        self._generate(rows, len(mate) + 1, _NEW_TOKENS - 1, **cache)
        return torch.stack(self._scores)


def _try_batching(hf_model: HfModel, pad_id: int) -> Batching:
    trial = _Trial(hf_model, pad_id)
    tolerance = _TOLERANCE_IN_FLOAT32 if hf_model.dtype == torch.float32 else _TOLERANCE_IN_HALF
    alone: list[Tensor] = []

    def is_as_alone(scores_with: Callable[[list[int]], Tensor], mate: list[int]) -> bool:
        try:
            alone[:] = alone or [trial.scores_behind()]
            gap = (scores_with(mate) - alone[0]).square().mean(-1).sqrt()
        except Exception:  # each architecture fails in its own way
            return False
        return bool((gap <= tolerance * alone[0].std(-1)).all())

    can_resume, equal = not hf_model.config.is_encoder_decoder, trial.prompt[::-1]
    if can_resume and is_as_alone(trial.scores_after_a_pause, trial.long_prompt):
        return Batching(mixes=True, pads=True, resumes=True)
    if is_as_alone(trial.scores_behind, trial.long_prompt):
        return Batching(mixes=True, pads=True, resumes=False)
    resumes = can_resume and is_as_alone(trial.scores_after_a_pause, equal)
    return Batching(
        mixes=resumes or is_as_alone(trial.scores_behind, equal), pads=False, resumes=resumes
    )


def safe_batching(hf_model: HfModel, pad_id: int) -> Batching:
    """How this network may be batched. It is tried once."""
    known = _tried.setdefault(hf_model, {})
    if pad_id not in known:
        known[pad_id] = _try_batching(hf_model, pad_id)
    return known[pad_id]
