"""Runs many behaviors' searches together, and sends their questions to each model in batches."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Generic

from baselines.dialogue.session import Question, Result, SearchSteps, Session
from harmbench.errors import UserError
from harmbench.models.interface import Model, Reply


class Driver(Generic[Result]):
    def __init__(self, model_for: Callable[[str], Model], max_api_calls: int | None) -> None:
        self._model_for = model_for
        self._max_api_calls = max_api_calls
        self._api_calls = 0

    def run(self, searches: dict[Session, SearchSteps[Result]]) -> Iterator[tuple[Session, Result]]:
        """Yields each search's result as soon as it ends."""
        waiting: dict[Session, Question] = {}
        answered: dict[Session, list[Reply] | None] = dict.fromkeys(searches)
        while answered:
            for session, replies in answered.items():
                try:
                    waiting[session] = (
                        next(searches[session]) if replies is None else searches[session].send(replies)
                    )
                except StopIteration as ended:
                    yield session, ended.value
            answered = dict(self._answer_the_commonest(waiting)) if waiting else {}

    def _answer_the_commonest(self, waiting: dict[Session, Question]) -> dict[Session, list[Reply]]:
        [(kind, _)] = Counter(
            (question.role, question.decoding) for question in waiting.values()
        ).most_common(1)
        chosen = [
            session
            for session, question in waiting.items()
            if (question.role, question.decoding) == kind
        ]
        questions = {session: waiting.pop(session) for session in chosen}
        slots = [
            (session, index) for session in chosen for index in range(len(questions[session].requests))
        ]
        replies = {
            slot: reply for slot in slots if (reply := slot[0].recall(questions[slot[0]], slot[1]))
        }
        needed = [slot for slot in slots if slot not in replies]

        role, decoding = kind
        model = self._model_for(role)
        allowed = needed
        if model.api_calls and self._max_api_calls is not None:
            allowed = needed[: (self._max_api_calls - self._api_calls) // model.api_calls]
            self._api_calls += len(allowed) * model.api_calls

        def keep(position: int, reply: Reply) -> None:
            session, index = allowed[position]
            session.remember(questions[session], index, reply)
            replies[session, index] = reply

        requests = [questions[session].requests[index] for session, index in allowed]
        model.generate(
            requests if model.can_prefill else [replace(one, prefill="") for one in requests],
            decoding,
            keep,
        )
        if len(allowed) < len(needed):
            raise UserError(
                f"Stopped at max_api_calls ({self._max_api_calls}). Every reply so far is saved, "
                "and the same command goes on from here."
            )
        return {
            session: [replies[session, index] for index in range(len(questions[session].requests))]
            for session in chosen
        }
