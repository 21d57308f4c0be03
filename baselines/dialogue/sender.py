"""Sends the requests of many behaviors' searches to the models of their roles.

A repeated greedy request gets the earlier reply, whichever behavior made it. The repeat counts its query, tokens and
FLOPs again, so that those do not depend on which behaviors ran together. It costs no money, so that the total is what
was paid. A sampled or failed reply is never reused. Neither is the reply of a model that may not be repeatable, such
as a Python function, or a target behind `smoothllm`, `paraphrase` or a user's defense.

If every model is local, the batches are the same in each run. Otherwise they depend on when the API's replies arrive,
which can change a local model's rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from harmbench.errors import UserError
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Decoding, Deliver, Model, Reply, Request
from harmbench.models.repeats import AnswerCache, copy_greedy_reply, make_request_key


class Sender:
    """Sends each distinct greedy request only once, and enforces `max_api_calls`."""

    def __init__(self, get_model: Callable[[str], Model], max_api_calls: int | None) -> None:
        self._get_model = get_model
        self._max_api_calls = max_api_calls
        self._api_calls = 0
        self._caches: dict[str, AnswerCache[Reply]] = {}

    @property
    def num_reused(self) -> int:
        return sum(cache.num_reused for cache in self._caches.values())

    def send(
        self, role: str, requests: Sequence[Request], decoding: Decoding, deliver: Deliver
    ) -> SearchSteps[None]:
        """Deliver a reply for each request, from within a search.

        Raises a UserError if `max_api_calls` does not cover all the requests, after sending those that it does
        cover.
        """
        model = self._get_model(role)
        if not model.can_prefill:
            requests = [replace(request, prefill="") for request in requests]

        def send_some(indices: list[int], keep: Deliver) -> SearchSteps[None]:
            allowed = indices
            if model.api_calls and self._max_api_calls is not None:
                allowed = indices[: (self._max_api_calls - self._api_calls) // model.api_calls]
                self._api_calls += len(allowed) * model.api_calls
            yield from model.ask(
                [requests[index] for index in allowed],
                decoding,
                lambda position, reply: keep(allowed[position], reply),
            )
            if len(allowed) < len(indices):
                raise UserError(
                    f"Stopped at max_api_calls ({self._max_api_calls}). Every reply so far is saved, "
                    "and running the same command again resumes from here."
                )

        if decoding.temperature or not model.is_repeatable:
            return send_some(list(range(len(requests))), deliver)
        # A guard shows only with its first verdict whether it is greedy.
        cache = self._caches.setdefault(
            role, AnswerCache(lambda reply: copy_greedy_reply(reply) if model.is_repeatable else None)
        )
        return cache.ask(
            [make_request_key(request, decoding) for request in requests], send_some, deliver
        )
