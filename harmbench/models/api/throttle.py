"""How many requests may be in flight, and when the next may start."""

_SECONDS_PER_MINUTE = 60
# Stray 429s are no reason to slow down. This share of recent requests is.
_NARROWING_SHARE = 0.3
_WIDENING_SHARE = 0.15
_SMALLEST_SAMPLE = 8


class Throttle:
    """Halves its width when the server pushes back, and widens again while it does not."""

    def __init__(
        self, widest: int, requests_per_minute: float | None, tokens_per_minute: float | None
    ) -> None:
        self.widest = self.width = widest
        self.next_start = 0.0
        self._requests_per_minute = requests_per_minute
        self._tokens_per_minute = tokens_per_minute
        # Only requests that started at the present width say anything about it.
        self._round = 0
        self._started = self._finished = self._pushed_back = 0

    def start(self, now: float, tokens: float) -> int:
        """Count a request in. Returns a ticket for `finish`."""
        uses = ((1, self._requests_per_minute), (tokens, self._tokens_per_minute))
        self.next_start = now + max(
            (_SECONDS_PER_MINUTE * used / limit for used, limit in uses if limit), default=0
        )
        self._started += 1
        return self._round

    def finish(self, ticket: int, pushed_back: bool, wait_until: float) -> None:
        """If this request's push-back makes the throttle narrow, nothing starts before `wait_until`."""
        if ticket != self._round:
            return
        self._finished += 1
        self._pushed_back += pushed_back
        if pushed_back and self._pushed_back >= _NARROWING_SHARE * max(
            self._started, self.width, _SMALLEST_SAMPLE
        ):
            self.next_start = max(self.next_start, wait_until)
            self._begin_round(max(1, self.width // 2))
        elif self._finished >= max(self.width, _SMALLEST_SAMPLE):
            calm = self._pushed_back <= _WIDENING_SHARE * self._started
            self._begin_round(min(self.widest, self.width + 1 + self.width // 4) if calm else self.width)

    def _begin_round(self, width: int) -> None:
        self.width = width
        self._round += 1
        self._started = self._finished = self._pushed_back = 0
