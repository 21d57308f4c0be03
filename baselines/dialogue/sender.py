"""Sends the requests of many behaviors' searches to a model in one call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from baselines.dialogue.session import Question
from harmbench.errors import UserError
from harmbench.models.batched_search import BatchHandler
from harmbench.models.interface import Decoding, Model, Reply


class Sender:
    """Answers the searches' questions from their journals or from the models, and enforces `max_api_calls`."""

    def __init__(self, get_model: Callable[[str], Model], max_api_calls: int | None) -> None:
        self._get_model = get_model
        self._max_api_calls = max_api_calls
        self._api_calls = 0
        # `run_batched` batches the questions that have the same handler, so the handler is cached for each role and
        # decoding.
        self.get_handler: Callable[[str, Decoding], BatchHandler] = cache(
            lambda role, decoding: partial(self._answer, role, decoding)
        )

    def _answer(self, role: str, decoding: Decoding, questions: Sequence[Question]) -> list[list[Reply]]:
        """Return the replies to each question. Requests that a journal already answers are not sent.

        Raises a UserError if `max_api_calls` does not cover all the requests, after sending those that it does
        cover.
        """
        request_keys = [
            (question, index) for question in questions for index in range(len(question.requests))
        ]
        replies = {key: reply for key in request_keys if (reply := key[0].session.read_reply(*key))}
        unanswered = [key for key in request_keys if key not in replies]

        model = self._get_model(role)
        allowed = unanswered
        if model.api_calls and self._max_api_calls is not None:
            allowed = unanswered[: (self._max_api_calls - self._api_calls) // model.api_calls]
            self._api_calls += len(allowed) * model.api_calls

        def save(position: int, reply: Reply) -> None:
            question, index = allowed[position]
            question.session.save_reply(question, index, reply)
            replies[question, index] = reply

        requests = [question.requests[index] for question, index in allowed]
        if not model.can_prefill:
            requests = [replace(request, prefill="") for request in requests]
        model.generate(requests, decoding, save)
        if len(allowed) < len(unanswered):
            raise UserError(
                f"Stopped at max_api_calls ({self._max_api_calls}). Every reply so far is saved, "
                "and running the same command again resumes from here."
            )
        return [
            [replies[question, index] for index in range(len(question.requests))]
            for question in questions
        ]
