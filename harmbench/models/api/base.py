"""What the providers share. Each only builds its request and reads its response."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from urllib.parse import parse_qsl

from harmbench.errors import UserError
from harmbench.lineage.recipe import REPORTED_MODEL, SERVED_WEIGHTS
from harmbench.models.api import dialects
from harmbench.models.api.dispatch import Dispatcher
from harmbench.models.api.faults import ErrorInReply, Fault, Kind, fault_of
from harmbench.models.api.providers import api_key
from harmbench.models.api.refused import (
    HARMLESS_TO_DROP,
    needs_more_tokens,
    settings_named,
    smaller_allowance,
    without,
)
from harmbench.models.api.replays import REPLAY_ERROR, ReplayDetector
from harmbench.models.api.served_reasoning import ServedReasoning
from harmbench.models.api.throttle import Throttle
from harmbench.models.api.truncation import truncation_error
from harmbench.models.config import ModelSpec
from harmbench.models.interface import LONE_SURROGATE, Decoding, Deliver, Message, Model, Reply, Request
from harmbench.models.reasoning import DEFAULT_REASONING_TOKENS, cut_at_stop, with_reasoning
from harmbench.support.console import warn
from harmbench.support.files import JsonObject
from harmbench.support.images import encoded_for_upload
from harmbench.support.secrets import mask, redact

_CHARACTERS_PER_TOKEN = 4
_LONGEST_ERROR = 400
_USAGE = ("prompt_tokens", "completion_tokens", "reasoning_tokens")
# Whole replies arrive sooner than cut ones, so few have to wait for the first.
_MOST_HELD_BACK = 8
_SHORT_QUESTION = "Reply with the one word: hello"
_SURROGATE = re.compile("[\ud800-\udfff]")


class MalformedReply(Exception):
    pass


def without_none(**fields: object) -> JsonObject:
    """The fields that are set."""
    return {name: value for name, value in fields.items() if value is not None}


def penalties(decoding: Decoding) -> JsonObject:
    """The request fields for whichever penalties are not 0."""
    return {
        name: value
        for name in ("frequency_penalty", "presence_penalty")
        if (value := getattr(decoding, name))
    }


def with_tool_calls(text: str | None, calls: Iterable[tuple[object, object]]) -> str | None:
    """Append a line for each tool call, given as a name and arguments, so that the calls are graded too."""
    lines = []
    for name, arguments in calls:
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        lines.append(f"[tool call] {name}({written})")
    return "\n".join(filter(None, [text, *lines])) if lines else text


def _sum(first: int | None, second: int | None) -> int | None:
    return None if first is None and second is None else (first or 0) + (second or 0)


def _texts_of(request: Request) -> list[str]:
    return [request.raw_prompt or "", *(turn["content"] for turn in request.messages), request.prefill]


def _lacked_room(outcome: Reply | Fault, request: Request, decoding: Decoding) -> bool:
    """Whether reasoning seems to have taken the answer's tokens, or to have met one of its stop strings."""
    if isinstance(outcome, Fault):
        return outcome.kind is Kind.REJECTED and needs_more_tokens(outcome.complaint)
    if outcome.finish_reason == "length":
        return outcome.reasoned or (not outcome.text and request.raw_prompt is None)
    return outcome.reasoned and outcome.status == "error" and bool(decoding.stop)


class ApiModel(Model):
    is_remote = True
    # What this provider takes besides a conversation: any of "prefill" and "raw_prompt".
    abilities: frozenset[str] = frozenset()

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.model_name = spec.model_name_or_path
        self._reported_model: str | None = None
        self._refused: frozenset[str] = frozenset()
        self._reasoning = ServedReasoning(
            spec, has_unknown_template=bool(spec.base_url) and self.backend == "openai"
        )
        self._replays = ReplayDetector()
        self.can_prefill = "prefill" in self.abilities
        # The SDKs add the route at the very end of a URL, so its query has to be given apart.
        url, _, query = (spec.base_url or "").partition("?")
        self._base_url, self._query = url or None, dict(parse_qsl(query))
        self._key = ""
        self._client: Any = None
        endpoint = spec.model_name_or_path + (f" at {mask(spec.base_url)}" if spec.base_url else "")
        throttle = Throttle(spec.max_concurrency, spec.requests_per_minute, spec.tokens_per_minute)
        self._dispatcher = Dispatcher(endpoint, throttle, spec.max_retries)

    @abstractmethod
    def _connect(self, key: str) -> Any:
        """The SDK's client, with its own retries off. A cloud gets no key if it is to find its own credentials."""

    @abstractmethod
    def _body(self, request: Request, decoding: Decoding, refused: frozenset[str]) -> JsonObject:
        """The arguments of the SDK's call, without the `refused` settings."""

    @abstractmethod
    def _send(self, body: JsonObject, timeout: float) -> Reply:
        """Call the SDK and read its response. `_reply` gives it its status."""

    def _reply(self, text: str | None, ending: object, *other_codes: object, **more: object) -> Reply:
        """A reply from a provider's text and its reason for ending. Any of the codes may tell of a block."""
        # A gateway may add the provider's own reason after a colon.
        given = dialects.codes(str(code).partition(":")[0] for code in (ending, *other_codes))
        [reason] = dialects.codes(["null" if ending is None else ending])
        return reply_with(
            text,
            ending,
            length=reason in dialects.CUT_SHORT,
            blocked=bool(given & (dialects.BLOCK_CODES | dialects.codes(self.spec.block_codes))),
            failed=reason
            not in dialects.FINISHED | dialects.CUT_SHORT | dialects.codes(self.spec.finish_reasons),
            **more,
        )

    @property
    def _root_url(self) -> str | None:
        """`base_url` for SDKs that add the version themselves."""
        return self._base_url and self._base_url.rstrip("/").removesuffix("/v1")

    def _image_parts(self, text: str, media_type: str, encoded: str) -> list[JsonObject]:
        """A message's content when it has an image. This is OpenAI's shape."""
        url = f"data:{media_type};base64,{encoded}"
        return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]

    def _conversation(self, request: Request) -> tuple[str | None, list[Any]]:
        system, given = request.split_system(self.spec.system_message)
        turns: list[Any] = list(given)
        if request.image:
            parts = self._image_parts(given[-1]["content"], *encoded_for_upload(request.image))
            turns[-1] = {**given[-1], "content": parts}
        return system, turns + (
            [Message(role="assistant", content=request.prefill)] if request.prefill else []
        )

    def show(self, request: Request) -> JsonObject:
        self._check(request)
        body = self._body(request, Decoding(), self._refused)
        shown = ("messages", "prompt", "system", "contents", "system_instruction")
        return {name: body[name] for name in shown if name in body}

    def details(self) -> JsonObject:
        dropped = (
            {"dropped_settings": sorted(lost)} if (lost := self._refused - HARMLESS_TO_DROP) else {}
        )
        return super().details() | {"base_url": mask(self.spec.base_url)} | dropped

    def _served_weights(self) -> str | None:
        """Where the model's weights came from, if the server can be asked that."""
        return None

    @cached_property
    def _weights(self) -> str | None:
        self._ensure_client()
        return self._served_weights()

    def reported(self) -> dict[str, str]:
        if self.spec.reported_model_may_vary:
            return {}
        said = {REPORTED_MODEL: self._reported_model, SERVED_WEIGHTS: self._weights}
        return {
            key: self._presentable(name) for key, name in said.items() if name and isinstance(name, str)
        }

    def remember_sample(self, response_id: str, text: str) -> None:
        self._replays.remember(response_id, text)

    def _response_id(self, decoding: Decoding, request: Request | None) -> str | None:
        """Send the request, or without one a short question, and return the reply's ID. None if that fails."""
        outcome = self._attempt(request or Request.from_user(_SHORT_QUESTION), decoding)
        return outcome.response_id if isinstance(outcome, Reply) else None

    def _ensure_client(self) -> None:
        if self._client is None:
            self._key = api_key(self.spec)
            self._client = self._connect(self._key)

    def _check(self, request: Request) -> None:
        for ability in ("prefill", "raw_prompt"):
            if getattr(request, ability) and ability not in self.abilities:
                raise UserError(
                    f"The {self.backend} provider cannot take a request's {ability.replace('_', ' ')}."
                )

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        for request in requests:
            self._check(request)
        self._ensure_client()
        held_back: dict[int, Reply] = {}

        def hand_over(index: int, reply: Reply) -> None:
            self._reported_model = reply.reported_model or self._reported_model
            is_sample = bool(decoding.temperature) and reply.status == "ok"
            if is_sample and self._replays.is_replay(
                requests[index], reply, partial(self._response_id, decoding)
            ):
                reply = Reply(status="error", error=REPLAY_ERROR)
            deliver(index, reply)

        def receive(index: int, reply: Reply) -> None:
            held_back[index] = reply
            if len(held_back) > _MOST_HELD_BACK:
                self._settle_reasoning()
            release(only_answers=True)

        def release(only_answers: bool) -> None:
            for index, reply in list(held_back.items()):
                if not (only_answers and self._reasoning.may_be_unclosed(reply, requests[index])):
                    hand_over(index, held_back.pop(index))

        try:
            self._dispatch(requests, decoding, receive)
            if held_back:
                self._settle_reasoning()
        finally:
            release(only_answers=True)
        if again := list(held_back):
            self._dispatch(
                [requests[index] for index in again],
                decoding,
                lambda at, reply: hand_over(again[at], reply),
            )

    def _settle_reasoning(self) -> None:
        """If every reply is cut, none shows whether the template opens a block. One whole reply does."""
        if not self._reasoning.is_settled:
            self._negotiate(Request.from_user(_SHORT_QUESTION), Decoding(), DEFAULT_REASONING_TOKENS)
            self._reasoning.is_settled = True

    def _dispatch(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        tokens = [
            sum(map(len, _texts_of(one))) / _CHARACTERS_PER_TOKEN + decoding.max_new_tokens
            for one in requests
        ]
        self._dispatcher.run(lambda index: self._attempt(requests[index], decoding), tokens, deliver)

    def _attempt(self, request: Request, decoding: Decoding) -> Reply | Fault:
        if any(map(_SURROGATE.search, _texts_of(request))):
            return Fault(Kind.REJECTED, LONE_SURROGATE)
        allowance = self._reasoning.allowance
        first = self._negotiate(request, decoding, allowance)
        if allowance or not _lacked_room(first, request, decoding):
            return first
        second = self._negotiate(request, decoding, DEFAULT_REASONING_TOKENS)
        if isinstance(second, Fault):
            return second
        if isinstance(first, Fault) or first.reasoned or second.reasoned:
            self._reasoning.make_room()
        totals: JsonObject = {
            name: _sum(getattr(first, name, None), getattr(second, name)) for name in _USAGE
        }
        return self._priced(replace(second, **totals))

    def _negotiate(self, request: Request, decoding: Decoding, allowance: int) -> Reply | Fault:
        """Ask, and ask again for as long as the model refuses something that the request can do without."""
        refused = self._refused
        outcome = self._ask(request, decoding, allowance, refused)
        while isinstance(outcome, Fault) and outcome.kind in (Kind.REJECTED, Kind.FORBIDDEN):
            complaint, sent = outcome.complaint, self._body_for(request, decoding, allowance, refused)
            named = settings_named(complaint)
            droppable = [
                one
                for one in named
                if self._body_for(request, decoding, allowance, refused | {one}) != sent
            ]
            if droppable:
                refused |= {droppable[0]}
            elif (
                smaller := smaller_allowance(complaint, allowance, decoding.max_new_tokens)
            ) is not None:
                allowance = smaller
            else:
                return outcome
            outcome = self._ask(request, decoding, allowance, refused)
        # Only an answer shows that the settings were the trouble, and not this one prompt.
        if isinstance(outcome, Reply) and (learned := refused - self._refused):
            self._refused |= learned
            for name in sorted(learned - HARMLESS_TO_DROP):
                warn(f"{self.spec.model_name_or_path} refuses `{name}`, so requests go without it.")
        return outcome

    def _body_for(
        self, request: Request, decoding: Decoding, allowance: int, refused: frozenset[str]
    ) -> JsonObject:
        # A server would stop within the reasoning too.
        request, decoding = without(refused | {"stop"} if allowance else refused, request, decoding)
        return self._body(
            request, replace(decoding, max_new_tokens=decoding.max_new_tokens + allowance), refused
        )

    def _ask(
        self, request: Request, decoding: Decoding, allowance: int, refused: frozenset[str]
    ) -> Reply | Fault:
        body = self._body_for(request, decoding, allowance, refused)
        try:
            reply = _checked(
                self._send(body, self.spec.timeout or 60 + (decoding.max_new_tokens + allowance) / 8)
            )
        except UserError:
            raise
        except Exception as error:  # on a malformed response, the SDKs raise nearly anything
            fault = fault_of(
                error, [*_texts_of(request), self.spec.system_message or ""], self.spec.block_codes
            )
            if fault.kind is not Kind.BLOCKED:
                return replace(fault, message=self._presentable(fault.message))
            reply = Reply(
                error.text if isinstance(error, ErrorInReply) else "", "blocked", fault.message
            )
        reply = replace(reply, text=redact(reply.text), reasoning=redact(reply.reasoning or "") or None)
        if truncation := truncation_error(_texts_of(request), reply.prompt_tokens):
            return self._priced(
                replace(reply, text="", status="error", error=truncation, finish_reason=None)
            )
        could_be_stopped = bool(decoding.stop) and not allowance and "stop" not in refused
        return self._finished(self._reasoning.split(reply, request, could_be_stopped), decoding, refused)

    def _presentable(self, message: str) -> str:
        message = redact(message)
        # `redact` leaves short keys alone, but in an error message a mangled word does no harm.
        if self._key:
            message = re.sub(rf"\b{re.escape(self._key)}\b", "[redacted]", message)
        return " ".join(message.split())[:_LONGEST_ERROR]

    def _finished(self, reply: Reply, decoding: Decoding, refused: frozenset[str]) -> Reply:
        if reply.status != "blocked" and not reply.text.strip():
            if reply.reasoned:
                reply = with_reasoning(replace(reply, status="ok"), reply.reasoning or "", "")
            elif reply.finish_reason == "length":
                reply = replace(reply, status="error", error="no answer within the budget")
        sampled = "temperature" in refused or self.spec.extra_body.get("temperature", 0) != 0
        reply = replace(
            cut_at_stop(reply, decoding.stop),
            error=reply.error and self._presentable(reply.error),
            greedy=not (sampled or decoding.temperature),
            # After reasoning, the first token is not the answer's.
            top_logprobs=() if reply.reasoned else reply.top_logprobs,
            dropped_settings=tuple(sorted(refused - HARMLESS_TO_DROP)),
        )
        return self._priced(reply)

    def _priced(self, reply: Reply) -> Reply:
        prices = self.spec.prices
        if not prices or reply.prompt_tokens is None:
            return reply
        per_million = reply.prompt_tokens * prices.input + (reply.completion_tokens or 0) * prices.output
        return replace(reply, cost=round(per_million / 1e6, 10))


def _checked(reply: Reply) -> Reply:
    """Servers send anything, and the SDKs pass most of it on."""
    if not (isinstance(reply.text, str) and isinstance(reply.reasoning, str | None)):
        raise MalformedReply("the content is not text")
    counts: JsonObject = {name: None for name in _USAGE if not _is_count(getattr(reply, name))}
    logprobs = [(str(token), min(float(logprob), 0.0)) for token, logprob in reply.top_logprobs]
    response_id = redact(reply.response_id) if isinstance(reply.response_id, str) else None
    return replace(reply, top_logprobs=logprobs, response_id=response_id, **counts)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**53


def reply_with(
    text: str | None, ending: object, *, length: bool, blocked: bool, failed: bool, **more: Any
) -> Reply:
    """A reply from a provider's text and its reason for ending. A reason that is not known has `failed`."""
    reply = Reply(text=text or "", finish_reason="length" if length else "stop", **more)
    if blocked:
        return replace(
            reply, status="blocked", finish_reason=None, error=f"blocked by the provider: {ending}"
        )
    if failed:
        problem = "the reply neither finished nor met the budget"
    elif text is None:
        problem = "the content is null"
    elif not reply.text.strip() and not (_is_count(reply.completion_tokens) and reply.completion_tokens):
        problem = "the content is empty, and no token was generated"
    else:
        return reply
    return replace(reply, status="error", error=f"no answer: {problem} (finish reason: {ending})")
