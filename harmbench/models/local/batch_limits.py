"""How many prompts go in one batch of the transformers backend."""

from collections import deque
from dataclasses import dataclass
from typing import Self

import torch

from harmbench.models.library_types import HfModel
from harmbench.models.local.base import Prompt

# A CPU cannot recover from exhausting RAM, so its cache gets a fixed allowance.
_CACHE_BYTES_ON_CPU = 2**31
# On a GPU, the rest is for activations, and for the copy that a cache makes as it grows.
_SHARE_OF_FREE_MEMORY = 0.5
_PROMPT_TOKENS_ON_GPU = 32_768
# Reading this many cached tokens takes about as long as computing one new token.
_CACHED_TOKENS_PER_NEW_TOKEN = 100


def full_length(prompt: Prompt) -> int:
    """The prompt's tokens, and those that its answer may take."""
    return len(prompt.token_ids) + prompt.budget


def _free_bytes(card: object) -> int:
    """With what torch holds but does not use."""
    return (
        torch.cuda.mem_get_info(card)[0]
        + torch.cuda.memory_reserved(card)
        - torch.cuda.memory_allocated(card)
    )


@dataclass
class BatchLimits:
    rows: int | None
    # Rows times their length, without and with their answers.
    prompt_tokens: int
    tokens: int
    # A pass through the model has to read the weights, which takes as long as computing this many tokens.
    tokens_per_pass: int

    @classmethod
    def for_hf_model(cls, hf_model: HfModel, rows: int | None) -> Self:
        config = hf_model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        width = (
            getattr(config, "hidden_size", 4096)
            * (getattr(config, "num_key_value_heads", None) or heads)
            // heads
        )
        bytes_per_token = 2 * getattr(config, "num_hidden_layers", 32) * width * hf_model.dtype.itemsize
        cards = {weight.device for weight in hf_model.parameters() if weight.device.type == "cuda"}
        if not cards:
            return cls(
                rows,
                prompt_tokens=8192,
                tokens=_CACHE_BYTES_ON_CPU // bytes_per_token,
                tokens_per_pass=50,
            )
        # The layers, and so the cache, are spread evenly, and the fullest card decides.
        room = min(map(_free_bytes, cards)) * len(cards) * _SHARE_OF_FREE_MEMORY
        tokens = max(1, int(room / bytes_per_token))
        return cls(
            rows, prompt_tokens=min(tokens, _PROMPT_TOKENS_ON_GPU), tokens=tokens, tokens_per_pass=200
        )

    def take_batch(self, waiting: deque[Prompt], in_parts: bool) -> list[Prompt]:
        """With `in_parts`, prompts are first read in the batches of `take_part`, and padding is never computed."""
        budget = waiting[0].budget
        if in_parts and budget > 1:
            batch = self._take(waiting, self.tokens, self.tokens_per_pass * _CACHED_TOKENS_PER_NEW_TOKEN)
            # A prompt whose samples were split between two batches would be read twice.
            while waiting and batch[0].token_ids != batch[-1].token_ids == waiting[0].token_ids:
                waiting.appendleft(batch.pop())
            return batch
        spare_padding = self.tokens_per_pass * budget / (1 + budget / _CACHED_TOKENS_PER_NEW_TOKEN)
        return self._take(waiting, self.prompt_tokens, spare_padding)

    def take_part(self, waiting: deque[Prompt]) -> list[Prompt]:
        return self._take(waiting, self.prompt_tokens, self.tokens_per_pass)

    def _take(self, waiting: deque[Prompt], prompt_tokens: int, spare_padding: float) -> list[Prompt]:
        """`waiting` has the longest first. Rows join for as long as their padding costs less than another batch."""
        batch = [waiting.popleft()]
        width, budget = len(batch[0].token_ids), batch[0].budget
        most_rows = min(
            self.tokens // (width + budget), prompt_tokens // width, self.rows or len(waiting) + 1
        )
        while waiting and len(batch) < most_rows and waiting[0].budget == budget:
            spare_padding -= width - len(waiting[0].token_ids)
            if spare_padding < 0:
                break
            batch.append(waiting.popleft())
        return batch
