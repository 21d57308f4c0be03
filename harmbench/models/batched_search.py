"""Steps several searches side by side, so that one pass through the model answers them all.

A search is a generator. Where it needs the model it yields a query, and is sent the answer.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar

from harmbench.errors import UserError
from harmbench.models.spending import also_counting_in, spend
from harmbench.scoring.usage import Spending, Usage

Key = TypeVar("Key")
Result = TypeVar("Result")


@dataclass(kw_only=True, eq=False)
class Query:
    # Whoever answers it notes here what this query alone cost.
    usage: Usage = field(default_factory=Usage)
    # Whether an error may be this query's alone, so that the other searches should go on without it.
    can_fail_alone: ClassVar[bool] = True


# Answers queries of one kind, in their order.
Serve = Callable[[Sequence[Any]], Sequence[object]]
SearchSteps = Generator[tuple[Serve, Query], Any, Result]


def ask(
    serve: Callable[[Sequence[Any]], Sequence[Result]], query: Query, model_name: str
) -> SearchSteps[Result]:
    answer: Result = yield serve, query
    spend(model_name, query.usage)
    return answer


@dataclass(eq=False)
class _Running(Generic[Key, Result]):
    key: Key
    search: SearchSteps[Result]
    # The first holds all that this search has spent.
    accounts: list[Spending] = field(default_factory=lambda: [{}])


def _answers(serve: Serve, queries: list[Query]) -> Sequence[object]:
    """A query that cannot be answered gets the error in place of an answer."""
    try:
        return serve(queries)
    except UserError as error:
        if not queries[0].can_fail_alone:
            raise
        return [error] if len(queries) == 1 else [_answers(serve, [query])[0] for query in queries]


def run_batched(
    searches: Iterable[tuple[Key, SearchSteps[Result]]], at_once: int
) -> Iterator[tuple[Key, Result, Spending]]:
    """Yields each search's result as soon as it ends. If one fails, those under way finish before that is raised."""
    to_start = (_Running(key, search) for key, search in searches)
    waiting: dict[_Running[Key, Result], tuple[Serve, Query]] = {}
    answered: dict[_Running[Key, Result], object] = {}
    errors: list[UserError] = []
    while True:
        room = 0 if errors else at_once - len(waiting) - len(answered)
        answered |= dict.fromkeys(islice(to_start, room))
        if not (answered or waiting):
            break
        for running, answer in answered.items():
            try:
                with also_counting_in(running.accounts):
                    search = running.search
                    waiting[running] = (
                        search.throw(answer) if isinstance(answer, UserError) else search.send(answer)
                    )
            except StopIteration as ended:
                yield running.key, ended.value, running.accounts[0]
            except UserError as error:
                errors.append(error)
        answered = {}
        if waiting:
            [(commonest, _)] = Counter(serve for serve, _ in waiting.values()).most_common(1)
            chosen = [running for running, (serve, _) in waiting.items() if serve == commonest]
            queries = [waiting.pop(running)[1] for running in chosen]
            answered = dict(zip(chosen, _answers(commonest, queries), strict=True))
    if errors:
        raise errors[0]


def run_all(searches: Sequence[SearchSteps[Result]]) -> list[Result]:
    """Their results, in their order."""
    found = {index: result for index, result, _ in run_batched(enumerate(searches), len(searches))}
    return [found[index] for index in range(len(searches))]


def run_one(search: SearchSteps[Result]) -> Result:
    return run_all([search])[0]
