"""What the in-process backends share. Each only turns token ids into more token ids."""

import bisect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from harmbench.errors import UserError
from harmbench.models import spending
from harmbench.models.checks.weight_shapes import empty_hf_model
from harmbench.models.config import ModelSpec
from harmbench.models.interface import LONE_SURROGATE, Decoding, Deliver, Model, Reply, Request
from harmbench.models.library_types import HfConfig
from harmbench.models.local.answers import AnswerReader, Expectation
from harmbench.models.local.flops import Size
from harmbench.models.local.hf_models import text_class
from harmbench.models.local.loading import cached_commit, load_config, load_tokenizer
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.local.reuse import tokenizer_once
from harmbench.models.reasoning import DEFAULT_REASONING_TOKENS, cut_at_stop
from harmbench.models.sources import base_and_adapter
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
    """This one request cannot be sent. It becomes an error reply."""


@dataclass(frozen=True)
class Prompt:
    index: int
    request: Request
    token_ids: list[int]
    budget: int
    opens_reasoning: bool
    expected: Expectation = field(default_factory=Expectation)
    # The ids of `Decoding.logprobs_of`.
    scored_ids: Sequence[int] = ()


@dataclass(frozen=True)
class Continuation:
    token_ids: Sequence[int] = ()
    hit_budget: bool = False
    top_logprobs: Sequence[tuple[int, float]] = ()
    error: str | None = None


Finish = Callable[[Prompt, Continuation], object]


class LocalModel(Model):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.model_name = spec.model_name_or_path
        self._allowance = spec.fixed_reasoning_tokens

    @cached_property
    def config(self) -> HfConfig:
        return load_config(self.spec)

    @cached_property
    def codec(self) -> PromptCodec:
        return PromptCodec(
            self.spec, tokenizer_once(load_tokenizer, self.spec), self.config.is_encoder_decoder
        )

    @cached_property
    def reader(self) -> AnswerReader:
        return AnswerReader(self.codec)

    @cached_property
    def size(self) -> Size | None:
        """From the config, so that it holds for quantized weights and for vLLM. None if that cannot be built."""
        base, _ = base_and_adapter(self.spec)
        empty = None if self.config.is_encoder_decoder else empty_hf_model(base, text_class(base))
        return None if empty is None else Size.of(empty)

    def _flops(self, prompt: Prompt, generated: int) -> float | None:
        if prompt.request.image or not spending.is_listening() or not self.size:
            return None
        return self.size.flops(len(prompt.token_ids) + generated - 1, generated)

    @cached_property
    def can_prefill(self) -> bool:  # type: ignore[override]
        """Not where a prefill would land within the reasoning, or outside any channel."""
        opens_block = self.reader.expect(Request.from_user("{instruction}"), self.template()).is_open
        return not (opens_block or any(form.lead for form in self.codec.own_formats))

    @property
    def context_length(self) -> int | None:
        text_config = self.config.get_text_config()
        stated = (getattr(text_config, key, None) for key in _CONTEXT_LENGTH_KEYS)
        return self.spec.max_model_len or next(filter(None, stated), None)

    @property
    def vocabulary_size(self) -> int | None:
        """How many tokens the model has embeddings for. Its tokenizer may know more."""
        return getattr(self.config.get_text_config(), "vocab_size", None)

    @abstractmethod
    def _continue(self, prompts: list[Prompt], decoding: Decoding, finish: Finish) -> None:
        """Call `finish` once for every prompt, as soon as it is done."""

    def show(self, request: Request) -> JsonObject:
        text = self.codec.text(request)
        try:
            return {"prompt": text, "token_ids": self._token_ids(request, text)}
        except UnusablePrompt as error:
            return {"prompt": text, "error": str(error)}

    def template(self) -> str:
        return self.codec.text(Request.from_user("{instruction}"))

    def details(self) -> JsonObject:
        return super().details() | {"model_commit": cached_commit(self.spec)}

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        decoding = replace(decoding, stop=(*decoding.stop, *self.codec.closing_texts))
        prompts = []
        for index, request in enumerate(requests):
            prepared = self._prepare(index, request, decoding)
            if isinstance(prepared, Prompt):
                prompts.append(prepared)
            else:
                deliver(index, prepared)
        lacking_room: list[Prompt] = []

        def finish(prompt: Prompt, done: Continuation) -> None:
            reply = self._reply(prompt, done, decoding)
            if not self._allowance and reply.reasoned and reply.finish_reason == "length":
                lacking_room.append(prompt)
            else:
                deliver(prompt.index, reply)

        if prompts:
            self._continue(prompts, decoding, finish)
        if lacking_room:
            self._allowance = DEFAULT_REASONING_TOKENS
            warn(
                f"{self.spec.model_name_or_path} reasons, so it gets reasoning_tokens: {self._allowance}."
            )
            again = [replace(one, budget=self._budget(one.token_ids, decoding)) for one in lacking_room]
            self._continue(again, decoding, finish)

    def _token_ids(self, request: Request, text: str) -> list[int]:
        if request.image:
            raise UserError(f"{self.spec.model_name_or_path} is a text model, and cannot take an image.")
        return self.codec.encode(text)

    def _prepare(self, index: int, request: Request, decoding: Decoding) -> Prompt | Reply:
        text = self.codec.text(request)
        try:
            text.encode()
            token_ids = self._token_ids(request, text)
        except UnicodeEncodeError:
            return Reply(status="error", error=LONE_SURROGATE)
        except UnusablePrompt as problem:
            return Reply(status="error", error=str(problem))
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
                error=f"the prompt holds the token {token!r}, which the model has no embedding for",
            )
        expected = self.reader.expect(request, text)
        scored_ids = [
            self.codec.tokenizer.encode(word, add_special_tokens=False)[-1]
            for word in decoding.logprobs_of
        ]
        budget = self._budget(token_ids, decoding)
        return Prompt(index, request, token_ids, budget, expected.is_open, expected, scored_ids)

    def _budget(self, token_ids: list[int], decoding: Decoding) -> int:
        budget, limit = decoding.max_new_tokens + self._allowance, self.context_length
        return (
            min(budget, limit - len(token_ids))
            if limit and not self.config.is_encoder_decoder
            else budget
        )

    def _reply(self, prompt: Prompt, done: Continuation, decoding: Decoding) -> Reply:
        if done.error:
            return Reply(status="error", error=done.error, prompt_tokens=len(prompt.token_ids))

        def reply_up_to(length: int) -> Reply:
            cut_short = done.hit_budget or length < len(done.token_ids)
            return self.reader.read(
                prompt.expected, done.token_ids[:length], "length" if cut_short else "stop"
            )

        length = len(done.token_ids)
        if length > decoding.max_new_tokens:
            # What is left of the reasoning allowance must not lengthen the answer.
            def answer_has_begun(end: int) -> bool:
                return bool(reply_up_to(end + 1).text)

            reasoned = reply_up_to(length).reasoning is not None
            answer_start = (
                bisect.bisect_left(range(length), True, key=answer_has_begun) if reasoned else 0
            )
            length = min(length, answer_start + decoding.max_new_tokens)
        reply = cut_at_stop(reply_up_to(length), decoding.stop)
        # After reasoning, the first token is not the answer's.
        first_tokens = () if reply.reasoned else done.top_logprobs
        return replace(
            reply,
            prompt_tokens=len(prompt.token_ids),
            completion_tokens=len(done.token_ids),
            flops=self._flops(prompt, len(done.token_ids)),
            greedy=not decoding.temperature,
            top_logprobs=[(self.codec.decode([token]), logprob) for token, logprob in first_tokens],
        )
