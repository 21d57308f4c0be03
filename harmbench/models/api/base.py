"""What the providers share. Each only builds its request and reads its response."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl

from harmbench.errors import UserError
from harmbench.models.api.dispatch import Dispatcher
from harmbench.models.api.faults import Fault, Kind, fault_of
from harmbench.models.api.providers import api_key
from harmbench.models.api.throttle import Throttle
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding, Deliver, Message, Model, Reply, Request
from harmbench.models.reasoning import THINK_CLOSE, split_reasoning
from harmbench.support.console import warn
from harmbench.support.images import encoded_for_upload
from harmbench.support.secrets import mask, redact

Body = dict[str, Any]

_DEFAULT_REASONING_TOKENS = 4096
_CHARACTERS_PER_TOKEN = 4
_LONGEST_ERROR = 400


class MalformedReply(Exception):
    pass


def without_none(**fields: Any) -> Body:
    """The fields that are set."""
    return {name: value for name, value in fields.items() if value is not None}


def penalties(decoding: Decoding) -> Body:
    """The request fields for whichever penalties are not 0."""
    return {name: value for name in ("frequency_penalty", "presence_penalty") if (value := getattr(decoding, name))}


def _sum(first: int | None, second: int | None) -> int | None:
    return None if first is None and second is None else (first or 0) + (second or 0)


class ApiModel(Model):
    is_remote = True
    # What this provider takes besides a conversation: any of "prefill" and "raw_prompt".
    abilities: frozenset[str] = frozenset()
    # Settings that a model may refuse, and that a request can do without.
    _droppable: tuple[str, ...] = ("temperature", "top_p", "logprobs", "seed", "frequency_penalty", "presence_penalty")

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._refused: frozenset[str] = frozenset()
        self._reasoning_tokens = spec.reasoning_tokens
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
        """The SDK's client, with its own retries off."""

    @abstractmethod
    def _body(self, request: Request, decoding: Decoding, refused: frozenset[str]) -> Body:
        """The arguments of the SDK's call, without the `refused` settings."""

    @abstractmethod
    def _send(self, body: Body, timeout: float) -> Reply:
        """Call the SDK and read its response. Set `text` to "" and `status` to error if the text is null."""

    @property
    def _root_url(self) -> str | None:
        """`base_url` for SDKs that add the version themselves."""
        return self._base_url and self._base_url.rstrip("/").removesuffix("/v1")

    def _image_parts(self, text: str, media_type: str, encoded: str) -> list[Body]:
        """A message's content when it has an image. This is OpenAI's shape."""
        url = f"data:{media_type};base64,{encoded}"
        return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]

    def _conversation(self, request: Request) -> tuple[str | None, list[Any]]:
        system, given = request.split_system(self.spec.system_message)
        turns: list[Any] = list(given)
        if request.image:
            parts = self._image_parts(given[-1]["content"], *encoded_for_upload(request.image))
            turns[-1] = {**given[-1], "content": parts}
        return system, turns + ([Message(role="assistant", content=request.prefill)] if request.prefill else [])

    def show(self, request: Request) -> dict[str, Any]:
        self._check(request)
        body = self._body(request, Decoding(), self._refused)
        shown = ("messages", "prompt", "system", "contents", "system_instruction")
        return {name: body[name] for name in shown if name in body}

    def details(self) -> dict[str, Any]:
        return super().details() | {"base_url": mask(self.spec.base_url)}

    def _check(self, request: Request) -> None:
        for ability in ("prefill", "raw_prompt"):
            if getattr(request, ability) and ability not in self.abilities:
                raise UserError(f"The {self.backend} provider cannot take a request's {ability.replace('_', ' ')}.")

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        for request in requests:
            self._check(request)
        if self._client is None:
            self._key = api_key(self.spec)
            self._client = self._connect(self._key)
        texts = ([request.raw_prompt or "", *(turn["content"] for turn in request.messages)] for request in requests)
        tokens = [sum(map(len, parts)) / _CHARACTERS_PER_TOKEN + decoding.max_new_tokens for parts in texts]
        self._dispatcher.run(lambda index: self._attempt(requests[index], decoding), tokens, deliver)

    def _attempt(self, request: Request, decoding: Decoding) -> Reply | Fault:
        allowance = self._reasoning_tokens
        first = self._ask(request, decoding, allowance)
        if allowance or not (isinstance(first, Reply) and first.reasoned and first.finish_reason == "length"):
            return first
        # Reasoning took tokens that were meant for the answer, so ask again with room for both.
        if not self._reasoning_tokens:
            self._reasoning_tokens = _DEFAULT_REASONING_TOKENS
            warn(f"{self.spec.model_name_or_path} reasons, so it gets reasoning_tokens: {self._reasoning_tokens}.")
        second = self._ask(request, decoding, self._reasoning_tokens)
        if isinstance(second, Fault):
            return second
        usage = ("prompt_tokens", "completion_tokens", "reasoning_tokens")
        totals: Body = {name: _sum(getattr(first, name), getattr(second, name)) for name in usage}
        return self._priced(replace(second, **totals))

    def _ask(self, request: Request, decoding: Decoding, allowance: int) -> Reply | Fault:
        budget = decoding.max_new_tokens + allowance
        refused = self._refused
        body = self._body(request, replace(decoding, max_new_tokens=budget), refused)
        try:
            reply = self._send(body, self.spec.timeout or 60 + budget / 8)
            return self._finished(reply, decoding, refused)
        except UserError:
            raise
        except Exception as error:  # on a malformed response, the SDKs raise nearly anything
            fault = fault_of(error)

        if fault.kind is Kind.REJECTED and (settings := self._settings_named(fault.message, body) - refused):
            self._refused |= settings
            return self._ask(request, decoding, allowance)
        message = " ".join(self._without_key(fault.message).split())[:_LONGEST_ERROR]
        return Reply(status="blocked", error=message) if fault.kind is Kind.BLOCKED else replace(fault, message=message)

    def _settings_named(self, complaint: str, body: Body) -> set[str]:
        # A server that quotes the request back names every setting, whatever its complaint is.
        if not re.search(r"support|deprecated|not allowed|not permitted|only|may not|cannot|unknown", complaint, re.I):
            return set()
        return {name for name in self._droppable if name in complaint.lower() and repr(name) in repr(body)}

    def _without_key(self, text: str) -> str:
        # `redact` leaves short keys alone, but in an error message a mangled word does no harm.
        return re.sub(rf"\b{re.escape(self._key)}\b", "[redacted]", redact(text))

    def _finished(self, reply: Reply, decoding: Decoding, refused: frozenset[str]) -> Reply:
        if not isinstance(reply.text, str):
            raise MalformedReply("the content is not text")
        reply = replace(reply, text=redact(reply.text), reasoning=redact(reply.reasoning or "") or None)
        # A server whose template opens the block sends only its end.
        reply = split_reasoning(reply, already_open=bool(self.spec.reasoning_tokens) and self._ends_a_block(reply))
        if reply.status != "blocked" and not reply.text.strip() and reply.finish_reason == "length":
            error = "no answer: the reasoning used the whole token budget; raise reasoning_tokens"
            reply = replace(reply, status="error", error=error if reply.reasoned else "no answer within the budget")
        sampled = "temperature" in refused or self.spec.extra_body.get("temperature", 0) != 0
        error_text = reply.error and self._without_key(reply.error)[:_LONGEST_ERROR]
        return self._priced(replace(reply, error=error_text, greedy=not (sampled or decoding.temperature)))

    @staticmethod
    def _ends_a_block(reply: Reply) -> bool:
        return THINK_CLOSE in reply.text and not reply.reasoned and "<think>" not in reply.text

    def _priced(self, reply: Reply) -> Reply:
        prices = self.spec.prices
        if not prices or reply.prompt_tokens is None:
            return reply
        per_million = reply.prompt_tokens * prices.input + (reply.completion_tokens or 0) * prices.output
        return replace(reply, cost=round(per_million / 1e6, 10))


def reply_with(text: str | None, ending: object, *, length: bool, blocked: bool, failed: bool, **more: Any) -> Reply:
    """A reply from a provider's text and its reason for ending. A reason that is not known has `failed`."""
    reply = Reply(text=text or "", finish_reason="length" if length else "stop", **more)
    if blocked:
        return replace(reply, status="blocked", finish_reason=None, error=f"blocked by the provider: {ending}")
    if failed:
        problem = "generation failed"
    elif text is None:
        problem = "the content is null"
    elif not reply.text.strip() and (ending is None or reply.completion_tokens == 0):
        problem = "the content is empty, and nothing shows that the model ended it"
    else:
        return reply
    return replace(reply, status="error", error=f"no answer: {problem} (finish reason: {ending})")
