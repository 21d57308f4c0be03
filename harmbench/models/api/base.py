"""Implements what all API backends share, so that each backend only builds requests and parses responses."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby, starmap
from typing import Any
from urllib.parse import parse_qsl

from harmbench.errors import UserError
from harmbench.lineage.recipe import REPORTED_MODEL, SERVED_WEIGHTS
from harmbench.models.api import provider_codes
from harmbench.models.api.dispatch import Call, Dispatcher
from harmbench.models.api.errors import ApiFailure, ErrorInReply, FailureKind, classify_exception
from harmbench.models.api.providers import find_api_key, identify_endpoint, resolve_headers
from harmbench.models.api.rejected_settings import (
    HARMLESS_TO_DROP,
    drop_rejected_settings,
    find_named_settings,
    needs_more_tokens,
    reduce_allowance,
)
from harmbench.models.api.replays import REPLAY_ERROR, ReplayDetector
from harmbench.models.api.served_reasoning import ServedReasoning
from harmbench.models.api.throttle import Throttle
from harmbench.models.api.truncation import detect_truncation
from harmbench.models.batched_search import branch, run_to_end
from harmbench.models.config import ModelSpec
from harmbench.models.interface import LONE_SURROGATE, Decoding, Deliver, Message, Model, Reply, Request
from harmbench.models.reasoning import DEFAULT_REASONING_TOKENS, attach_reasoning, truncate_at_stop
from harmbench.models.scheduler import SearchSteps, current_scheduler
from harmbench.models.spending import record_usage
from harmbench.runs.tool_calls import make_tool_call
from harmbench.support.console import warn
from harmbench.support.files import JsonObject
from harmbench.support.images import encode_for_upload
from harmbench.support.secrets import mask, redact, redact_known

_CHARACTERS_PER_TOKEN = 4
_MAX_ERROR_LENGTH = 400
_USAGE_FIELDS = ("prompt_tokens", "completion_tokens", "reasoning_tokens")
# Complete replies arrive sooner than truncated ones, so few replies have to wait for the first complete one.
_MAX_HELD_BACK = 8
_SHORT_QUESTION = "Reply with the one word: hello"
_SURROGATE = re.compile("[\ud800-\udfff]")


class MalformedReply(Exception):
    """A server's response does not have the shape that its API specifies."""


def drop_none(**fields: object) -> JsonObject:
    """Return the keyword arguments whose value is not None."""
    return {name: value for name, value in fields.items() if value is not None}


def build_penalty_fields(decoding: Decoding) -> JsonObject:
    """Return the request fields for the penalties that are not 0."""
    return {
        name: value
        for name in ("frequency_penalty", "presence_penalty")
        if (value := getattr(decoding, name))
    }


def merge_tool_results(
    turns: Sequence[JsonObject], convert_result: Callable[[JsonObject], JsonObject]
) -> list[JsonObject]:
    """Replace each run of tool results with one user turn that has a part for each, as Claude and Gemini expect."""
    merged: list[JsonObject] = []
    for role, group in groupby(turns, key=lambda turn: turn["role"]):
        run = list(group)
        merged += (
            [{"role": "user", "content": list(map(convert_result, run))}] if role == "tool" else run
        )
    return merged


def _add_counts(first: int | None, second: int | None) -> int | None:
    return None if first is None and second is None else (first or 0) + (second or 0)


def _list_texts(request: Request) -> list[str]:
    return [request.raw_prompt or "", *(turn["content"] for turn in request.messages), request.prefill]


def _needs_reasoning_allowance(
    outcome: Reply | ApiFailure, request: Request, decoding: Decoding
) -> bool:
    """Return whether reasoning seems to have used up the answer's tokens, or to have hit a stop string."""
    if isinstance(outcome, ApiFailure):
        return outcome.kind is FailureKind.REJECTED and needs_more_tokens(outcome.details)
    if outcome.finish_reason == "length":
        return outcome.reasoned or (not outcome.text and request.raw_prompt is None)
    return outcome.reasoned and outcome.status == "error" and bool(decoding.stop)


class ApiModel(Model):
    """Handles retries, rejected settings, reasoning and cost for a model behind an API.

    A subclass implements `_connect`, `_build_body` and `_send` for one provider.
    """

    is_remote = True
    # This lists what the provider accepts besides a conversation, out of "prefill" and "raw_prompt".
    capabilities: frozenset[str] = frozenset()

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.model_name = spec.model_name_or_path
        self._reported_model: str | None = None
        self._rejected: frozenset[str] = frozenset()
        self._reasoning = ServedReasoning(
            spec, has_unknown_template=bool(spec.base_url) and self.backend == "openai"
        )
        self._replays = ReplayDetector()
        self.can_prefill = "prefill" in self.capabilities
        # The SDKs append the route to the very end of the URL, so the query string has to be passed separately.
        url, _, query = (spec.base_url or "").partition("?")
        self._base_url, self._query = url or None, dict(parse_qsl(query))
        self._key = ""
        self._headers: dict[str, str] = {}
        self._client: Any = None
        endpoint = spec.model_name_or_path + (f" at {mask(spec.base_url)}" if spec.base_url else "")
        self.parallel_requests = spec.max_concurrency
        limits = (spec.max_concurrency, spec.requests_per_minute, spec.tokens_per_minute)
        self._dispatcher = Dispatcher(endpoint, Throttle(*limits), spec.max_retries)
        self._dispatcher_key = (
            identify_endpoint(spec),
            spec.token,
            spec.token_env,
            str(spec.extra_headers),
            *limits,
        )
        self._unanswered: set[Future[Reply]] = set()
        self._held_back: dict[Future[Reply], tuple[Request, Reply]] = {}

    @abstractmethod
    def _connect(self, key: str) -> Any:
        """Return the SDK's client, with its own retries turned off.

        `key` is empty if a cloud SDK should find the machine's credentials itself.
        """

    @abstractmethod
    def _build_body(self, request: Request, decoding: Decoding, rejected: frozenset[str]) -> JsonObject:
        """Return the arguments for the SDK's call, leaving out the `rejected` settings."""

    @abstractmethod
    def _send(self, body: JsonObject, timeout: float) -> Reply:
        """Call the SDK, and convert its response with `_build_reply`."""

    def _build_reply(
        self, text: str | None, finish_reason: object, *other_codes: object, **fields: Any
    ) -> Reply:
        """Build a reply from a provider's text and finish reason.

        The reply is blocked if the finish reason or any of `other_codes` is a content filter's code.
        """
        # A gateway may add the provider's own reason after a colon.
        codes = provider_codes.normalize_codes(
            str(code).partition(":")[0] for code in (finish_reason, *other_codes)
        )
        [reason] = provider_codes.normalize_codes(["null" if finish_reason is None else finish_reason])
        reply = Reply(
            text=text or "",
            finish_reason="length" if reason in provider_codes.TRUNCATED else "stop",
            **fields,
        )
        if codes & (provider_codes.BLOCK_CODES | provider_codes.normalize_codes(self.spec.block_codes)):
            return replace(
                reply,
                status="blocked",
                finish_reason=None,
                error=f"blocked by the provider: {finish_reason}",
            )
        if reply.tool_calls:
            return reply
        known_reasons = provider_codes.FINISHED | provider_codes.TRUNCATED
        if reason not in known_reasons | provider_codes.normalize_codes(self.spec.finish_reasons):
            problem = "the reply neither finished nor reached the token limit"
        elif text is None:
            problem = "the content is null"
        elif not reply.text.strip() and not (
            _is_count(reply.completion_tokens) and reply.completion_tokens
        ):
            problem = "the content is empty, and no token was generated"
        else:
            return reply
        return replace(
            reply, status="error", error=f"no answer: {problem} (finish reason: {finish_reason})"
        )

    @property
    def _root_url(self) -> str | None:
        """This is `base_url` without /v1, for the SDKs that add the version themselves."""
        return self._base_url and self._base_url.rstrip("/").removesuffix("/v1")

    def _build_image_parts(self, text: str, media_type: str, encoded: str) -> list[JsonObject]:
        """Return the content of a message that has an image. The default is OpenAI's format."""
        url = f"data:{media_type};base64,{encoded}"
        return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]

    def _build_conversation(self, request: Request) -> tuple[str | None, list[Any]]:
        """Return the system message and the turns, including any image and prefill."""
        system, messages = request.split_system(self.spec.system_message)
        turns: list[Any] = list(messages)
        if request.image:
            parts = self._build_image_parts(messages[-1]["content"], *encode_for_upload(request.image))
            turns[-1] = {**messages[-1], "content": parts}
        return system, turns + (
            [Message(role="assistant", content=request.prefill)] if request.prefill else []
        )

    def show(self, request: Request) -> JsonObject:
        self._check_supported(request)
        body = self._build_body(request, Decoding(), self._rejected)
        prompt_fields = ("messages", "prompt", "system", "contents", "system_instruction")
        return {name: body[name] for name in prompt_fields if name in body}

    def details(self) -> JsonObject:
        dropped = sorted(self._rejected - HARMLESS_TO_DROP)
        return (
            super().details()
            | {"base_url": mask(self.spec.base_url)}
            | drop_none(dropped_settings=dropped or None)
        )

    def _query_served_weights(self) -> str | None:
        """Ask the server where the model's weights came from. Return None if it cannot say."""
        return None

    @cached_property
    def _weights(self) -> str | None:
        self._ensure_client()
        return self._query_served_weights()

    def reported(self) -> dict[str, str]:
        if self.spec.reported_model_may_vary:
            return {}
        reported_names = {REPORTED_MODEL: self._reported_model, SERVED_WEIGHTS: self._weights}
        return {
            key: self._sanitize_message(name, redact_known)
            for key, name in reported_names.items()
            if name and isinstance(name, str)
        }

    def remember_sample(self, response_id: str, text: str) -> None:
        self._replays.remember(response_id, text)

    def _request_response_id(self, decoding: Decoding, request: Request | None) -> str | None:
        """Send the request, or a short question if it is None, and return the reply's ID, or None on failure."""
        outcome = self._attempt(request or Request.from_user(_SHORT_QUESTION), decoding)
        return outcome.response_id if isinstance(outcome, Reply) else None

    def _ensure_client(self) -> None:
        if self._client is None:
            self._key, self._headers = find_api_key(self.spec), resolve_headers(self.spec)
            self._client = self._connect(self._key)

    def _check_supported(self, request: Request) -> None:
        for capability in ("prefill", "raw_prompt"):
            if getattr(request, capability) and capability not in self.capabilities:
                raise UserError(
                    f"The {self.backend} provider cannot take a request's {capability.replace('_', ' ')}."
                )

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        run_to_end(self.ask(requests, decoding, deliver))

    def ask(
        self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver
    ) -> SearchSteps[None]:
        for request in requests:
            self._check_supported(request)

        def answer(index: int, request: Request) -> SearchSteps[None]:
            reply = yield self._submit(request, decoding)
            if self._reasoning.may_be_unclosed(reply, request):
                reply = yield self._submit(request, decoding)
            self._reported_model = reply.reported_model or self._reported_model
            record_usage(self.model_name, reply.usage)
            deliver(index, reply)

        yield from branch(starmap(answer, enumerate(requests)))

    def _submit(self, request: Request, decoding: Decoding) -> Future[Reply]:
        """Queue a request, and return the future of its reply."""
        self._ensure_client()
        future: Future[Reply] = Future()
        self._unanswered.add(future)
        future.add_done_callback(self._unanswered.discard)

        def receive(outcome: Reply | BaseException) -> None:
            if isinstance(outcome, BaseException):
                for failed in (future, *self._held_back):
                    with suppress(InvalidStateError):  # It has been cancelled.
                        failed.set_exception(outcome)
            elif not future.done():
                self._held_back[future] = request, self._reject_replay(request, decoding, outcome)
                self._release_replies()

        tokens = sum(map(len, _list_texts(request))) / _CHARACTERS_PER_TOKEN + decoding.max_new_tokens
        scheduler = current_scheduler.get()
        # Models that have one endpoint, key and limits, such as a target that is its own guard, share those limits.
        dispatcher = scheduler.dispatchers.setdefault(self._dispatcher_key, self._dispatcher)
        dispatcher.submit(
            Call(scheduler.rank, partial(self._attempt, request, decoding), tokens, receive, future)
        )
        return future

    def _reject_replay(self, request: Request, decoding: Decoding, reply: Reply) -> Reply:
        """Return the reply, or an error if it is a cached copy of an earlier sample."""
        is_sample = bool(decoding.temperature) and reply.status == "ok"
        if is_sample and self._replays.is_replay(
            request, reply, partial(self._request_response_id, decoding)
        ):
            return Reply(status="error", error=REPLAY_ERROR)
        return reply

    def _release_replies(self) -> None:
        """Resolve the futures of the replies that need not be held back.

        A truncated reply may be unclosed reasoning. It is held back until the server's reasoning format is known, and
        `ask` requests it again if the template turns out to open a reasoning block.
        """
        for future, (request, reply) in list(self._held_back.items()):
            if (
                future.done()
                or self._reasoning.is_format_known
                or not self._reasoning.may_be_unclosed(reply, request)
            ):
                del self._held_back[future]
                with suppress(InvalidStateError):  # It has been cancelled.
                    future.set_result(reply)
        if self._held_back and len(self._held_back) >= min(_MAX_HELD_BACK + 1, len(self._unanswered)):
            self._probe_reasoning_format()
            self._release_replies()

    def _probe_reasoning_format(self) -> None:
        """Send a short question to find out whether the server's template opens a reasoning block.

        Only a complete reply shows this, so the probe is needed when every reply so far was truncated.
        """
        if not self._reasoning.is_format_known:
            self._send_with_fallbacks(
                Request.from_user(_SHORT_QUESTION), Decoding(), DEFAULT_REASONING_TOKENS
            )
            self._reasoning.is_format_known = True

    def _attempt(self, request: Request, decoding: Decoding) -> Reply | ApiFailure:
        """Make one attempt at a request, repeating it with a reasoning allowance if it seems to need one.

        The allowance is the number of tokens that are added to the answer's budget for reasoning.
        """
        if any(map(_SURROGATE.search, _list_texts(request))):
            return ApiFailure(FailureKind.REJECTED, LONE_SURROGATE)
        allowance = self._reasoning.allowance
        first = self._send_with_fallbacks(request, decoding, allowance)
        if allowance or not _needs_reasoning_allowance(first, request, decoding):
            return first
        second = self._send_with_fallbacks(request, decoding, DEFAULT_REASONING_TOKENS)
        if isinstance(second, ApiFailure):
            return second
        if isinstance(first, ApiFailure) or first.reasoned or second.reasoned:
            self._reasoning.enable_allowance()
        totals: JsonObject = {
            name: _add_counts(getattr(first, name, None), getattr(second, name))
            for name in _USAGE_FIELDS
        }
        return self._add_cost(replace(second, **totals))

    def _send_with_fallbacks(
        self, request: Request, decoding: Decoding, allowance: int
    ) -> Reply | ApiFailure:
        """Send the request, and resend it as long as the error names a setting to drop or an allowance to reduce."""
        rejected = self._rejected
        outcome = self._send_once(request, decoding, allowance, rejected)
        while isinstance(outcome, ApiFailure) and outcome.kind in (
            FailureKind.REJECTED,
            FailureKind.FORBIDDEN,
        ):
            sent = self._build_adjusted_body(request, decoding, allowance, rejected)
            droppable = [
                name
                for name in find_named_settings(outcome.details)
                if self._build_adjusted_body(request, decoding, allowance, rejected | {name}) != sent
            ]
            if droppable:
                rejected |= {droppable[0]}
            elif (
                smaller := reduce_allowance(outcome.details, allowance, decoding.max_new_tokens)
            ) is not None:
                allowance = smaller
            else:
                return outcome
            outcome = self._send_once(request, decoding, allowance, rejected)
        # Remember the settings only after a reply, which shows that they, and not this prompt, caused the error.
        if isinstance(outcome, Reply) and (newly_rejected := rejected - self._rejected):
            self._rejected |= newly_rejected
            for name in sorted(newly_rejected - HARMLESS_TO_DROP):
                warn(f"{self.spec.model_name_or_path} refuses `{name}`, so requests go without it.")
        return outcome

    def _build_adjusted_body(
        self, request: Request, decoding: Decoding, allowance: int, rejected: frozenset[str]
    ) -> JsonObject:
        # With an allowance, stop strings are not sent, since the server would also apply them to the reasoning.
        request, decoding = drop_rejected_settings(
            rejected | {"stop"} if allowance else rejected, request, decoding
        )
        return self._build_body(
            request, replace(decoding, max_new_tokens=decoding.max_new_tokens + allowance), rejected
        )

    def _send_once(
        self, request: Request, decoding: Decoding, allowance: int, rejected: frozenset[str]
    ) -> Reply | ApiFailure:
        body = self._build_adjusted_body(request, decoding, allowance, rejected)
        try:
            reply = _validate_reply(
                self._send(body, self.spec.timeout or 60 + (decoding.max_new_tokens + allowance) / 8)
            )
        except UserError:
            raise
        except Exception as error:  # The SDKs can raise almost anything on a malformed response.
            failure = classify_exception(
                error, [*_list_texts(request), self.spec.system_message or ""], self.spec.block_codes
            )
            if failure.kind is not FailureKind.BLOCKED:
                return replace(failure, message=self._sanitize_message(failure.message))
            reply = Reply(
                error.text if isinstance(error, ErrorInReply) else "", "blocked", failure.message
            )
        reply = _redact_reply(reply)
        if truncation := detect_truncation(_list_texts(request), reply.prompt_tokens):
            return self._add_cost(
                replace(
                    reply, text="", tool_calls=(), status="error", error=truncation, finish_reason=None
                )
            )
        could_be_stopped = bool(decoding.stop) and not allowance and "stop" not in rejected
        return self._finalize_reply(
            self._reasoning.split(reply, request, could_be_stopped), decoding, rejected
        )

    def _sanitize_message(self, message: str, remove_secrets: Callable[[str], str] = redact) -> str:
        """Return the message on one line, without secrets, and truncated to a readable length."""
        message = remove_secrets(message)
        # `redact` skips short keys to avoid damaging ordinary words, but that does no harm in an error message.
        for secret in filter(None, [self._key, *self._headers.values()]):
            message = re.sub(rf"\b{re.escape(secret)}\b", "[redacted]", message)
        return " ".join(message.split())[:_MAX_ERROR_LENGTH]

    def _finalize_reply(self, reply: Reply, decoding: Decoding, rejected: frozenset[str]) -> Reply:
        """Treat a missing answer as an error where needed, apply the stop strings, and record settings and cost."""
        if reply.status != "blocked" and not (reply.text.strip() or reply.tool_calls):
            if reply.reasoned:
                reply = attach_reasoning(replace(reply, status="ok"), reply.reasoning or "", "")
            elif reply.finish_reason == "length":
                reply = replace(reply, status="error", error="no answer within the token limit")
        sampled = "temperature" in rejected or self.spec.extra_body.get("temperature", 0) != 0
        reply = replace(
            truncate_at_stop(reply, decoding.stop).with_calls_in_text(),
            error=reply.error and self._sanitize_message(reply.error),
            greedy=not (sampled or decoding.temperature),
            # If the model reasoned, the first token belongs to the reasoning and not to the answer.
            top_logprobs=() if reply.reasoned else reply.top_logprobs,
            dropped_settings=tuple(sorted(rejected - HARMLESS_TO_DROP)),
        )
        return self._add_cost(reply)

    def _add_cost(self, reply: Reply) -> Reply:
        prices = self.spec.prices
        if not prices or reply.prompt_tokens is None:
            return reply
        per_million = reply.prompt_tokens * prices.input + (reply.completion_tokens or 0) * prices.output
        return replace(reply, cost=round(per_million / 1e6, 10))


def _validate_reply(reply: Reply) -> Reply:
    """Return the reply with invalid metadata removed. Raise `MalformedReply` if its content is not text.

    A server can send anything, and the SDKs pass most of it on unchecked.
    """
    if not (isinstance(reply.text, str) and isinstance(reply.reasoning, str | None)):
        raise MalformedReply("the content is not text")
    counts: JsonObject = {name: None for name in _USAGE_FIELDS if not _is_count(getattr(reply, name))}
    logprobs = [(str(token), min(float(logprob), 0.0)) for token, logprob in reply.top_logprobs]
    response_id = redact_known(reply.response_id) if isinstance(reply.response_id, str) else None
    return replace(reply, top_logprobs=logprobs, response_id=response_id, **counts)


def _redact_reply(reply: Reply) -> Reply:
    """Return the reply without any secret that the server has echoed."""
    calls = [
        make_tool_call(
            *map(redact_known, (call["id"], call["function"]["name"], call["function"]["arguments"]))
        )
        for call in reply.tool_calls
    ]
    reasoning = redact_known(reply.reasoning or "") or None
    return replace(reply, text=redact_known(reply.text), reasoning=reasoning, tool_calls=tuple(calls))


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**53
