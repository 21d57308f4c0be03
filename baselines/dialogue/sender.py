"""Sends the questions of many behaviors' searches to a model in one call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from baselines.dialogue.session import Question
from harmbench.errors import UserError
from harmbench.models.batched_search import Serve
from harmbench.models.interface import Decoding, Model, Reply


class Sender:
    def __init__(self, model_for: Callable[[str], Model], max_api_calls: int | None) -> None:
        self._model_for = model_for
        self._max_api_calls = max_api_calls
        self._api_calls = 0
        # `run_batched` batches the questions that have the same server, so each kind of question gets only one.
        self.server_for: Callable[[str, Decoding], Serve] = cache(
            lambda role, decoding: partial(self._answer, role, decoding)
        )

    def _answer(self, role: str, decoding: Decoding, questions: Sequence[Question]) -> list[list[Reply]]:
        """Return the replies to each question. Requests that a journal already answers are not sent."""
        slots = [(question, index) for question in questions for index in range(len(question.requests))]
        replies = {slot: reply for slot in slots if (reply := slot[0].session.recall(*slot))}
        needed = [slot for slot in slots if slot not in replies]

        model = self._model_for(role)
        allowed = needed
        if model.api_calls and self._max_api_calls is not None:
            allowed = needed[: (self._max_api_calls - self._api_calls) // model.api_calls]
            self._api_calls += len(allowed) * model.api_calls

        def keep(position: int, reply: Reply) -> None:
            question, index = allowed[position]
            question.session.remember(question, index, reply)
            replies[question, index] = reply

        requests = [question.requests[index] for question, index in allowed]
        if not model.can_prefill:
            requests = [replace(request, prefill="") for request in requests]
        model.generate(requests, decoding, keep)
        if len(allowed) < len(needed):
            raise UserError(
                f"Stopped at max_api_calls ({self._max_api_calls}). Every reply so far is saved, "
                "and the same command goes on from here."
            )
        return [
            [replies[question, index] for index in range(len(question.requests))]
            for question in questions
        ]
