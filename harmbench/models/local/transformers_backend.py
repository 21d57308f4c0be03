"""Generates text with transformers, in batches of similar length that shrink when memory runs out.

If the model allows it, a prefix tree reads the batch's prompts, and computes what they share only once. The batch is
then decoded in rounds of a few tokens, and finished rows leave the batch after each round.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, TopPLogitsWarper

from harmbench.models.interface import NOT_FINITE, Decoding
from harmbench.models.library_types import HfModel
from harmbench.models.local.base import BackendOutput, FinishCallback, LocalModel, Prompt
from harmbench.models.local.batch_limits import BatchLimits, count_total_tokens
from harmbench.models.local.batching import BatchingSupport, detect_batching_support
from harmbench.models.local.caches import CacheArguments, extract_cache, get_rope_threshold, pad_left
from harmbench.models.local.hf_models import load_weights
from harmbench.models.local.kernels import disable_cudnn_attention
from harmbench.models.local.matmul import use_fast_matmul
from harmbench.models.local.memory import try_within_memory
from harmbench.models.local.prefixes.packed import PackedTree
from harmbench.models.local.prefixes.tree import PrefixTree
from harmbench.models.local.reuse import load_once
from harmbench.support.console import warn

# After each round of this many tokens, finished rows are delivered and leave the batch.
_TOKENS_PER_ROUND = 16


@dataclass
class BatchRow:
    """Holds the state of one prompt while its tokens are being generated."""

    prompt: Prompt
    generated: list[int] = field(default_factory=list)
    top_logprobs: Sequence[tuple[int, float]] = ()
    generator: torch.Generator | None = None
    # This records, for each token of the current round, whether its logits were finite.
    finite: list[torch.Tensor] = field(default_factory=list)
    done: bool = False


def _process_logits(
    rows: list[BatchRow],
    decoding: Decoding,
    prompt_width: int,
    input_ids: torch.Tensor,
    logits: torch.Tensor,
) -> torch.Tensor:
    """Act as a logits processor that applies `decoding`, so that the argmax of its result is the next token.

    It also records in each row whether the logits were finite, and the first token's top log probabilities.
    """
    for row, is_finite in zip(rows, logits.amax(-1).isfinite(), strict=True):
        row.finite.append(is_finite)
    if decoding.top_logprobs and not rows[0].top_logprobs:
        top_ids = logits.topk(min(decoding.top_logprobs, logits.shape[-1])).indices.tolist()
        for row, row_top_ids, logprobs in zip(rows, top_ids, logits.log_softmax(-1), strict=True):
            tokens = list(dict.fromkeys([*row_top_ids, *row.prompt.scored_ids]))
            row.top_logprobs = list(zip(tokens, logprobs[tokens].tolist(), strict=True))
    if decoding.frequency_penalty or decoding.presence_penalty:
        answer = input_ids[:, prompt_width:]
        counts = torch.zeros_like(logits).scatter_add_(
            1, answer, torch.ones_like(answer, dtype=logits.dtype)
        )
        logits = logits - decoding.frequency_penalty * counts - decoding.presence_penalty * (counts > 0)
    if not decoding.temperature:
        return logits
    logits = TopPLogitsWarper(decoding.top_p)(input_ids, logits / decoding.temperature)
    # Gumbel noise from a generator per row makes a seeded sample independent of its batch.
    for row in rows:
        if row.prompt.request.seed is not None and row.generator is None:
            row.generator = torch.Generator(logits.device).manual_seed(row.prompt.request.seed)
    noise = [torch.empty_like(logits[0]).exponential_(generator=row.generator) for row in rows]
    return logits - torch.stack(noise).log()


def build_decoding_options(
    rows: list[BatchRow], decoding: Decoding, answer_start: int
) -> dict[str, Any]:
    """Return the arguments that make `generate` choose tokens as `decoding` says."""
    processor = partial(_process_logits, rows, decoding, answer_start)
    return {"do_sample": False, "logits_processor": LogitsProcessorList([processor])}


class TransformersModel(LocalModel):
    """Runs a text model with transformers."""

    backend = "transformers"
    _may_share_prefixes = True

    def _load(self) -> HfModel:
        return load_once(load_weights, self.spec)

    @cached_property
    def hf_model(self) -> HfModel:
        hf_model = self._load()
        saved_config = hf_model.generation_config
        # Only the special tokens are kept, since a checkpoint's repetition penalty would change even greedy output.
        hf_model.generation_config = GenerationConfig(
            eos_token_id=saved_config.eos_token_id,
            decoder_start_token_id=saved_config.decoder_start_token_id,
            use_cache=True,
        )
        return hf_model

    @property
    def vocabulary_size(self) -> int | None:
        """The number of rows in the loaded embeddings, which an adapter may have added to."""
        return len(self.hf_model.get_input_embeddings().weight)

    @cached_property
    def _end_ids(self) -> list[int]:
        saved_ids = self.hf_model.generation_config.eos_token_id
        return sorted(
            {*(saved_ids if isinstance(saved_ids, list) else [saved_ids]), *self.codec.end_ids} - {None}
        )

    @cached_property
    def _pad_id(self) -> int:
        """The token ID to pad with. Padding is masked, so any token that the model has an embedding for will do."""
        pad_id = self.codec.tokenizer.pad_token_id or 0
        return pad_id if 0 <= pad_id < (self.vocabulary_size or pad_id + 1) else 0

    @cached_property
    def _special_tokens(self) -> dict[str, Any]:
        """The special token arguments of `generate`. Entries that share a loaded model may differ in them."""
        return {"eos_token_id": self._end_ids or None, "pad_token_id": self._pad_id}

    @cached_property
    def _limits(self) -> BatchLimits:
        return BatchLimits.from_hf_model(self.hf_model, self.spec.batch_size)

    @cached_property
    def _batching(self) -> BatchingSupport:
        return detect_batching_support(self.hf_model, self._pad_id, self._may_share_prefixes)

    @cached_property
    def _prefix_tree(self) -> PrefixTree | None:
        """The prefixes that this model has read. It is None if the model has to read each prompt in full."""
        tree_class = self._batching.tree_class
        return tree_class(self.hf_model) if tree_class else None

    def _generate_tokens(
        self, prompts: list[Prompt], decoding: Decoding, finish: FinishCallback
    ) -> None:
        with use_fast_matmul(self.hf_model), disable_cudnn_attention():
            groups = defaultdict(list)
            for prompt in prompts:
                groups[self._get_batch_key(prompt)].append(prompt)
            for (tree, _), group in groups.items():
                if isinstance(tree, PackedTree):
                    self._generate_packed(tree, group, decoding, finish)
                else:
                    self._generate_in_batches(tree, group, decoding, finish)

    def _generate_packed(
        self, tree: PackedTree, prompts: list[Prompt], decoding: Decoding, finish: FinishCallback
    ) -> None:
        """Generate with the tree, and then redo without it the prompts whose logits were not finite.

        A mask cannot hide a NaN, so one prompt that overflows spoils those that are packed with it.
        """
        not_finite: list[Prompt] = []

        def finish_if_finite(prompt: Prompt, output: BackendOutput) -> None:
            if output.error == NOT_FINITE:
                tree.clear()
                not_finite.append(prompt)
            else:
                finish(prompt, output)

        self._generate_in_batches(tree, prompts, decoding, finish_if_finite)
        self._generate_in_batches(None, not_finite, decoding, finish)

    @cached_property
    def _rope_threshold(self) -> float:
        return get_rope_threshold(self.config)

    def _get_batch_key(self, prompt: Prompt) -> tuple[PrefixTree | None, object]:
        """Return the tree that can read this prompt, and a key that is equal for prompts that can share a batch."""
        length = len(prompt.token_ids)
        is_long = count_total_tokens(prompt) > self._rope_threshold
        # A row that crosses the LongRoPE threshold while generating would change the encoding of its whole batch.
        if not self._batching.can_batch or (is_long and length <= self._rope_threshold):
            return None, ("alone", prompt.index)
        tree = self._prefix_tree if length > 1 and not is_long else None
        return tree, (is_long, None if self._batching.can_pad else length)

    def _generate_in_batches(
        self, tree: PrefixTree | None, prompts: list[Prompt], decoding: Decoding, finish: FinishCallback
    ) -> None:
        """Generate for prompts that may share a batch. If a batch runs out of memory, retry it at half the size."""
        # Sorting by tokens keeps prompts with a common prefix together, which matters most when the answers are short.
        ordered = sorted(prompts, key=lambda prompt: prompt.token_ids)
        if not tree or prompts[0].budget > _TOKENS_PER_ROUND:
            # The longest prompts go first, so that running out of memory shows early.
            ordered.sort(key=lambda prompt: -len(prompt.token_ids))
        waiting, retried_alone = deque(ordered), None
        while waiting:
            rows = [BatchRow(prompt) for prompt in self._limits.take_batch(waiting, tree)]
            if try_within_memory(partial(self._run_batch, tree, rows, decoding, finish)):
                continue
            if tree:
                tree.shrink()
            if len(rows) > 1:
                warn(
                    f"Out of memory with a batch of {len(rows)}. Retrying it in batches of {len(rows) // 2}."
                )
                self._limits.halve([row.prompt for row in rows])
            elif tree and rows[0].prompt is not retried_alone:
                # The prompt may fit now that the tree is empty.
                retried_alone = rows[0].prompt
            else:
                finish(rows[0].prompt, BackendOutput(error="out of memory, even with a batch of one"))
                continue
            waiting.extendleft(row.prompt for row in reversed(rows) if not row.done)

    def _run_batch(
        self, tree: PrefixTree | None, rows: list[BatchRow], decoding: Decoding, finish: FinishCallback
    ) -> None:
        """Generate until every row of the batch is done."""
        if tree and rows[0].prompt.budget == 1:
            self._generate_one_token(tree, rows, decoding, finish)
            return
        # The KV cache keeps its padding even after the longest prompt has left the batch.
        width = max(len(row.prompt.token_ids) for row in rows)
        # A prompt's last token is left to `generate`, since it gives the logits of the first new token.
        cache = tree.build_cache([tuple(row.prompt.token_ids[:-1]) for row in rows]) if tree else {}
        # If generation cannot resume from the KV cache, the rows are recomputed and run to their end in one call.
        resumable = self._batching.can_resume
        while rows := [row for row in rows if not row.done]:
            remaining = rows[0].prompt.budget - len(rows[0].generated)
            tokens = min(remaining, _TOKENS_PER_ROUND) if resumable else remaining
            with tree.decoding() if tree else nullcontext():
                cache = self._decode_round(rows, width, cache, tokens, decoding, finish)
            resumable = bool(cache)

    @torch.no_grad()
    def _generate_one_token(
        self, tree: PrefixTree, rows: list[BatchRow], decoding: Decoding, finish: FinishCallback
    ) -> None:
        """Generate answers of a single token, such as a judge's. They need no KV cache of the whole batch."""
        logits = tree.compute_next_logits([tuple(row.prompt.token_ids) for row in rows]).float()
        no_answers = torch.zeros(len(rows), 0, dtype=torch.long, device=logits.device)
        tokens = _process_logits(rows, decoding, 0, no_answers, logits).argmax(-1)
        for row, token in zip(rows, tokens.tolist(), strict=True):
            self._append_tokens(row, [token], decoding, finish)

    def _decode_round(
        self,
        rows: list[BatchRow],
        prompt_width: int,
        cache: CacheArguments,
        max_new_tokens: int,
        decoding: Decoding,
        finish: FinishCallback,
    ) -> CacheArguments:
        """Generate up to `max_new_tokens` for each row, and return the KV cache of the rows that are not done."""
        width = prompt_width + len(rows[0].generated)
        # An encoder-decoder's output has only the decoder's start token before the answer, and not the prompt.
        answer_start, first_new = (1, 1) if self.config.is_encoder_decoder else (prompt_width, width)
        output = self.hf_model.generate(
            **pad_left(
                self.hf_model,
                [row.prompt.token_ids + row.generated for row in rows],
                width,
                self._pad_id,
            ),
            **cache,
            **self._special_tokens,
            **build_decoding_options(rows, decoding, answer_start),
            max_new_tokens=max_new_tokens,
            return_dict_in_generate=True,
        )
        for row, new_tokens in zip(rows, output.sequences[:, first_new:].tolist(), strict=True):
            self._append_tokens(row, new_tokens, decoding, finish)
        unfinished = [index for index, row in enumerate(rows) if not row.done]
        cache = extract_cache(output)
        if 0 < len(unfinished) < len(rows):
            for value in cache.values():
                value.reorder_cache(torch.tensor(unfinished))
        return cache

    def _has_reached_stop(self, stop: str, row: BatchRow) -> bool:
        """Return whether the row's answer has just reached the stop string."""
        # Every token has at least one byte, so a new stop string must be within this many of the last tokens.
        if stop not in self.codec.decode(row.generated[-len(stop.encode()) - 1 :]):
            return False
        # A stop string inside the reasoning does not count.
        return stop in self.reader.read(row.prompt.expected, row.generated, "length").text

    def _append_tokens(
        self, row: BatchRow, new_tokens: list[int], decoding: Decoding, finish: FinishCallback
    ) -> None:
        """Append the new tokens. Finish the row at an end token, a stop string, its budget or a non-finite logit."""
        finite, row.finite = torch.stack(row.finite).tolist(), []
        for token, is_finite in zip(new_tokens, finite, strict=False):
            if not is_finite:
                row.done = True
                finish(row.prompt, BackendOutput(error=NOT_FINITE))
                return
            row.generated.append(token)
            has_ended = token in self._end_ids or any(
                self._has_reached_stop(stop, row) for stop in decoding.stop
            )
            if has_ended or len(row.generated) == row.prompt.budget:
                row.done = True
                finish(row.prompt, BackendOutput(row.generated, not has_ended, row.top_logprobs))
                return
