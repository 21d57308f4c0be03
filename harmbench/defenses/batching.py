"""Gathers single requests into batches for the code that needs them: local models, and a user's `defend`."""

from collections import UserList
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeVar

from harmbench.errors import UserError
from harmbench.models.batched_search import BoundHandler
from harmbench.models.gpus import is_device_error
from harmbench.models.interface import Decoding, Model, Reply, Request
from harmbench.models.scheduler import Query, Result, SearchSteps

Value = TypeVar("Value")


def may_concern_one_request(error: Exception) -> bool:
    """Return whether other requests may succeed despite this error. A UserError or a GPU error affects them all."""
    return not (isinstance(error, UserError) or is_device_error(error))


@dataclass(eq=False)
class _Item(Query):
    value: object

    def can_fail_alone(self, error: Exception) -> bool:
        return may_concern_one_request(error)


def _call_with_values(
    items: Sequence[_Item], function: Callable[..., Iterable[object]], *arguments: object
) -> list[object]:
    results = list(function([item.value for item in items], *arguments))
    if len(results) != len(items):
        raise ValueError(f"{function.__name__} gave {len(results)} result(s) for {len(items)} input(s)")
    return results


def call_in_batch(
    function: Callable[..., Iterable[Result]],
    value: object,
    *arguments: object,
    max_size: int | None = None,
) -> SearchSteps[Result]:
    """Return the result for `value` from one call of `function(values, *arguments)` with other searches' values.

    If that call raises, the values are retried one at a time, so that one bad request does not make the others fail.
    """
    handler = BoundHandler(_call_with_values, (function, *arguments))
    return (yield handler, _Item(value, max_batch_size=max_size))


def choose_batch_size(model: Model) -> int | None:
    """Return how many requests a user's defense may get in one call, or None for no limit.

    The replies are saved only when the call returns. A model that uses an API therefore gets a limit, so that a killed
    run loses few replies that were paid for.
    """
    return max(model.parallel_requests, Model.parallel_requests) if model.api_calls else None


def _generate_for_groups(
    groups: Sequence[Sequence[Request]], model: Model, decoding: Decoding
) -> list[list[Reply]]:
    replies = iter(model.generate([request for group in groups for request in group], decoding))
    return [[next(replies) for _ in group] for group in groups]


def ask_model(model: Model, requests: Sequence[Request], decoding: Decoding) -> SearchSteps[list[Reply]]:
    """Return the model's replies, from within a defense's search. Call this with `yield from`."""
    if not model.api_calls:
        return (yield from call_in_batch(_generate_for_groups, requests, model, decoding))
    replies: dict[int, Reply] = {}
    yield from model.ask(requests, decoding, replies.__setitem__)
    return [replies[index] for index in range(len(requests))]


def ask_for_reply(model: Model, request: Request, decoding: Decoding) -> SearchSteps[Reply]:
    """Return the model's reply to one request, from within a defense's search. Call this with `yield from`."""
    [reply] = yield from ask_model(model, [request], decoding)
    return reply


def fill_in_answers(decided: Sequence[Reply | None], answers: Iterable[Value]) -> list[Reply | Value]:
    """Return `decided`, with each None replaced by the next answer."""
    remaining = iter(answers)
    return [reply or next(remaining) for reply in decided]


class DeferredReplies(UserList[Reply]):
    """A list of replies whose requests are sent when it is first read.

    If a user's `defend` returns it unread, each request is sent by itself, and each reply is saved as it arrives. The
    next call of `defend` then need not wait for the slowest reply, although the calls never overlap.
    """

    # Each None stands for the model's reply to the next request.
    decided: Sequence[Reply | None] = ()
    _call: tuple[Model, list[Request], Decoding]

    @classmethod
    def defer(cls, model: Model, requests: Sequence[Request], decoding: Decoding) -> Self:
        """Return the model's replies to these requests, without sending any yet."""
        replies = cls()
        del replies.data
        replies.decided, replies._call = [None] * len(requests), (model, list(requests), decoding)
        return replies

    @cached_property
    def data(self) -> list[Reply]:  # type: ignore[override]
        model, requests, decoding = self._call
        return fill_in_answers(self.decided, model.generate(requests, decoding))

    @property
    def is_unread(self) -> bool:
        return "data" not in vars(self)

    def split_into_searches(self) -> list[Reply | SearchSteps[Reply]]:
        """Return each reply that is decided, and the search for each other one."""
        model, requests, decoding = self._call
        return fill_in_answers(
            self.decided, (ask_for_reply(model, request, decoding) for request in requests)
        )
