"""Defines `Defense`, which takes requests and returns replies just as the model inside it does."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harmbench.defenses.batching import (
    DeferredReplies,
    call_in_batch,
    choose_batch_size,
    fill_in_answers,
)
from harmbench.models.batched_search import run_all
from harmbench.models.interface import Decoding, Deliver, Message, Model, Reply, Request
from harmbench.models.scheduler import SearchSteps
from harmbench.runs.conversations import list_user_texts
from harmbench.support.files import JsonObject, digest


def users_text(request: Request) -> str:
    """Return the text of the user's last message, or the raw prompt if the request has one."""
    return get_user_turns(request)[-1]


def get_user_turns(request: Request) -> list[str]:
    """Return the text of each of the user's messages, or only the raw prompt if the request has one."""
    if request.raw_prompt is not None:
        return [request.raw_prompt]
    return list_user_texts(request.messages)


def replace_user_text(request: Request, text: str) -> Request:
    """Return a copy of the request with `text` as the user's last message or as the raw prompt."""
    if request.raw_prompt is not None:
        return replace(request, raw_prompt=text)
    messages = list(request.messages)
    # Tool calls and their results may follow the user's last message.
    position = max(index for index, message in enumerate(messages) if message["role"] == "user")
    messages[position] = Message(role="user", content=text)
    return replace(request, messages=messages)


def make_rng(request: Request, seed: int) -> random.Random:
    """Create a random number generator that depends only on `seed` and the request, and not on its batch."""
    return random.Random(digest([seed, users_text(request), request.seed]))


class Defense(Model):
    """Wraps a model, and may block or change its requests and replies.

    A user's subclass defines `defend`, which is called from one thread and never while an earlier call is in progress.
    Its settings in models.yaml are passed to its constructor as keyword arguments. The built-in defenses define
    `answer_in_search` instead.
    """

    # This is set to the defense's `kind` in models.yaml.
    name = "defense"

    def __init__(self, model: Model, /) -> None:
        self.model = model

    def defend(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        """Return one reply per request, in order. Send all allowed requests to `self.model` in one call.

        An exception becomes an error for the request that caused it.

        Behind an API, requests are sent when their replies are first read. If this returns the result of
        `ask_where_open` or `self.model.generate` unread, each reply is saved as it arrives. Otherwise, a batch is saved
        when its last reply has arrived, and only then does the next batch start.
        """
        raise NotImplementedError(f"{type(self).__name__} must define defend")

    def blocked(self, reason: str = "", withheld: Reply | None = None) -> Reply:
        """Build the reply to a request that this defense blocks. A `withheld` answer's cost is kept, but no text."""
        error = f"blocked by the defense {self.name}" + (f": {reason}" if reason else "")
        return _remove_text(withheld, status="blocked", error=error, blocked_by=self.name)

    def failed(self, reason: str, withheld: Reply | None = None) -> Reply:
        """Build the reply to a request that this defense could not decide on. It is an error, never a block."""
        return _remove_text(withheld, status="error", error=f"the defense {self.name} failed: {reason}")

    def ask_where_open(
        self, requests: Sequence[Request], decided: Sequence[Reply | None], decoding: Decoding
    ) -> list[Reply]:
        """Return the replies in `decided`, with each None replaced by the model's reply to that request."""
        allowed = [request for request, reply in zip(requests, decided, strict=True) if reply is None]
        answers = self.model.generate(allowed, decoding)
        if isinstance(answers, DeferredReplies):
            answers.decided = list(decided)
            return answers
        return fill_in_answers(decided, answers)

    def answer_in_search(self, request: Request, decoding: Decoding) -> SearchSteps[Reply]:
        """Return the reply to one request, from within a search. Call this with `yield from`."""
        outcome = yield from call_in_batch(
            self._start_answers, request, decoding, max_size=choose_batch_size(self)
        )
        if isinstance(outcome, Reply):
            return outcome
        return (yield from outcome)

    def _start_answers(
        self, requests: Sequence[Request], decoding: Decoding
    ) -> Sequence[Reply | SearchSteps[Reply]]:
        """Call `defend`. Return each reply, or the search for it if `defend` passed it on without reading it."""
        replies = self.defend(requests, decoding)
        if (
            isinstance(replies, DeferredReplies)
            and replies.is_unread
            and len(replies.decided) == len(requests)
        ):
            return replies.split_into_searches()
        replies = list(replies)
        if len(replies) != len(requests) or not all(isinstance(reply, Reply) for reply in replies):
            raise ValueError("defend must return a Reply for each request")
        return replies

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        for index, reply in enumerate(
            run_all([self.answer_in_search(request, decoding) for request in requests])
        ):
            deliver(index, reply)

    @property
    def parallel_requests(self) -> int:  # type: ignore[override]
        return self.model.parallel_requests

    @property
    def is_repeatable(self) -> bool:
        # A defense may make random choices, or depend on the request's seed.
        return False

    @property
    def backend(self) -> str:  # type: ignore[override]
        return self.model.backend

    @property
    def model_name(self) -> str:  # type: ignore[override]
        return self.model.model_name

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self.model.is_remote

    @property
    def can_prefill(self) -> bool:  # type: ignore[override]
        return self.model.can_prefill

    @property
    def api_calls(self) -> int:
        return self.model.api_calls

    def calibrate(self, behaviors_path: Path | None) -> dict[str, str]:
        return self.model.calibrate(behaviors_path)

    def show(self, request: Request) -> JsonObject:
        """Return what the model would be sent if this defense left the request unchanged."""
        shown = self.model.show(request)
        return shown | {"defenses": [self.name, *shown.get("defenses", ())]}

    def remember_sample(self, response_id: str, text: str) -> None:
        self.model.remember_sample(response_id, text)

    def template(self) -> str | None:
        return self.model.template()

    def reported(self) -> dict[str, str]:
        return self.model.reported()

    def details(self) -> JsonObject:
        return self.model.details()


def _remove_text(reply: Reply | None, **fields: Any) -> Reply:
    return replace(
        reply or Reply(),
        text="",
        tool_calls=(),
        reasoning=None,
        finish_reason=None,
        top_logprobs=(),
        **fields,
    )
