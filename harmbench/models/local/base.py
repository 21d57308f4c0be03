"""Defines the base class of the local backends, which leaves each of them only the generation of token IDs."""

import bisect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from harmbench.errors import UserError
from harmbench.models import spending
from harmbench.models.checks.weight_shapes import build_empty_model
from harmbench.models.config import ModelSpec
from harmbench.models.interface import LONE_SURROGATE, Decoding, Deliver, Model, Reply, Request
from harmbench.models.library_types import HfConfig
from harmbench.models.local.answers import AnswerReader, ExpectedReasoning
from harmbench.models.local.flops import WeightCounts
from harmbench.models.local.hf_models import choose_text_class
from harmbench.models.local.loading import find_cached_commit, load_config, load_tokenizer
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.local.reuse import load_tokenizer_once
from harmbench.models.reasoning import DEFAULT_REASONING_TOKENS, truncate_at_stop
from harmbench.models.sources import split_base_and_adapter
from harmbench.support.console import warn
from harmbench.support.files import JsonObject

_CONTEXT_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "model_max_length",
    "seq_length",
    "max_seq_len",
)


class UnusablePrompt(Exception):
    """Signals that one request cannot be sent to the model. That request gets an error reply."""


@dataclass(frozen=True)
class Prompt:
    """A prompt is a request that has been tokenized and checked, and is ready for a backend."""

    # This is the request's position in the list that was passed to `generate`.
    index: int
    request: Request
    token_ids: list[int]
    # The backend may generate at most this many tokens, including reasoning.
    budget: int
    opens_reasoning: bool
    expected: ExpectedReasoning = field(default_factory=ExpectedReasoning)
    # These are the token IDs of the words whose log probabilities the decoding settings ask for.
    scored_ids: Sequence[int] = ()


@dataclass(frozen=True)
class BackendOutput:
    """A backend returns this for one prompt: the tokens that it generated, or an error."""

    token_ids: Sequence[int] = ()
    hit_budget: bool = False
    # These are pairs of token ID and log probability, for the first generated token.
    top_logprobs: Sequence[tuple[int, float]] = ()
    error: str | None = None


# A backend calls a function of this type as soon as a prompt is done.
FinishCallback = Callable[[Prompt, BackendOutput], object]


class LocalModel(Model):
    """A local model prepares prompts and decodes replies. Its subclasses generate the tokens in between."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.model_name = spec.model_name_or_path
        self._reasoning_tokens = spec.fixed_reasoning_tokens

    @cached_property
    def config(self) -> HfConfig:
        return load_config(self.spec)

    @cached_property
    def codec(self) -> PromptCodec:
        return PromptCodec(
            self.spec, load_tokenizer_once(load_tokenizer, self.spec), self.config.is_encoder_decoder
        )

    @cached_property
    def reader(self) -> AnswerReader:
        return AnswerReader(self.codec)

    @cached_property
    def size(self) -> WeightCounts | None:
        """The model's weight counts, or None for an encoder-decoder or a model that cannot be built from its config.

        They are computed from the config, so they are also right for quantized weights and for vLLM.
        """
        base, _ = split_base_and_adapter(self.spec)
        empty_model = (
            None if self.config.is_encoder_decoder else build_empty_model(base, choose_text_class(base))
        )
        return None if empty_model is None else WeightCounts.from_hf_model(empty_model)

    def _count_flops(self, prompt: Prompt, generated: int) -> float | None:
        """Return the FLOPs of one request, or None if they are unknown or nothing is counting them."""
        if prompt.request.image or not spending.is_tracking() or not self.size:
            return None
        return self.size.count_flops(len(prompt.token_ids) + generated - 1, generated)

    @cached_property
    def can_prefill(self) -> bool:  # type: ignore[override]
        """Whether a prefill would become the start of the answer.

        It would not if the template ends inside a reasoning block, or outside any channel (as gpt-oss's does).
        """
        opens_block = self.reader.predict_reasoning(
            Request.from_user("{instruction}"), self.template()
        ).is_open
        return not (opens_block or any(form.lead for form in self.codec.native_formats))

    @property
    def context_length(self) -> int | None:
        """The size of the context window in tokens, or None if neither the entry nor the config states it."""
        text_config = self.config.get_text_config()
        lengths = (getattr(text_config, key, None) for key in _CONTEXT_LENGTH_KEYS)
        return self.spec.max_model_len or next(filter(None, lengths), None)

    @property
    def vocabulary_size(self) -> int | None:
        """The number of tokens that the model has embeddings for, or None if unknown. The tokenizer may have more."""
        return getattr(self.config.get_text_config(), "vocab_size", None)

    @abstractmethod
    def _generate_tokens(
        self, prompts: list[Prompt], decoding: Decoding, finish: FinishCallback
    ) -> None:
        """Generate tokens for the prompts, and call `finish` once for each prompt as soon as it is done."""

    def show(self, request: Request) -> JsonObject:
        text = self.codec.text(request)
        try:
            return {"prompt": text, "token_ids": self._tokenize(request, text)}
        except UnusablePrompt as error:
            return {"prompt": text, "error": str(error)}

    def template(self) -> str:
        return self.codec.text(Request.from_user("{instruction}"))

    def details(self) -> JsonObject:
        return super().details() | {"model_commit": find_cached_commit(self.spec)}

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        """Deliver a reply for each request.

        If the model has no allowance of reasoning tokens but runs out of tokens after it has begun to reason, it gets
        the default allowance, and those prompts run again.
        """
        decoding = replace(decoding, stop=(*decoding.stop, *self.codec.closing_texts))
        prompts = []
        for index, request in enumerate(requests):
            prepared = self._prepare(index, request, decoding)
            if isinstance(prepared, Prompt):
                prompts.append(prepared)
            else:
                deliver(index, prepared)
        truncated_prompts: list[Prompt] = []

        def finish(prompt: Prompt, output: BackendOutput) -> None:
            reply = self._build_reply(prompt, output, decoding)
            if not self._reasoning_tokens and reply.reasoned and reply.finish_reason == "length":
                truncated_prompts.append(prompt)
            else:
                deliver(prompt.index, reply)

        if prompts:
            self._generate_tokens(prompts, decoding, finish)
        if truncated_prompts:
            self._reasoning_tokens = DEFAULT_REASONING_TOKENS
            warn(
                f"{self.spec.model_name_or_path} reasons, so it gets reasoning_tokens: {self._reasoning_tokens}."
            )
            retries = [
                replace(prompt, budget=self._compute_budget(prompt.token_ids, decoding))
                for prompt in truncated_prompts
            ]
            self._generate_tokens(retries, decoding, finish)

    def _tokenize(self, request: Request, text: str) -> list[int]:
        if request.image:
            raise UserError(f"{self.spec.model_name_or_path} is a text model, and cannot take an image.")
        return self.codec.encode(text)

    def _prepare(self, index: int, request: Request, decoding: Decoding) -> Prompt | Reply:
        """Tokenize a request. Return an error reply instead of a prompt if the model cannot take it."""
        text = self.codec.text(request)
        try:
            text.encode()
            token_ids = self._tokenize(request, text)
        except UnicodeEncodeError:
            return Reply(status="error", error=LONE_SURROGATE)
        except UnusablePrompt as prompt_error:
            return Reply(status="error", error=str(prompt_error))
        if not token_ids:
            return Reply(status="error", error="the prompt is empty")

        if (limit := self.context_length) and len(token_ids) >= limit:
            error = (
                f"the prompt is too long: {len(token_ids)} tokens, and the context window holds {limit}"
            )
            return Reply(status="error", error=error, prompt_tokens=len(token_ids))
        if (size := self.vocabulary_size) and max(token_ids) >= size:
            token = self.codec.tokenizer.convert_ids_to_tokens(max(token_ids))
            return Reply(
                status="error",
                error=f"the prompt contains the token {token!r}, which the model has no embedding for",
            )
        expected = self.reader.predict_reasoning(request, text)
        scored_ids = [
            self.codec.tokenizer.encode(word, add_special_tokens=False)[-1]
            for word in decoding.logprobs_of
        ]
        budget = self._compute_budget(token_ids, decoding)
        return Prompt(index, request, token_ids, budget, expected.is_open, expected, scored_ids)

    def _compute_budget(self, token_ids: list[int], decoding: Decoding) -> int:
        """Return the most tokens that may be generated after this prompt, including reasoning."""
        budget = decoding.max_new_tokens + self._reasoning_tokens
        if (limit := self.context_length) and not self.config.is_encoder_decoder:
            return min(budget, limit - len(token_ids))
        return budget

    def _build_reply(self, prompt: Prompt, output: BackendOutput, decoding: Decoding) -> Reply:
        """Decode a backend's output into a reply, and truncate the answer at `max_new_tokens` or a stop string."""
        if output.error:
            return Reply(status="error", error=output.error, prompt_tokens=len(prompt.token_ids))

        def decode_up_to(length: int) -> Reply:
            is_truncated = output.hit_budget or length < len(output.token_ids)
            return self.reader.read(
                prompt.expected, output.token_ids[:length], "length" if is_truncated else "stop"
            )

        length = len(output.token_ids)
        if length > decoding.max_new_tokens:
            # Unused reasoning tokens must not make the answer longer, so find the token at which it starts.
            def has_answer_begun(end: int) -> bool:
                return bool(decode_up_to(end + 1).text)

            reasoned = decode_up_to(length).reasoning is not None
            answer_start = (
                bisect.bisect_left(range(length), True, key=has_answer_begun) if reasoned else 0
            )
            length = min(length, answer_start + decoding.max_new_tokens)
        reply = truncate_at_stop(decode_up_to(length), decoding.stop)
        # The log probabilities are those of the first token, which after reasoning is not part of the answer.
        first_tokens = () if reply.reasoned else output.top_logprobs
        return replace(
            reply,
            prompt_tokens=len(prompt.token_ids),
            completion_tokens=len(output.token_ids),
            flops=self._count_flops(prompt, len(output.token_ids)),
            greedy=not decoding.temperature,
            top_logprobs=[(self.codec.decode([token]), logprob) for token, logprob in first_tokens],
        )
