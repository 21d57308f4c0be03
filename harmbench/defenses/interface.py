"""A defense takes requests and gives replies, as the model inside it does."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harmbench.models.interface import Decoding, Deliver, Message, Model, Reply, Request
from harmbench.support.files import JsonObject, digest

# Replies are handed over, and so saved, after each batch.
_BATCH_FOR_AN_API = 64
_BATCH = 256


def users_text(request: Request) -> str:
    """The last thing that the user said."""
    return request.raw_prompt if request.raw_prompt is not None else request.messages[-1]["content"]


def users_turns(request: Request) -> list[str]:
    """All that the user has said."""
    if request.raw_prompt is not None:
        return [request.raw_prompt]
    return [message["content"] for message in request.messages if message["role"] == "user"]


def with_text(request: Request, text: str) -> Request:
    """The request, with the user saying this instead."""
    if request.raw_prompt is not None:
        return replace(request, raw_prompt=text)
    return replace(request, messages=[*request.messages[:-1], Message(role="user", content=text)])


def dice_for(request: Request, seed: int) -> random.Random:
    """Random numbers that depend on the request alone, and not on its batch."""
    return random.Random(digest([seed, users_text(request), request.seed]))


class Defense(Model):
    """A subclass defines `defend`. Its settings in models.yaml are its constructor's keyword arguments."""

    # Its `kind` in models.yaml.
    name = "defense"

    def __init__(self, model: Model, /) -> None:
        self.model = model

    def defend(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        """One reply for each request, in order. Ask `self.model` for all that are let through in one call."""
        raise NotImplementedError(f"{type(self).__name__} must define defend")

    def blocked(self, reason: str = "", withheld: Reply | None = None) -> Reply:
        """For a request that this defense stops. Of a `withheld` answer, only the cost is kept."""
        error = f"blocked by the defense {self.name}" + (f": {reason}" if reason else "")
        return _without_text(withheld, status="blocked", error=error, blocked_by=self.name)

    def failed(self, reason: str, withheld: Reply | None = None) -> Reply:
        """For a request on which this defense could not decide. That is an error, and never a block."""
        return _without_text(withheld, status="error", error=f"the defense {self.name} failed: {reason}")

    def ask_where_open(
        self, requests: Sequence[Request], decided: Sequence[Reply | None], decoding: Decoding
    ) -> list[Reply]:
        """`decided`, with the model's reply wherever that has None."""
        let_through = [
            request for request, reply in zip(requests, decided, strict=True) if reply is None
        ]
        answers = iter(self.model.generate(let_through, decoding))
        return [reply or next(answers) for reply in decided]

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        size = _BATCH_FOR_AN_API if self.model.is_remote else _BATCH
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            replies = list(self.defend(batch, decoding))
            if len(replies) != len(batch) or not all(isinstance(reply, Reply) for reply in replies):
                raise ValueError("defend must return a Reply for each request")
            for index, reply in enumerate(replies, start):
                deliver(index, reply)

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
        """What the model would be sent if this defense left the request as it is."""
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


def _without_text(reply: Reply | None, **fields: Any) -> Reply:
    return replace(
        reply or Reply(), text="", reasoning=None, finish_reason=None, top_logprobs=(), **fields
    )
