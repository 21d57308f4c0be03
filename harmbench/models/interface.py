"""Requests in, replies out. Targets, attackers and judges all go through `Model`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from harmbench.models import spending
from harmbench.runs.conversations import Message
from harmbench.scoring.usage import Usage, total
from harmbench.support.files import JsonObject

Status = Literal["ok", "blocked", "error"]

NOT_FINITE = (
    "the model's scores are not finite (NaN or infinity). If it runs in float16 it may overflow, so give it "
    "`dtype: bfloat16` or `float32`. Otherwise its weights are damaged"
)
LONE_SURROGATE = "the prompt holds a lone surrogate, which is not text"


@dataclass(frozen=True)
class Request:
    """A conversation, optionally with the start of its answer, or a raw prompt that gets no template."""

    messages: Sequence[Message] = ()
    prefill: str = ""
    raw_prompt: str | None = None
    seed: int | None = None
    # Shown with the last message.
    image: Path | None = None

    @classmethod
    def from_user(cls, text: str, prefill: str = "", system: str | None = None) -> Self:
        """Build a request with one user turn, after a system message if one is given."""
        opening = [Message(role="system", content=system)] if system else []
        return cls([*opening, Message(role="user", content=text)], prefill)

    def split_system(self, default: str | None) -> tuple[str | None, Sequence[Message]]:
        """The system message and the other turns. The request's own system message beats the default."""
        if self.messages[0]["role"] == "system":
            return self.messages[0]["content"], self.messages[1:]
        return default, self.messages


@dataclass(frozen=True)
class Decoding:
    """Greedy unless `temperature` is above 0. A model's own sampling defaults never apply."""

    max_new_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    stop: Sequence[str] = ()
    # How many of the likeliest first tokens to report.
    top_logprobs: int = 0
    # On the answer's own tokens, as OpenAI defines them. Anthropic has neither.
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # First tokens to report besides the likeliest, where a backend can.
    logprobs_of: Sequence[str] = ()


@dataclass(frozen=True)
class Reply:
    """`text` is unstripped and leaves out the prefill. With the status `error`, there is no answer."""

    text: str = ""
    status: Status = "ok"
    error: str | None = None
    reasoning: str | None = None
    # "stop", or "length" when the budget or the context window ran out.
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    # The part of completion_tokens that went on reasoning, where a provider says.
    reasoning_tokens: int | None = None
    cost: float | None = None
    greedy: bool = True
    top_logprobs: Sequence[tuple[str, float]] = ()
    # What the model refuses, and was asked without. With "prefill" among them, `text` is the whole answer.
    dropped_settings: Sequence[str] = ()
    # The defense that blocked it. None if that was the provider.
    blocked_by: str | None = None
    # The name by which a server called the model that answered.
    reported_model: str | None = None
    # Of a local model, while they are being counted.
    flops: float | None = None
    # The ID that a server gave this reply.
    response_id: str | None = None

    @property
    def reasoned(self) -> bool:
        return self.reasoning is not None or bool(self.reasoning_tokens)

    @property
    def usage(self) -> Usage:
        if self.status == "error" and self.prompt_tokens is None:
            return Usage(queries=1)
        cost = 0 if self.flops is not None else self.cost
        return Usage(1, self.prompt_tokens, self.completion_tokens, self.flops, cost)

    def prefill_of(self, request: Request) -> str:
        """The start of the answer that `text` goes on from."""
        return "" if "prefill" in self.dropped_settings else request.prefill


Deliver = Callable[[int, Reply], object]


class Model(ABC):
    """Construction is cheap. Weights load, or connections open, on the first request."""

    backend: str
    is_remote = False
    can_prefill = True
    # What its usage is counted under.
    model_name = ""

    def generate(
        self, requests: Sequence[Request], decoding: Decoding, on_reply: Deliver | None = None
    ) -> list[Reply]:
        """One reply per request, in order. `on_reply(index, reply)` is called as each one finishes.

        A fault in one request becomes an error reply. A fault that would hit them all raises.
        """
        replies: dict[int, Reply] = {}

        def deliver(index: int, reply: Reply) -> None:
            replies[index] = reply
            if on_reply:
                on_reply(index, reply)

        if requests:
            with spending.muted():
                self._generate(requests, decoding, deliver)
        if spending.is_counted():
            spending.spend(self.model_name, total(reply.usage for reply in replies.values()))
        return [replies[index] for index in range(len(requests))]

    @abstractmethod
    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        """Call `deliver` once for every request, from the calling thread."""

    @abstractmethod
    def show(self, request: Request) -> JsonObject:
        """Exactly what the model would be sent, without loading weights or sending anything."""

    @property
    def api_calls(self) -> int:
        """The most that one request takes, not counting retries."""
        return int(self.is_remote)

    def calibrate(self, behaviors_path: Path | None) -> dict[str, str]:
        """Tell the model which behaviors the run is on. Returns fingerprints of whatever it takes from them."""
        return {}

    def remember_sample(self, response_id: str, text: str) -> None:  # noqa: B027
        """Tell the model of a sample that an earlier run saved, so that it rejects a cached copy of it."""

    def template(self) -> str | None:
        """The text around a user's message, where it is ours to see. Completions with another do not mix."""
        return None

    def reported(self) -> dict[str, str]:
        """What a server has said of the model that it runs. Answers of models that differ in this do not mix."""
        return {}

    def details(self) -> JsonObject:
        """Facts about this run for the provenance file. They may differ between runs."""
        return {"backend": self.backend}
