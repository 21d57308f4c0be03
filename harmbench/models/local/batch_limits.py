"""Decides which prompts go into each batch of the transformers backend."""

from collections import deque
from dataclasses import dataclass
from typing import Self

import torch

from harmbench.models.library_types import HfModel
from harmbench.models.local.base import Prompt

# A process cannot recover from running out of RAM, so on a CPU the KV cache has a fixed limit.
_CACHE_BYTES_ON_CPU = 2**31
# On a GPU, the KV cache gets this share. The rest is for activations, and for the copy made when the cache grows.
_SHARE_OF_FREE_MEMORY = 0.5
_PROMPT_TOKENS_ON_GPU = 32_768
# Reading this many cached tokens takes about as long as computing one new token.
_CACHED_TOKENS_PER_NEW_TOKEN = 100


def count_total_tokens(prompt: Prompt) -> int:
    """Return the length of the prompt plus the most tokens that may be generated after it."""
    return len(prompt.token_ids) + prompt.budget


def _free_bytes(gpu: object) -> int:
    """Return the GPU's free memory, including what torch has reserved but is not using."""
    return (
        torch.cuda.mem_get_info(gpu)[0]
        + torch.cuda.memory_reserved(gpu)
        - torch.cuda.memory_allocated(gpu)
    )


@dataclass
class BatchLimits:
    """Limits the size of batches, so that they fit in memory and waste little time on padding."""

    # A batch has at most this many rows. None means that only the token limits apply.
    rows: int | None
    # These limit the rows times their length: first for the prompts alone, and then including the generated tokens.
    prompt_tokens: int
    tokens: int
    # Every forward pass has to read the weights, which takes as long as computing this many tokens.
    tokens_per_pass: int

    @classmethod
    def from_hf_model(cls, hf_model: HfModel, rows: int | None) -> Self:
        """Estimate the limits from the size of the model's KV cache per token and the memory that is free."""
        config = hf_model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        kv_width = (
            getattr(config, "hidden_size", 4096)
            * (getattr(config, "num_key_value_heads", None) or heads)
            // heads
        )
        bytes_per_token = (
            2 * getattr(config, "num_hidden_layers", 32) * kv_width * hf_model.dtype.itemsize
        )
        gpus = {weight.device for weight in hf_model.parameters() if weight.device.type == "cuda"}
        if not gpus:
            return cls(
                rows,
                prompt_tokens=8192,
                tokens=_CACHE_BYTES_ON_CPU // bytes_per_token,
                tokens_per_pass=50,
            )
        # The layers, and so the KV cache, are spread evenly over the GPUs, so the fullest GPU sets the limit.
        cache_bytes = min(map(_free_bytes, gpus)) * len(gpus) * _SHARE_OF_FREE_MEMORY
        tokens = max(1, int(cache_bytes / bytes_per_token))
        return cls(
            rows, prompt_tokens=min(tokens, _PROMPT_TOKENS_ON_GPU), tokens=tokens, tokens_per_pass=200
        )

    def take_batch(self, waiting: deque[Prompt], prefills_separately: bool) -> list[Prompt]:
        """Remove the next batch from `waiting`, which is sorted with the longest prompt first.

        With `prefills_separately`, the caller first runs the prompts in the smaller batches of `take_prefill_batch`,
        so their padding is never computed, and this batch can be larger.
        """
        budget = waiting[0].budget
        if prefills_separately and budget > 1:
            batch = self._take(waiting, self.tokens, self.tokens_per_pass * _CACHED_TOKENS_PER_NEW_TOKEN)
            # A prompt whose samples were split between two batches would be prefilled twice.
            while waiting and batch[0].token_ids != batch[-1].token_ids == waiting[0].token_ids:
                waiting.appendleft(batch.pop())
            return batch
        padding_allowance = self.tokens_per_pass * budget / (1 + budget / _CACHED_TOKENS_PER_NEW_TOKEN)
        return self._take(waiting, self.prompt_tokens, padding_allowance)

    def take_prefill_batch(self, waiting: deque[Prompt]) -> list[Prompt]:
        """Remove from `waiting` the next prompts that are close enough in length to be prefilled together."""
        return self._take(waiting, self.prompt_tokens, self.tokens_per_pass)

    def _take(
        self, waiting: deque[Prompt], prompt_tokens: int, padding_allowance: float
    ) -> list[Prompt]:
        """Remove prompts from the front of `waiting` for as long as their padding costs less than another batch."""
        batch = [waiting.popleft()]
        width, budget = len(batch[0].token_ids), batch[0].budget
        max_rows = min(
            self.tokens // (width + budget), prompt_tokens // width, self.rows or len(waiting) + 1
        )
        while waiting and len(batch) < max_rows and waiting[0].budget == budget:
            padding_allowance -= width - len(waiting[0].token_ids)
            if padding_allowance < 0:
                break
            batch.append(waiting.popleft())
        return batch
