"""Resumes each search as soon as its answer has arrived. `batched_search` is the interface to this module.

A search is a generator, which yields one of three things:

- A handler and a query, for work in this process. The queries of one handler are answered together, as a batch.
- A future, for a request that another thread sends to an API.
- `Branches`, for smaller searches that do not depend on each other.

Searches and handlers run only in the calling thread, so neither has to be thread-safe.
"""

import itertools
import math
import queue
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from harmbench.errors import UserError
from harmbench.models.spending import resume_tracking
from harmbench.scoring.usage import Spending, Usage

Result = TypeVar("Result")

# While API replies are arriving, a local batch waits this long for more queries to join it.
_BATCHING_SECONDS = 0.05
# A thread that brings a reply waits at most this long for it to be saved.
_SAVING_SECONDS = 0.5


@dataclass(kw_only=True, eq=False)
class Query:
    """A query is something that a search needs from a model. Subclasses add the inputs."""

    # The handler that answers the query records here what this one query cost.
    usage: Usage = field(default_factory=Usage)
    # The handler gets at most this many queries in one call. None means that there is no limit.
    max_batch_size: int | None = None

    def can_fail_alone(self, error: Exception) -> bool:
        """Return whether the error may be specific to one query, so that the other searches can continue."""
        return isinstance(error, UserError)


@dataclass(frozen=True)
class Branches:
    """Holds searches that run side by side. The search that yields them continues when all have ended.

    There must be at least one. An exception in any of them stops all the others.
    """

    searches: Sequence["SearchSteps[object]"]
    # At most `limit` branches of one group are in progress at a time, whichever searches they belong to.
    group: Hashable = None
    limit: float = math.inf


class Promise(Future[Result]):
    """A future that another search of the same run resolves, and not an API."""


# A handler answers a batch of queries of one kind, in order.
BatchHandler = Callable[[Sequence[Any]], Sequence[object]]
SearchSteps = Generator[tuple[BatchHandler, Query] | Future[Any] | Branches, Any, Result]


@dataclass(eq=False)
class Task:
    """Holds a search that is in progress."""

    search: SearchSteps[Any]
    # Only a search that `run_batched` was given has accounts. The first holds its total usage.
    accounts: list[Spending] = field(default_factory=list)
    parent: "Task | None" = None
    group: Hashable = None
    # The branches of a group are ranked by age, and pass their rank on to their own branches. Other searches have 0.
    rank: int = 0
    open_branches: int = 0
    has_failed: bool = False

    @property
    def root(self) -> "Task":
        return self.parent.root if self.parent else self


def _answer_queries(handler: BatchHandler, queries: list[Query]) -> Sequence[object]:
    """Return the answer to each query, or the error in its place if that query alone fails."""
    try:
        return handler(queries)
    except Exception as error:
        if not queries[0].can_fail_alone(error):
            raise
        return (
            [error] if len(queries) == 1 else [_answer_queries(handler, [query])[0] for query in queries]
        )


class Scheduler:
    """Holds the searches of one run, and resumes them as their answers arrive.

    A search that has accounts may use a local model in any step, so it is left in `answered` for the caller to resume.
    """

    def __init__(self, shares_errors: bool = True) -> None:
        """With `shares_errors`, a model's UserError ends all the searches. Without it, only its own search fails."""
        self._shares_errors = shares_errors
        self.answered: deque[tuple[Task, object]] = deque()
        # These are the answers that some search is waiting for, and that others may share.
        self.promises: dict[Hashable, Promise[Any]] = {}
        # These are shared with any run that starts within this one, as a call of `Model.generate` does.
        outer = current_scheduler.get(None)
        self.dispatchers: dict[Hashable, Any] = outer.dispatchers if outer else {}
        # This is the rank of the search that is running. An API is sent the requests of the lowest rank first, so that
        # a row that is almost done is finished and saved before new rows are begun.
        self.rank = 0
        self._ranks = itertools.count(1)
        self._ready: deque[tuple[Task, object]] = deque()
        self._queries: dict[Task, tuple[BatchHandler, Query]] = {}
        self._api_futures: dict[Future[Any], Task] = {}
        self._unstarted: dict[Hashable, deque[Task]] = defaultdict(deque)
        self._in_progress: Counter[Hashable] = Counter()
        self._inbox: queue.SimpleQueue[tuple[Task, Future[Any], threading.Event]] = queue.SimpleQueue()
        self._listening_thread: int | None = None
        self._batch_due = math.inf

    def resume(self, task: Task, answer: object) -> None:
        """Run a search until it has to wait. Raise `StopIteration` with its result if it ends."""
        search, token = task.search, current_scheduler.set(self)
        self.rank = task.rank
        try:
            with resume_tracking(task.accounts) if task.accounts else nullcontext():
                need = search.throw(answer) if isinstance(answer, BaseException) else search.send(answer)
        finally:
            current_scheduler.reset(token)
        if isinstance(need, Branches):
            task.open_branches = len(need.searches)
            for branch in need.searches:
                rank = task.rank or (next(self._ranks) if need.group else 0)
                self._unstarted[need.group].append(
                    Task(branch, parent=task, group=need.group, rank=rank)
                )
                if self._in_progress[need.group] < need.limit:
                    self._start_branch(need.group)
        elif isinstance(need, Future):
            if not isinstance(need, Promise):
                self._api_futures[need] = task
            need.add_done_callback(lambda future: self._post(task, future))
        else:
            self._queries[task] = need

    def _start_branch(self, group: Hashable) -> None:
        self._in_progress[group] += 1
        self._ready.append((self._unstarted[group].popleft(), None))

    def wake(self, task: Task, answer: object) -> None:
        """Queue a search to be resumed with this answer."""
        (self.answered if task.accounts else self._ready).append((task, answer))

    def _resume_ready(self) -> None:
        while self._ready:
            task, answer = self._ready.popleft()
            try:
                if not task.root.has_failed:
                    self.resume(task, answer)
            except StopIteration:
                if task.parent:
                    self._end_branch(task.parent, task.group)
            except UserError as error:
                self._fail(task.root, error)

    def _fail(self, root: Task, error: UserError) -> None:
        """Abandon the branches of a search, and queue the error to be raised in it."""
        if self._shares_errors:
            raise error
        if not root.has_failed:
            root.has_failed = True
            self.wake(root, error)
        for future, task in list(self._api_futures.items()):
            if task.root is root and future.cancel():
                del self._api_futures[future]

    def _end_branch(self, parent: Task, group: Hashable) -> None:
        self._in_progress[group] -= 1
        if self._unstarted[group]:
            self._start_branch(group)
        parent.open_branches -= 1
        if not parent.open_branches:
            self.wake(parent, None)

    def _post(self, task: Task, future: Future[Any]) -> None:
        """Hand a finished future to the run, from any thread.

        Unless the run is busy, this waits for it, so that a reply is saved before the next request is sent.
        """
        if not future.cancelled():
            is_handled = threading.Event()
            self._inbox.put((task, future, is_handled))
            if self._listening_thread not in (None, threading.get_ident()):
                is_handled.wait(_SAVING_SECONDS)

    def receive(self, timeout: float | None = 0) -> None:
        """Handle the futures that have finished, after waiting up to `timeout` seconds for the first."""
        self._listening_thread = threading.get_ident()
        try:
            self._resume_ready()
            while True:
                task, future, is_handled = self._inbox.get(timeout=timeout)
                self._api_futures.pop(future, None)
                self.wake(task, future.exception() or future.result())
                self._resume_ready()
                is_handled.set()
                timeout = 0
        except queue.Empty:
            pass
        finally:
            self._listening_thread = None

    def advance(self) -> bool:
        """Answer one batch of queries, or wait for a reply. Return False if no search is left."""
        self.receive()
        if self.answered or not (self._queries or self._api_futures):
            return bool(self.answered)
        now = time.monotonic()
        if self._queries:
            self._batch_due = min(self._batch_due, now + _BATCHING_SECONDS)
        if self._api_futures and now < self._batch_due:
            self.receive(self._batch_due - now if self._queries else None)
        else:
            self._answer_largest_batch()
        return True

    def _answer_largest_batch(self) -> None:
        self._batch_due = math.inf
        batches: dict[BatchHandler, list[Task]] = defaultdict(list)
        for task, (handler, _) in self._queries.items():
            batches[handler].append(task)
        handler, tasks = max(batches.items(), key=lambda batch: len(batch[1]))
        tasks = tasks[: self._queries[tasks[0]][1].max_batch_size]
        token = current_scheduler.set(self)
        try:
            answers = _answer_queries(handler, [self._queries.pop(task)[1] for task in tasks])
            for task, answer in zip(tasks, answers, strict=True):
                self.wake(task, answer)
        except UserError as error:
            for root in {task.root for task in tasks}:
                self._fail(root, error)
        finally:
            current_scheduler.reset(token)

    def close(self) -> None:
        """Cancel the requests that have no reply yet, and let the searches save the replies that have arrived."""
        self._cancel_requests()
        self._ready.clear()
        with suppress(Exception):  # The error that stopped the run is the one to report.
            self.receive()
        self._cancel_requests()

    def _cancel_requests(self) -> None:
        for future in self._api_futures:
            future.cancel()


# This is set while a search or a handler runs.
current_scheduler: ContextVar[Scheduler] = ContextVar("current_scheduler")
