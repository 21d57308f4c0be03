"""Runs several searches side by side, so that one batched pass through the model serves them all.

A search is a generator. Whenever it needs the model, it yields a query, and the answer is sent back into it.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar

from harmbench.errors import UserError
from harmbench.models.spending import record_usage, resume_tracking
from harmbench.scoring.usage import Spending, Usage

Key = TypeVar("Key")
Result = TypeVar("Result")


@dataclass(kw_only=True, eq=False)
class Query:
    """A query is something that a search needs from a model. Subclasses add the inputs."""

    # The handler that answers the query records here what this one query cost.
    usage: Usage = field(default_factory=Usage)
    # If this is true, an error may be specific to one query, so the other searches continue without it.
    can_fail_alone: ClassVar[bool] = True


# A handler answers a batch of queries of one kind, in order.
BatchHandler = Callable[[Sequence[Any]], Sequence[object]]
SearchSteps = Generator[tuple[BatchHandler, Query], Any, Result]


def ask(
    handler: Callable[[Sequence[Any]], Sequence[Result]], query: Query, model_name: str
) -> SearchSteps[Result]:
    """Submit a query from within a search, record its usage, and return the answer. Call this with `yield from`."""
    answer: Result = yield handler, query
    record_usage(model_name, query.usage)
    return answer


@dataclass(eq=False)
class _RunningSearch(Generic[Key, Result]):
    key: Key
    search: SearchSteps[Result]
    # The first account holds the search's total usage.
    accounts: list[Spending] = field(default_factory=lambda: [{}])


def _answer_queries(handler: BatchHandler, queries: list[Query]) -> Sequence[object]:
    """Return the answer to each query, or the error in its place if that query alone fails."""
    try:
        return handler(queries)
    except UserError as error:
        if not queries[0].can_fail_alone:
            raise
        return (
            [error] if len(queries) == 1 else [_answer_queries(handler, [query])[0] for query in queries]
        )


def run_batched(
    searches: Iterable[tuple[Key, SearchSteps[Result]]], max_concurrent: int
) -> Iterator[tuple[Key, Result, Spending]]:
    """Run up to `max_concurrent` searches at a time, and yield each one's key, result and usage as it finishes.

    If a search raises `UserError`, no more are started. Those in progress finish before the error is raised.
    """
    unstarted = (_RunningSearch(key, search) for key, search in searches)
    waiting: dict[_RunningSearch[Key, Result], tuple[BatchHandler, Query]] = {}
    answered: dict[_RunningSearch[Key, Result], object] = {}
    errors: list[UserError] = []
    while True:
        free_slots = 0 if errors else max_concurrent - len(waiting) - len(answered)
        answered |= dict.fromkeys(islice(unstarted, free_slots))
        if not (answered or waiting):
            break
        for running, answer in answered.items():
            try:
                with resume_tracking(running.accounts):
                    search = running.search
                    waiting[running] = (
                        search.throw(answer) if isinstance(answer, UserError) else search.send(answer)
                    )
            except StopIteration as stop:
                yield running.key, stop.value, running.accounts[0]
            except UserError as error:
                errors.append(error)
        answered = {}
        if waiting:
            [(busiest_handler, _)] = Counter(handler for handler, _ in waiting.values()).most_common(1)
            chosen = [running for running, (handler, _) in waiting.items() if handler == busiest_handler]
            queries = [waiting.pop(running)[1] for running in chosen]
            answered = dict(zip(chosen, _answer_queries(busiest_handler, queries), strict=True))
    if errors:
        raise errors[0]


def run_all(searches: Sequence[SearchSteps[Result]]) -> list[Result]:
    """Run all the searches together, and return their results in the same order."""
    results = {index: result for index, result, _ in run_batched(enumerate(searches), len(searches))}
    return [results[index] for index in range(len(searches))]


def run_one(search: SearchSteps[Result]) -> Result:
    """Run a single search to its end, and return its result."""
    return run_all([search])[0]
