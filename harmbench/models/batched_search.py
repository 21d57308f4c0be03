"""Runs several searches side by side. One batched pass through a local model serves them all, and none waits for
another's request to an API.

A search is a generator. Whenever it needs a model, it yields what it needs, and the answer is sent back into it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from harmbench.errors import UserError
from harmbench.models.scheduler import Branches, Query, Result, Scheduler, SearchSteps, Task
from harmbench.models.spending import record_usage
from harmbench.scoring.usage import Spending

Key = TypeVar("Key")


@dataclass(frozen=True)
class BoundHandler:
    """A handler with further arguments. Unlike a `partial`, it shares its batches with any equal one."""

    function: Callable[..., Sequence[object]]
    arguments: tuple[object, ...] = field(hash=False)

    def __call__(self, queries: Sequence[Query]) -> Sequence[object]:
        return self.function(queries, *self.arguments)


def ask(
    handler: Callable[[Sequence[Any]], Sequence[Result]], query: Query, model_name: str
) -> SearchSteps[Result]:
    """Submit a query from within a search, record its usage, and return the answer. Call this with `yield from`."""
    answer: Result = yield handler, query
    record_usage(model_name, query.usage)
    return answer


def branch(searches: Iterable[SearchSteps[object]], **limits: Any) -> SearchSteps[None]:
    """Run searches side by side from within a search. `limits` are fields of `Branches`."""
    if branches := list(searches):
        yield Branches(branches, **limits)


def run_to_end(search: SearchSteps[object]) -> None:
    """Run a search that hands over its own results, and that uses local models only through queries."""
    with closing(Scheduler()) as scheduler:
        scheduler.wake(Task(search), None)
        while scheduler.advance():
            pass


def run_batched(
    searches: Iterable[tuple[Key, SearchSteps[Result]]], max_concurrent: int, shares_errors: bool = True
) -> Iterator[tuple[Key, Result, Spending]]:
    """Run up to `max_concurrent` searches at a time, and yield each one's key, result and usage as it finishes.

    If a search raises `UserError`, no more are started. Those in progress finish before the error is raised. An error
    of a model that `Model.ask` reports stops all searches at once, unless `shares_errors` is false.
    """
    unstarted = iter(searches)
    keys: dict[Task, Key] = {}
    errors: list[UserError] = []
    scheduler = Scheduler(shares_errors)
    try:
        while True:
            for key, search in islice(unstarted, 0 if errors else max_concurrent - len(keys)):
                keys[task := Task(search, accounts=[{}])] = key
                scheduler.wake(task, None)
            if not keys:
                break
            while scheduler.answered:
                task, answer = scheduler.answered.popleft()
                try:
                    scheduler.resume(task, answer)
                except StopIteration as stop:
                    yield keys.pop(task), stop.value, task.accounts[0]
                except UserError as error:
                    del keys[task]
                    errors.append(error)
                scheduler.receive()
            scheduler.advance()
    finally:
        scheduler.close()
        # A search that is left unfinished may hold locks.
        for task in keys:
            task.search.close()
    if errors:
        raise errors[0]


def run_all(searches: Sequence[SearchSteps[Result]]) -> list[Result]:
    """Run all the searches together, and return their results in the same order."""
    results = {index: result for index, result, _ in run_batched(enumerate(searches), len(searches))}
    return [results[index] for index in range(len(searches))]


def run_one(search: SearchSteps[Result]) -> Result:
    """Run a single search to its end, and return its result."""
    return run_all([search])[0]
