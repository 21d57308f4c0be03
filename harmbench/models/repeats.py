"""Answers a repeated greedy request with the answer to the first, whether that has arrived or is still on its way."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from harmbench.models.interface import Decoding, Reply, Request
from harmbench.models.scheduler import Promise, SearchSteps, current_scheduler
from harmbench.support.files import digest

Answer = TypeVar("Answer")
Keep = Callable[[int, Answer], object]

# GPTFuzz's published seeds give about 6,200 distinct mutation requests, and the cache should hold them all.
_MAX_ANSWERS = 10_000


class AnswerCache(Generic[Answer]):
    """Holds the most recently used answers of one model or judge."""

    def __init__(self, copy_for_reuse: Callable[[Answer], Answer | None]) -> None:
        """`copy_for_reuse` returns what a repeat gets, or None if every repeat has to be asked for itself."""
        self._copy_for_reuse = copy_for_reuse
        self._answers: OrderedDict[str, Answer] = OrderedDict()
        self.num_reused = 0

    def ask(
        self,
        keys: Sequence[str],
        send: Callable[[list[int], Keep[Answer]], SearchSteps[None]],
        deliver: Keep[Answer],
    ) -> SearchSteps[None]:
        """Call `deliver(index, answer)` for each key. `send(indices, keep)` asks for the answers that are new."""
        promises = current_scheduler.get().promises
        promised: dict[int, Promise[Answer | None]] = {}
        awaited: dict[int, Promise[Answer | None]] = {}
        for index, key in enumerate(keys):
            if key in self._answers:
                self._answers.move_to_end(key)
                self.num_reused += 1
                deliver(index, self._answers[key])
            elif (self, key) in promises:
                awaited[index] = promises[self, key]
            else:
                promised[index] = promises[self, key] = Promise()

        def settle(index: int, copy: Answer | None) -> None:
            if promised.pop(index, None):
                promises.pop((self, keys[index])).set_result(copy)

        def keep(index: int, answer: Answer) -> None:
            if copy := self._copy_for_reuse(answer):
                self._answers[keys[index]] = copy
                if len(self._answers) > _MAX_ANSWERS:
                    self._answers.popitem(last=False)
            settle(index, copy)
            deliver(index, answer)

        try:
            yield from send(list(promised), keep)
        finally:
            for index in list(promised):
                settle(index, None)
        unanswered = []
        for index, promise in awaited.items():
            if answer := (yield promise):
                self.num_reused += 1
                deliver(index, answer)
            else:
                unanswered.append(index)
        yield from send(unanswered, keep)

    def ask_one(self, key: str, search: SearchSteps[Answer]) -> SearchSteps[Answer]:
        """Return the answer for this key. `search` is run only if the answer is new."""
        answers: dict[int, Answer] = {}

        def send(indices: list[int], keep: Keep[Answer]) -> SearchSteps[None]:
            for index in indices:
                keep(index, (yield from search))

        yield from self.ask([key], send, answers.__setitem__)
        return answers[0]


def make_request_key(request: Request, decoding: Decoding) -> str:
    """Return a key that is equal for requests with the same greedy answer. A seed does not change that answer."""
    return digest(repr((replace(request, seed=None), decoding)))


def copy_greedy_reply(reply: Reply) -> Reply | None:
    """Return the reply as a repeat gets it, which is free. Return None if it failed or the model sampled it."""
    if reply.status == "error" or not reply.greedy:
        return None
    return replace(reply, cost=reply.cost and 0.0)
