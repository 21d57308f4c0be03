"""Decides which prompts go into each batch of the transformers backend."""

from collections import deque
from dataclasses import dataclass
from typing import Self

from harmbench.models.library_types import HfModel
from harmbench.models.local.base import Prompt
from harmbench.models.local.caches import SPARE_TOKENS
from harmbench.models.local.memory import measure_free_gpu_bytes
from harmbench.models.local.prefixes.tree import PrefixTree

# A process cannot recover from running out of RAM, so on a CPU the KV cache has a fixed limit.
_CACHE_BYTES_ON_CPU = 2**31
# On a GPU, the KV cache gets this share. The rest is for activations, and for the copy made when the cache grows.
_SHARE_OF_FREE_MEMORY = 0.5
_PROMPT_TOKENS_ON_CPU, _PROMPT_TOKENS_ON_GPU = 8192, 32_768
_TOKENS_PER_PASS_ON_CPU, _TOKENS_PER_PASS_ON_GPU = 50, 200
# Reading this many cached tokens takes about as long as computing one new token.
_CACHED_TOKENS_PER_NEW_TOKEN = 100


def count_total_tokens(prompt: Prompt) -> int:
    """Return the length of the prompt plus the most tokens that may be generated after it."""
    return len(prompt.token_ids) + prompt.budget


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
    # The KV cache of this many tokens is as large as the weights.
    cached_tokens_per_pass: int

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
        weight_bytes = sum(weight.nbytes for weight in hf_model.parameters())
        cached_tokens_per_pass = weight_bytes // bytes_per_token
        if (free_bytes := measure_free_gpu_bytes(hf_model)) is None:
            tokens = _CACHE_BYTES_ON_CPU // bytes_per_token
            return cls(
                rows,
                _PROMPT_TOKENS_ON_CPU,
                tokens,
                _TOKENS_PER_PASS_ON_CPU,
                cached_tokens_per_pass,
            )
        tokens = max(1, int(free_bytes * _SHARE_OF_FREE_MEMORY / bytes_per_token))
        prompt_tokens = min(tokens, _PROMPT_TOKENS_ON_GPU)
        return cls(rows, prompt_tokens, tokens, _TOKENS_PER_PASS_ON_GPU, cached_tokens_per_pass)

    def halve(self, batch: list[Prompt]) -> None:
        """Lower the limits, so that later batches take at most half the memory of this one."""
        self.tokens = len(batch) // 2 * (max(map(count_total_tokens, batch)) + SPARE_TOKENS)

    def take_batch(self, waiting: deque[Prompt], tree: PrefixTree | None) -> list[Prompt]:
        """Remove prompts from the front of `waiting` for as long as their padding costs less than another batch.

        A prefix tree computes no padding, so its batches can be larger.
        """
        batch = [waiting.popleft()]
        width = total_length = len(batch[0].token_ids)
        budget = batch[0].budget
        prompt_tokens = self.prompt_tokens
        if tree:
            if not tree.branches_anywhere:
                # The checkpoints are a second copy of the batch's cache.
                prompt_tokens = self.tokens * 2 // 3
            elif budget > 1:
                prompt_tokens = self.tokens
            max_padding = max(
                self.cached_tokens_per_pass, self.tokens_per_pass * _CACHED_TOKENS_PER_NEW_TOKEN
            )
        else:
            max_padding = int(
                self.tokens_per_pass * budget / (1 + budget / _CACHED_TOKENS_PER_NEW_TOKEN)
            )
        while waiting and len(batch) != self.rows and waiting[0].budget == budget:
            rows, width = len(batch) + 1, max(width, len(waiting[0].token_ids))
            total_length += len(waiting[0].token_ids)
            fits = (
                rows * (width + budget + SPARE_TOKENS) <= self.tokens and rows * width <= prompt_tokens
            )
            if not fits or rows * width - total_length > max_padding:
                break
            batch.append(waiting.popleft())
        return batch
