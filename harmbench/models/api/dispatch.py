"""Runs API calls concurrently, with retries. One thread does the bookkeeping, for as long as there are calls."""

import heapq
import itertools
import queue
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from harmbench.models.api.errors import ApiFailure, EndpointError, FailureKind
from harmbench.models.api.throttle import Throttle
from harmbench.models.interface import Reply

FIRST_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30
# A longer Retry-After means that a quota is used up. Rerunning later is better than leaving a job idle.
_MAX_RETRY_AFTER_SECONDS = 900
# Throttling is normal, and a rate limit can take a minute to clear, so it uses up only a fraction of a retry.
_THROTTLES_PER_RETRY = 3
# An endpoint is considered dead once this many requests run out of retries with no reply in between.
_DEAD_ENDPOINT_FAILURES = 8


@dataclass(order=True)
class Call:
    """Holds one request until it has a final outcome. Calls are ordered by when they are due, by rank, and by age."""

    due: float = field(default=0, init=False)
    rank: int
    number: int = field(default_factory=itertools.count().__next__, init=False)
    attempt: Callable[[], Reply | ApiFailure]
    # This is the request's estimated size.
    tokens: float
    # The dispatcher's thread calls this with the reply, or with the exception that ended the call.
    receive: Callable[[Reply | BaseException], None]
    # If this future is cancelled, the request is not sent again.
    future: Future[Reply]
    attempts: int = 0
    retries_used: float = 0
    first_started: float = 0
    ticket: int = 0


class Dispatcher:
    """Sends a model's requests. It lives as long as the model, so that what it learns about the server is kept."""

    def __init__(self, endpoint: str, throttle: Throttle, max_retries: int) -> None:
        self._endpoint = endpoint
        self._throttle = throttle
        self._max_retries = max_retries
        self._has_first_outcome = False
        self._last_answer = float("-inf")
        self._failures_in_a_row = 0
        self._unsent: list[Call] = []
        self._backing_off: list[Call] = []
        self._in_flight = 0
        # A new call has no outcome yet. This queue is the only way in which other threads reach the bookkeeping.
        self._events: queue.SimpleQueue[tuple[Call, Reply | ApiFailure | BaseException | None]] = (
            queue.SimpleQueue()
        )
        self._lock = threading.Lock()
        self._is_running = False

    def submit(self, call: Call) -> None:
        """Queue a call, from any thread."""
        with self._lock:
            self._events.put((call, None))
            if not self._is_running:
                # Use daemon threads, so that exiting after Ctrl-C or a bad key does not wait for requests in flight.
                threading.Thread(target=self._run, daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._events.empty() and not (self._unsent or self._backing_off or self._in_flight):
                    self._is_running = False
                    return
            now, due = time.monotonic(), self._compute_next_start()
            if due is not None and due <= now and self._events.empty():
                self._start_next(now)
                continue
            try:
                call, outcome = self._events.get(timeout=None if due is None else max(0, due - now))
            except queue.Empty:
                continue
            if outcome is None:
                heapq.heappush(self._unsent, call)
            else:
                self._finish(call, outcome)

    def _start_next(self, now: float) -> None:
        is_retry_due = self._backing_off and self._backing_off[0].due <= now
        call = heapq.heappop(self._backing_off if is_retry_due else self._unsent)
        if call.future.cancelled():
            return
        call.first_started = call.first_started or now
        call.attempts += 1
        call.ticket = self._throttle.start(now, call.tokens)
        self._in_flight += 1
        try:
            threading.Thread(target=self._work, args=[call], daemon=True).start()
        except RuntimeError as error:  # The system allows no more threads.
            self._finish(call, error)

    def _work(self, call: Call) -> None:
        try:
            self._events.put((call, call.attempt()))
        except BaseException as error:
            self._events.put((call, error))

    def _finish(self, call: Call, outcome: Reply | ApiFailure | BaseException) -> None:
        """Deliver the call's reply or queue its retry. An `EndpointError` also ends every call that is waiting."""
        self._in_flight -= 1
        try:
            if isinstance(outcome, BaseException):
                raise outcome
            if reply := self._handle_outcome(call, outcome):
                call.receive(reply)
            else:
                heapq.heappush(self._backing_off, call)
        except BaseException as error:
            call.receive(error)
            for calls in (self._backing_off, self._unsent):
                while calls and isinstance(error, EndpointError):
                    calls.pop().receive(error)

    def _compute_next_start(self) -> float | None:
        """Return the time at which another request may start, or None if one has to finish first."""
        # The very first request is sent alone, so that a bad key costs only one request.
        if self._in_flight >= (self._throttle.concurrency if self._has_first_outcome else 1):
            return None
        # Hold back new requests while many are waiting for a retry, since they would probably fail too.
        if self._unsent and len(self._backing_off) < self._throttle.max_concurrency:
            return self._throttle.next_start
        return max(self._throttle.next_start, self._backing_off[0].due) if self._backing_off else None

    def _handle_outcome(self, call: Call, outcome: Reply | ApiFailure) -> Reply | None:
        """Return the request's final reply, or schedule a retry and return None.

        Raise `EndpointError` if no request can succeed.
        """
        now = time.monotonic()
        self._has_first_outcome = True
        if isinstance(outcome, Reply):
            self._throttle.finish(call.ticket, False, now)
            self._last_answer, self._failures_in_a_row = now, 0
            return outcome

        never_answered = self._last_answer == float("-inf")
        retry_after = outcome.retry_after or 0
        if outcome.kind is FailureKind.FATAL or (
            outcome.kind is FailureKind.FORBIDDEN and never_answered
        ):
            raise EndpointError(f"{self._endpoint}: {outcome.message}")
        if retry_after > _MAX_RETRY_AFTER_SECONDS:
            raise EndpointError(
                f"{self._endpoint} asks for a pause of {retry_after:.0f} s: {outcome.message}"
            )
        backoff = min(_MAX_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2 ** min(call.attempts - 1, 16))
        call.due = now + max(retry_after, backoff / 2) + random.uniform(0, backoff / 2)
        self._throttle.finish(
            call.ticket,
            outcome.kind in (FailureKind.THROTTLED, FailureKind.TIMED_OUT),
            now + retry_after,
        )
        if outcome.kind in (FailureKind.FORBIDDEN, FailureKind.REJECTED):
            return Reply(status="error", error=outcome.message)

        call.retries_used += 1 / _THROTTLES_PER_RETRY if outcome.kind is FailureKind.THROTTLED else 1
        if round(call.retries_used, 6) <= self._max_retries:
            return None
        if self._last_answer < call.first_started:
            self._failures_in_a_row += 1
            # Once every request has been sent, stopping saves no time, and a few bad rows must not block grading.
            is_dead = self._unsent and self._failures_in_a_row >= _DEAD_ENDPOINT_FAILURES
            if is_dead or outcome.kind is FailureKind.UNREACHABLE:
                raise EndpointError(f"{self._endpoint} is not answering: {outcome.message}")
        return Reply(status="error", error=f"{outcome.message}, after {call.attempts} attempt(s)")
