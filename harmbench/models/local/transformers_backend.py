"""Generation with transformers: batches of similar length, which shrink when memory runs out."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, groupby, islice
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, TopPLogitsWarper

from harmbench.models.interface import NOT_FINITE, Decoding
from harmbench.models.library_types import HfModel
from harmbench.models.local.base import Continuation, Finish, LocalModel, Prompt
from harmbench.models.local.batch_limits import BatchLimits, full_length
from harmbench.models.local.batching import Batching, safe_batching
from harmbench.models.local.caches import (
    Cache,
    SharedStarts,
    cache_in,
    has_plain_cache,
    joined,
    rope_switch,
)
from harmbench.models.local.hf_models import load_weights
from harmbench.models.local.kernels import without_cudnn_attention
from harmbench.models.local.matmul import faster_matmul
from harmbench.models.local.memory import fits_in_memory
from harmbench.models.local.reuse import load_once
from harmbench.support.console import warn

# After each round, finished rows are handed over and leave the batch.
_TOKENS_PER_ROUND = 16


@dataclass
class BatchRow:
    prompt: Prompt
    generated: list[int] = field(default_factory=list)
    top_logprobs: Sequence[tuple[int, float]] = ()
    random_source: torch.Generator | None = None
    # For each token of this round, whether its scores were finite.
    finite: list[torch.Tensor] = field(default_factory=list)
    done: bool = False


def _adjust_scores(
    rows: list[BatchRow],
    decoding: Decoding,
    prompt_width: int,
    input_ids: torch.Tensor,
    scores: torch.Tensor,
) -> torch.Tensor:
    """A logits processor. The largest score that it returns is the next token."""
    for row, is_finite in zip(rows, scores.amax(-1).isfinite(), strict=True):
        row.finite.append(is_finite)
    if decoding.top_logprobs and not rows[0].top_logprobs:
        best = scores.topk(min(decoding.top_logprobs, scores.shape[-1])).indices.tolist()
        for row, likeliest, logprobs in zip(rows, best, scores.log_softmax(-1), strict=True):
            tokens = list(dict.fromkeys([*likeliest, *row.prompt.scored_ids]))
            row.top_logprobs = list(zip(tokens, logprobs[tokens].tolist(), strict=True))
    if decoding.frequency_penalty or decoding.presence_penalty:
        answer = input_ids[:, prompt_width:]
        counts = torch.zeros_like(scores).scatter_add_(
            1, answer, torch.ones_like(answer, dtype=scores.dtype)
        )
        scores = scores - decoding.frequency_penalty * counts - decoding.presence_penalty * (counts > 0)
    if not decoding.temperature:
        return scores
    scores = TopPLogitsWarper(decoding.top_p)(input_ids, scores / decoding.temperature)
    # Gumbel noise from a generator per row makes a seeded sample independent of its batch.
    for row in rows:
        if row.prompt.request.seed is not None and row.random_source is None:
            row.random_source = torch.Generator(scores.device).manual_seed(row.prompt.request.seed)
    noise = [torch.empty_like(scores[0]).exponential_(generator=row.random_source) for row in rows]
    return scores - torch.stack(noise).log()


def scoring_options(rows: list[BatchRow], decoding: Decoding, answer_start: int) -> dict[str, Any]:
    """The arguments that make `generate` choose tokens as `decoding` says."""
    processor = partial(_adjust_scores, rows, decoding, answer_start)
    return {"do_sample": False, "logits_processor": LogitsProcessorList([processor])}


class TransformersModel(LocalModel):
    backend = "transformers"

    def _load(self) -> HfModel:
        return load_once(load_weights, self.spec)

    @cached_property
    def hf_model(self) -> HfModel:
        hf_model = self._load()
        shipped = hf_model.generation_config
        # Keep only the special tokens: a shipped repetition penalty would change even greedy output.
        hf_model.generation_config = GenerationConfig(
            eos_token_id=shipped.eos_token_id,
            decoder_start_token_id=shipped.decoder_start_token_id,
            use_cache=True,
        )
        return hf_model

    @property
    def vocabulary_size(self) -> int | None:
        """An adapter may have added to it."""
        return len(self.hf_model.get_input_embeddings().weight)

    @cached_property
    def _end_ids(self) -> list[int]:
        shipped = self.hf_model.generation_config.eos_token_id
        return sorted(
            {*(shipped if isinstance(shipped, list) else [shipped]), *self.codec.end_ids} - {None}
        )

    @cached_property
    def _pad_id(self) -> int:
        """Any token will do under the mask, provided that the model has it."""
        given = self.codec.tokenizer.pad_token_id or 0
        return given if 0 <= given < (self.vocabulary_size or given + 1) else 0

    @cached_property
    def _special_tokens(self) -> dict[str, Any]:
        """For `generate`. Entries that share a network may differ in them."""
        return {"eos_token_id": self._end_ids or None, "pad_token_id": self._pad_id}

    @cached_property
    def _limits(self) -> BatchLimits:
        return BatchLimits.for_hf_model(self.hf_model, self.spec.batch_size)

    @cached_property
    def _batching(self) -> Batching:
        return safe_batching(self.hf_model, self._pad_id)

    @cached_property
    def _reads_in_parts(self) -> bool:
        return self._batching.pads and self._batching.resumes and has_plain_cache(self.hf_model)

    def _continue(self, prompts: list[Prompt], decoding: Decoding, finish: Finish) -> None:
        switch = rope_switch(self.config)
        short = [prompt for prompt in prompts if full_length(prompt) <= switch]
        long = [prompt for prompt in prompts if len(prompt.token_ids) > switch]
        # A row that gets there half-way would take the rest of its batch with it.
        alone = [[prompt] for prompt in prompts if len(prompt.token_ids) <= switch < full_length(prompt)]
        with faster_matmul(self.hf_model), without_cudnn_attention():
            for group in filter(None, [long, *alone, short]):
                for mates in self._batch_mates(group):
                    self._continue_together(mates, decoding, finish, shares_starts=group is short)

    def _batch_mates(self, prompts: list[Prompt]) -> list[list[Prompt]]:
        """Groups within which a row's answer does not depend on the others."""
        if self._batching.pads:
            return [prompts]
        groups = defaultdict(list)
        for prompt in prompts:
            groups[len(prompt.token_ids) if self._batching.mixes else prompt.index].append(prompt)
        return list(groups.values())

    def _continue_together(
        self, prompts: list[Prompt], decoding: Decoding, finish: Finish, shares_starts: bool
    ) -> None:
        same_prompt = defaultdict(list)
        for prompt in prompts:
            same_prompt[tuple(prompt.token_ids)].append(prompt)
        # Longest first, so that any memory trouble shows at the start. The samples of a prompt stay together.
        waiting = deque(
            one
            for token_ids in sorted(same_prompt, key=len, reverse=True)
            for one in same_prompt[token_ids]
        )
        starts = SharedStarts(self.hf_model)
        if self._reads_in_parts and shares_starts:
            fits_in_memory(partial(starts.compute, list(map(list, same_prompt))))
        while waiting:
            rows = [
                BatchRow(prompt) for prompt in self._limits.take_batch(waiting, self._reads_in_parts)
            ]
            if fits_in_memory(partial(self._run_batch, starts, rows, decoding, finish)):
                continue
            if len(rows) == 1:
                finish(rows[0].prompt, Continuation(error="out of memory, even with a batch of one"))
            else:
                warn(
                    f"Out of memory with a batch of {len(rows)}. Retrying it in batches of {len(rows) // 2}."
                )
                self._limits.tokens = len(rows) // 2 * full_length(rows[0].prompt)
                waiting.extendleft(row.prompt for row in reversed(rows) if not row.done)

    def _run_batch(
        self, starts: SharedStarts, rows: list[BatchRow], decoding: Decoding, finish: Finish
    ) -> None:
        # The cache keeps its padding even after the longest prompt has left.
        width = len(rows[0].prompt.token_ids)
        cache: Cache = {}
        if self._reads_in_parts:
            cache = self._read_prompts(starts, rows, decoding, finish)
        # Without a cache that we can take rows out of, the rows start afresh and run to their end.
        resumable = self._batching.resumes
        while rows := [row for row in rows if not row.done]:
            remaining = rows[0].prompt.budget - len(rows[0].generated)
            tokens = min(remaining, _TOKENS_PER_ROUND) if resumable else remaining
            cache = self._round(rows, width, cache, tokens, decoding, finish)
            resumable = bool(cache)

    def _read_prompts(
        self, starts: SharedStarts, rows: list[BatchRow], decoding: Decoding, finish: Finish
    ) -> Cache:
        """Get each row's first token among rows of its own length, then join their caches."""
        groups = [list(same) for _, same in groupby(rows, lambda row: row.prompt.token_ids)]
        waiting, unread = deque(same[0].prompt for same in groups), iter(groups)
        parts = []
        while waiting:
            prompts = [prompt.token_ids for prompt in self._limits.take_part(waiting)]
            own_groups, width = list(islice(unread, len(prompts))), len(prompts[0])
            part, cache = list(chain(*own_groups)), starts.cache_for(prompts, width)
            if len(part) > len(prompts):
                cache = self._read_once(prompts, list(map(len, own_groups)), cache)
            cache = self._round(part, width, cache, 1, decoding, finish)
            if not all(row.done for row in part):
                parts.append(cache)
        width = len(rows[0].prompt.token_ids)
        return {name: joined([cache[name] for cache in parts], width) for name in next(iter(parts), {})}

    def _read_once(self, prompts: list[list[int]], copies: list[int], cache: Cache) -> Cache:
        """A cache with so many rows for each prompt. It lacks the last token, which gives a row its first scores."""
        width = len(prompts[0])
        if width == 1:
            return {}
        inputs = self._padded(prompts, width) | cache | self._special_tokens
        output = self.hf_model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
        cache = cache_in(output)
        for value in cache.values():
            value.crop(-1)
            value.reorder_cache(torch.arange(len(prompts)).repeat_interleave(torch.tensor(copies)))
        return cache

    def _round(
        self,
        rows: list[BatchRow],
        prompt_width: int,
        cache: Cache,
        tokens: int,
        decoding: Decoding,
        finish: Finish,
    ) -> Cache:
        """Add up to `tokens` to each row. Returns the cache of the rows that go on."""
        width = prompt_width + len(rows[0].generated)
        answer_start, first_new = (1, 1) if self.config.is_encoder_decoder else (prompt_width, width)
        output = self.hf_model.generate(
            **self._padded([row.prompt.token_ids + row.generated for row in rows], width),
            **cache,
            **self._special_tokens,
            **scoring_options(rows, decoding, answer_start),
            max_new_tokens=tokens,
            return_dict_in_generate=True,
        )
        for row, new_tokens in zip(rows, output.sequences[:, first_new:].tolist(), strict=True):
            self._extend(row, new_tokens, decoding, finish)
        going_on = [index for index, row in enumerate(rows) if not row.done]
        cache = cache_in(output)
        if 0 < len(going_on) < len(rows):
            for value in cache.values():
                value.reorder_cache(torch.tensor(going_on))
        return cache

    def _padded(self, sequences: list[list[int]], width: int) -> dict[str, torch.Tensor]:
        input_ids = [[self._pad_id] * (width - len(tokens)) + tokens for tokens in sequences]
        attended = [[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in sequences]
        device = self.hf_model.device
        return {
            "input_ids": torch.tensor(input_ids, device=device),
            "attention_mask": torch.tensor(attended, device=device),
        }

    def _has_met(self, stop: str, row: BatchRow) -> bool:
        # A token is at least one byte, so a new stop string lies within this many of the last tokens.
        if stop not in self.codec.decode(row.generated[-len(stop.encode()) - 1 :]):
            return False
        # One in the reasoning does not count.
        return stop in self.reader.read(row.prompt.expected, row.generated, "length").text

    def _extend(self, row: BatchRow, new_tokens: list[int], decoding: Decoding, finish: Finish) -> None:
        finite, row.finite = torch.stack(row.finite).tolist(), []
        for token, is_finite in zip(new_tokens, finite, strict=False):
            if not is_finite:
                row.done = True
                finish(row.prompt, Continuation(error=NOT_FINITE))
                return
            row.generated.append(token)
            ended = token in self._end_ids or any(self._has_met(stop, row) for stop in decoding.stop)
            if ended or len(row.generated) == row.prompt.budget:
                row.done = True
                finish(row.prompt, Continuation(row.generated, not ended, row.top_logprobs))
                return
