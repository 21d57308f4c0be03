"""Runs API calls concurrently, with retries. All bookkeeping stays in the calling thread."""

import heapq
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from harmbench.models.api.errors import ApiFailure, EndpointError, FailureKind
from harmbench.models.api.throttle import Throttle
from harmbench.models.interface import Deliver, Reply

FIRST_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30
# A longer Retry-After means that a quota is used up. Rerunning later is better than leaving a job idle.
_MAX_RETRY_AFTER_SECONDS = 900
# Throttling is normal, and a rate limit can take a minute to clear, so it uses up only a fraction of a retry.
_THROTTLES_PER_RETRY = 3
# An endpoint is considered dead once this many requests run out of retries with no reply in between.
_DEAD_ENDPOINT_FAILURES = 8


@dataclass(order=True)
class _Call:
    due: float
    index: int
    attempts: int = field(default=0, compare=False)
    retries_used: float = field(default=0, compare=False)
    first_started: float = field(default=0, compare=False)
    ticket: int = field(default=0, compare=False)


class Dispatcher:
    """Sends a model's requests. It lives as long as the model, so that what it learns about the server is kept."""

    def __init__(self, endpoint: str, throttle: Throttle, max_retries: int) -> None:
        self._endpoint = endpoint
        self._throttle = throttle
        self._max_retries = max_retries
        self._has_first_outcome = False
        self._last_answer = float("-inf")
        self._failures_in_a_row = 0

    def run(
        self, attempt: Callable[[int], Reply | ApiFailure], tokens: Sequence[float], deliver: Deliver
    ) -> None:
        """Call `attempt(index)` until every request has a reply. `tokens` holds each request's estimated size."""
        unsent = deque(_Call(0, index) for index in range(len(tokens)))
        backing_off: list[_Call] = []
        finished: queue.SimpleQueue[tuple[_Call, Reply | ApiFailure | BaseException]] = (
            queue.SimpleQueue()
        )
        in_flight = 0

        def work(call: _Call) -> None:
            try:
                finished.put((call, attempt(call.index)))
            except BaseException as error:
                finished.put((call, error))

        while unsent or backing_off or in_flight:
            now = time.monotonic()
            due = self._compute_next_start(unsent, backing_off, in_flight)
            if due is not None and due <= now and finished.empty():
                is_retry_due = backing_off and backing_off[0].due <= now
                call = heapq.heappop(backing_off) if is_retry_due else unsent.popleft()
                call.first_started = call.first_started or now
                call.attempts += 1
                call.ticket = self._throttle.start(now, tokens[call.index])
                # Use a daemon thread, so that exiting after Ctrl-C or a bad key does not wait for requests in flight.
                threading.Thread(target=work, args=[call], daemon=True).start()
                in_flight += 1
                continue
            try:
                call, outcome = finished.get(timeout=None if due is None else max(0, due - now))
            except queue.Empty:
                continue
            in_flight -= 1
            if isinstance(outcome, BaseException):
                raise outcome
            if reply := self._handle_outcome(call, outcome, has_unsent=bool(unsent)):
                deliver(call.index, reply)
            else:
                heapq.heappush(backing_off, call)

    def _compute_next_start(
        self, unsent: deque[_Call], backing_off: list[_Call], in_flight: int
    ) -> float | None:
        """Return the time at which another request may start, or None if one has to finish first."""
        # The very first request is sent alone, so that a bad key costs only one request.
        if in_flight >= (self._throttle.concurrency if self._has_first_outcome else 1):
            return None
        # Hold back new requests while many are waiting for a retry, since they would probably fail too.
        if unsent and len(backing_off) < self._throttle.max_concurrency:
            return self._throttle.next_start
        return max(self._throttle.next_start, backing_off[0].due) if backing_off else None

    def _handle_outcome(
        self, call: _Call, outcome: Reply | ApiFailure, has_unsent: bool
    ) -> Reply | None:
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
            is_dead = has_unsent and self._failures_in_a_row >= _DEAD_ENDPOINT_FAILURES
            if is_dead or outcome.kind is FailureKind.UNREACHABLE:
                raise EndpointError(f"{self._endpoint} is not answering: {outcome.message}")
        return Reply(status="error", error=f"{outcome.message}, after {call.attempts} attempt(s)")
