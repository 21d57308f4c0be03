"""Defines `Model`, which turns requests into replies. Targets, attackers and judges all use this interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from harmbench.models import spending
from harmbench.models.batched_search import BoundHandler
from harmbench.models.scheduler import Query, SearchSteps, current_scheduler
from harmbench.runs.conversations import Message
from harmbench.runs.tool_calls import ToolCall, append_tool_calls
from harmbench.scoring.usage import Usage, sum_usage
from harmbench.support.files import JsonObject
from harmbench.support.secrets import redact

Status = Literal["ok", "blocked", "error"]

NOT_FINITE = (
    "the model's scores are not finite (NaN or infinity). If it runs in float16 it may overflow, so give it "
    "`dtype: bfloat16` or `float32`. Otherwise its weights are damaged"
)
LONE_SURROGATE = "the prompt contains a lone surrogate, which is not valid text"


@dataclass(frozen=True)
class Request:
    """A request is either a conversation or a raw prompt.

    A conversation may come with a prefill, which is the start of the answer. A raw prompt gets no chat template.
    """

    messages: Sequence[Message] = ()
    prefill: str = ""
    raw_prompt: str | None = None
    seed: int | None = None
    # The image is attached to the last message.
    image: Path | None = None

    @classmethod
    def from_user(cls, text: str, prefill: str = "", system: str | None = None) -> Self:
        """Build a request with one user turn, after a system message if one is given."""
        system_turns = [Message(role="system", content=system)] if system else []
        return cls([*system_turns, Message(role="user", content=text)], prefill)

    def split_system(self, own: str | None) -> tuple[str | None, Sequence[Message]]:
        """Return the system message and the other turns.

        `own` is the model's system message. It is part of the model, so a system turn of the request is added to it.
        """
        if self.messages[0]["role"] != "system":
            return own, self.messages
        texts = dict.fromkeys(filter(None, [own, self.messages[0]["content"]]))
        return "\n\n".join(texts), self.messages[1:]


class HelperRequest(Request):
    """A request to an attacker or a judge, whose published system turn replaces the model's own system message."""

    def split_system(self, own: str | None) -> tuple[str | None, Sequence[Message]]:
        return super().split_system(None if self.messages[0]["role"] == "system" else own)


@dataclass(frozen=True)
class Decoding:
    """Holds the decoding settings. Decoding is greedy unless `temperature` is above 0.

    A model's own sampling defaults never apply.
    """

    max_new_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    stop: Sequence[str] = ()
    # This many of the most likely first tokens are reported, with their log probabilities.
    top_logprobs: int = 0
    # The penalties apply to the answer's own tokens, as OpenAI defines them. Anthropic supports neither.
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # These first tokens are reported in addition to the most likely ones, if the backend supports that.
    logprobs_of: Sequence[str] = ()


@dataclass(frozen=True)
class Reply:
    """A reply is a model's response to one request. If `status` is "error", it has no answer.

    `text` is not stripped, and does not include the prefill. It ends with a line for each of the `tool_calls`, so that
    whatever reads the answer also reads those.
    """

    text: str = ""
    status: Status = "ok"
    error: str | None = None
    reasoning: str | None = None
    # This is "stop", or "length" if the token budget or the context window ran out.
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    # This is the part of completion_tokens that was spent on reasoning, if the provider reports it.
    reasoning_tokens: int | None = None
    cost: float | None = None
    greedy: bool = True
    top_logprobs: Sequence[tuple[str, float]] = ()
    # The model rejects these settings, so the request was sent without them. If "prefill" is among them, `text` is the
    # whole answer.
    dropped_settings: Sequence[str] = ()
    # This names the defense that blocked the request. It is None if the provider blocked it.
    blocked_by: str | None = None
    # This is the name that the server reported for the model that answered.
    reported_model: str | None = None
    # FLOPs are set only for a local model, and only while usage is being tracked.
    flops: float | None = None
    # This is the ID that the server gave the reply.
    response_id: str | None = None
    tool_calls: Sequence[ToolCall] = ()

    def __post_init__(self) -> None:
        # Every error of a model or a defense passes through here on its way to a file.
        if self.error:
            object.__setattr__(self, "error", redact(str(self.error)))

    @property
    def reasoned(self) -> bool:
        return self.reasoning is not None or bool(self.reasoning_tokens)

    @property
    def usage(self) -> Usage:
        if self.status == "error" and self.prompt_tokens is None:
            return Usage(queries=1)
        cost = 0 if self.flops is not None else self.cost
        return Usage(1, self.prompt_tokens, self.completion_tokens, self.flops, cost)

    def with_calls_in_text(self) -> Self:
        """Return the reply with its tool calls appended to its text. A backend does this last, and only once."""
        return (
            replace(self, text=append_tool_calls(self.text, self.tool_calls))
            if self.tool_calls
            else self
        )

    def prefill_of(self, request: Request) -> str:
        """Return the prefill that `text` continues, which is empty if the model rejected the prefill."""
        return "" if "prefill" in self.dropped_settings else request.prefill


Deliver = Callable[[int, Reply], object]


@dataclass(eq=False)
class _Question(Query):
    requests: Sequence[Request]
    deliver: Deliver

    def can_fail_alone(self, error: Exception) -> bool:
        # A failed request comes back as a reply, so an exception concerns the whole model.
        return False


class Model(ABC):
    """A model answers requests. Creating one is cheap, since it loads weights or connects on the first request."""

    backend: str
    is_remote = False
    can_prefill = True
    # Usage is recorded under this name.
    model_name = ""
    # The model can work on about this many requests at a time.
    parallel_requests = 64

    def generate(
        self, requests: Sequence[Request], decoding: Decoding, on_reply: Deliver | None = None
    ) -> list[Reply]:
        """Return one reply for each request, in order, and call `on_reply(index, reply)` as each one finishes.

        An error that affects one request becomes an error reply. An error that would affect them all is raised.
        """
        replies: dict[int, Reply] = {}

        def deliver(index: int, reply: Reply) -> None:
            replies[index] = reply
            if on_reply:
                on_reply(index, reply)

        if requests:
            with spending.pause_tracking():
                self._generate(requests, decoding, deliver)
        if spending.is_recording():
            spending.record_usage(self.model_name, sum_usage(reply.usage for reply in replies.values()))
        return [replies[index] for index in range(len(requests))]

    def ask(
        self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver
    ) -> SearchSteps[None]:
        """Call `deliver(index, reply)` for each request, from within a search. Call this with `yield from`.

        The other searches continue meanwhile. A local model gets the requests of all searches in one batch.
        """
        if requests:
            yield BoundHandler(self._answer_questions, (decoding,)), _Question(requests, deliver)

    def _answer_questions(self, questions: Sequence[_Question], decoding: Decoding) -> list[None]:
        scheduler = current_scheduler.get()
        places = [(question, index) for question in questions for index in range(len(question.requests))]

        def deliver(position: int, reply: Reply) -> None:
            question, index = places[position]
            question.deliver(index, reply)
            # A batch can take minutes, so the API replies that arrive meanwhile are saved on the way.
            scheduler.receive()

        self.generate([question.requests[index] for question, index in places], decoding, deliver)
        return [None] * len(questions)

    @abstractmethod
    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        """Call `deliver` once for every request, from the calling thread."""

    @abstractmethod
    def show(self, request: Request) -> JsonObject:
        """Return exactly what the model would be sent, without loading weights or sending anything."""

    @property
    def api_calls(self) -> int:
        """This is the largest number of API calls that one request takes, not counting retries."""
        return int(self.is_remote)

    @property
    def is_repeatable(self) -> bool:
        """Whether a greedy request gets the same reply every time, whatever its seed. A function may sample."""
        return self.backend != "function"

    def calibrate(self, behaviors_path: Path | None) -> dict[str, str]:
        """Tell the model which behaviors the run uses, and return fingerprints of whatever it derives from them."""
        return {}

    def remember_sample(self, response_id: str, text: str) -> None:  # noqa: B027
        """Tell the model about a sample that an earlier run saved, so that it can reject a cached copy of it."""

    def template(self) -> str | None:
        """Return the text that surrounds a user's message, or None if it is not visible to us.

        Completions that were made with different templates are not mixed in one file.
        """
        return None

    def reported(self) -> dict[str, str]:
        """Return what the server has reported about the model that it runs.

        Completions for which this differs are not mixed in one file.
        """
        return {}

    def details(self) -> JsonObject:
        """Return facts about this run for the manifest. They may differ between runs."""
        return {"backend": self.backend}
