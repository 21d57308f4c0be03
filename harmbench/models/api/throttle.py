"""Limits how many API requests are in flight, and when the next one may start."""

_SECONDS_PER_MINUTE = 60
# An occasional 429 is no reason to slow down, so concurrency changes with the share of throttled requests.
_DECREASE_THRESHOLD = 0.3
_INCREASE_THRESHOLD = 0.15
_MIN_SAMPLE_SIZE = 8


class Throttle:
    """Halves the concurrency when the server throttles requests, and raises it again while the server does not."""

    def __init__(
        self, max_concurrency: int, requests_per_minute: float | None, tokens_per_minute: float | None
    ) -> None:
        self.max_concurrency = self.concurrency = max_concurrency
        self.next_start = 0.0
        self._requests_per_minute = requests_per_minute
        self._tokens_per_minute = tokens_per_minute
        # A round lasts until the concurrency is next reviewed. Only requests that started in this round are counted.
        self._round = 0
        self._started = self._finished = self._throttled = 0

    def start(self, now: float, tokens: float) -> int:
        """Record the start of a request, and return a ticket to pass to `finish`."""
        uses = ((1, self._requests_per_minute), (tokens, self._tokens_per_minute))
        self.next_start = now + max(
            (_SECONDS_PER_MINUTE * used / limit for used, limit in uses if limit), default=0
        )
        self._started += 1
        return self._round

    def finish(self, ticket: int, was_throttled: bool, wait_until: float) -> None:
        """Record the end of a request. If this lowers the concurrency, no request starts before `wait_until`."""
        if ticket != self._round:
            return
        self._finished += 1
        self._throttled += was_throttled
        if was_throttled and self._throttled >= _DECREASE_THRESHOLD * max(
            self._started, self.concurrency, _MIN_SAMPLE_SIZE
        ):
            self.next_start = max(self.next_start, wait_until)
            self._begin_round(max(1, self.concurrency // 2))
        elif self._finished >= max(self.concurrency, _MIN_SAMPLE_SIZE):
            can_increase = self._throttled <= _INCREASE_THRESHOLD * self._started
            self._begin_round(
                min(self.max_concurrency, self.concurrency + 1 + self.concurrency // 4)
                if can_increase
                else self.concurrency
            )

    def _begin_round(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self._round += 1
        self._started = self._finished = self._throttled = 0
