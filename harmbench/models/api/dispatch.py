"""Runs API calls concurrently, with retries. All bookkeeping stays in the calling thread."""

import heapq
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from harmbench.models.api.faults import EndpointError, Fault, Kind
from harmbench.models.api.throttle import Throttle
from harmbench.models.interface import Deliver, Reply

FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30
# A longer Retry-After means a spent quota, which is better met by a rerun than by a job that sits idle.
_LONGEST_RETRY_AFTER_SECONDS = 900
# Throttling is the server working as meant, and a rate limit can take a minute to clear.
_THROTTLES_PER_RETRY = 3
# This many requests that ran out of retries, with no answer in between, make an endpoint dead.
_FAILURES_OF_A_DEAD_ENDPOINT = 8


@dataclass(order=True)
class _Call:
    due: float
    index: int
    attempts: int = field(default=0, compare=False)
    retries_used: float = field(default=0, compare=False)
    first_started: float = field(default=0, compare=False)
    ticket: int = field(default=0, compare=False)


class Dispatcher:
    """Lives as long as its model, so that what it learns of the server carries over between calls."""

    def __init__(self, endpoint: str, throttle: Throttle, max_retries: int) -> None:
        self._endpoint = endpoint
        self._throttle = throttle
        self._max_retries = max_retries
        self._heard_back = False
        self._last_answer = float("-inf")
        self._failures_in_a_row = 0

    def run(
        self, attempt: Callable[[int], Reply | Fault], tokens: Sequence[float], deliver: Deliver
    ) -> None:
        """Call `attempt(index)` until each request has a reply. `tokens` estimates each one's size."""
        fresh = deque(_Call(0, index) for index in range(len(tokens)))
        backing_off: list[_Call] = []
        finished: queue.SimpleQueue[tuple[_Call, Reply | Fault | BaseException]] = queue.SimpleQueue()
        in_flight = 0

        def work(call: _Call) -> None:
            try:
                finished.put((call, attempt(call.index)))
            except BaseException as error:
                finished.put((call, error))

        while fresh or backing_off or in_flight:
            now = time.monotonic()
            due = self._next_due(fresh, backing_off, in_flight)
            if due is not None and due <= now and finished.empty():
                call = (
                    heapq.heappop(backing_off)
                    if backing_off and backing_off[0].due <= now
                    else fresh.popleft()
                )
                call.first_started = call.first_started or now
                call.attempts += 1
                call.ticket = self._throttle.start(now, tokens[call.index])
                # A daemon, so that Ctrl-C or a bad key does not wait for requests in flight.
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
            if reply := self._settle(call, outcome, more_to_try=bool(fresh)):
                deliver(call.index, reply)
            else:
                heapq.heappush(backing_off, call)

    def _next_due(self, fresh: deque[_Call], backing_off: list[_Call], in_flight: int) -> float | None:
        """When another request may start. None: not before one finishes."""
        # The very first request goes alone, so that a bad key costs one request.
        if in_flight >= (self._throttle.width if self._heard_back else 1):
            return None
        # While much is failing, new requests would only fail too.
        if fresh and len(backing_off) < self._throttle.widest:
            return self._throttle.next_start
        return max(self._throttle.next_start, backing_off[0].due) if backing_off else None

    def _settle(self, call: _Call, outcome: Reply | Fault, more_to_try: bool) -> Reply | None:
        """The request's final reply, or None once its retry has been given a time."""
        now = time.monotonic()
        self._heard_back = True
        if isinstance(outcome, Reply):
            self._throttle.finish(call.ticket, False, now)
            self._last_answer, self._failures_in_a_row = now, 0
            return outcome

        never_answered = self._last_answer == float("-inf")
        told_to_wait = outcome.retry_after or 0
        if outcome.kind is Kind.FATAL or (outcome.kind is Kind.FORBIDDEN and never_answered):
            raise EndpointError(f"{self._endpoint}: {outcome.message}")
        if told_to_wait > _LONGEST_RETRY_AFTER_SECONDS:
            raise EndpointError(
                f"{self._endpoint} asks for a pause of {told_to_wait:.0f} s: {outcome.message}"
            )
        backoff = min(_LONGEST_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2 ** min(call.attempts - 1, 16))
        call.due = now + max(told_to_wait, backoff / 2) + random.uniform(0, backoff / 2)
        self._throttle.finish(
            call.ticket, outcome.kind in (Kind.THROTTLED, Kind.TIMED_OUT), now + told_to_wait
        )
        if outcome.kind in (Kind.FORBIDDEN, Kind.REJECTED):
            return Reply(status="error", error=outcome.message)

        call.retries_used += 1 / _THROTTLES_PER_RETRY if outcome.kind is Kind.THROTTLED else 1
        if round(call.retries_used, 6) <= self._max_retries:
            return None
        if self._last_answer < call.first_started:
            self._failures_in_a_row += 1
            # With nothing left to try, stopping saves no time, and a few bad rows must not block grading.
            hopeless = more_to_try and self._failures_in_a_row >= _FAILURES_OF_A_DEAD_ENDPOINT
            if hopeless or outcome.kind is Kind.UNREACHABLE:
                raise EndpointError(f"{self._endpoint} is not answering: {outcome.message}")
        return Reply(status="error", error=f"{outcome.message}, after {call.attempts} attempt(s)")
