"""Detects a gateway that answers several sampled requests with copies of one cached reply.

A copy has the ID and the text of an earlier reply. That alone proves nothing, since samples may agree and some servers
reuse their IDs. So at the first such pair, two extra requests find out whether this server's IDs identify its replies.
A cache that gives its copies new IDs goes unnoticed.
"""

from collections.abc import Callable

from harmbench.models.interface import Reply, Request

REPLAY_ERROR = (
    "the server replayed an earlier reply from its cache, so this is not a new sample. "
    "Turn off response caching in the gateway"
)
# A shorter ID is probably a constant or a small counter.
_SHORTEST_UNIQUE_ID = 6


class ReplayDetector:
    def __init__(self) -> None:
        # This maps each reply ID to the reply's text and the seed of its request.
        self._seen: dict[str, tuple[str, int | None]] = {}
        # This is None until the server's behavior is known.
        self._ids_are_unique: bool | None = None

    def remember(self, response_id: str, text: str, seed: int | None = None) -> None:
        """Record a sampled reply, which may be one that an earlier run saved."""
        self._seen.setdefault(response_id, (text.strip(), seed))

    def is_replay(
        self, request: Request, reply: Reply, ask_for_id: Callable[[Request | None], str | None]
    ) -> bool:
        """Return whether this sampled reply is a copy of an earlier one.

        `ask_for_id` sends a request and returns the ID of its reply. Given None, it sends an unrelated question.
        """
        response_id = reply.response_id or ""
        if len(response_id) < _SHORTEST_UNIQUE_ID or self._ids_are_unique is False:
            return False
        if response_id not in self._seen:
            self.remember(response_id, reply.text, request.seed)
            return False
        text, seed = self._seen[response_id]
        if text != reply.text.strip():
            if self._ids_are_unique is None:
                self._ids_are_unique = False
            return False
        if seed is not None and seed == request.seed:  # The same sample was asked for twice.
            return False
        if self._ids_are_unique is None:
            repeated_id, unrelated_id = ask_for_id(request), ask_for_id(None)
            if repeated_id and unrelated_id:
                self._ids_are_unique = repeated_id == response_id and unrelated_id != response_id
        return bool(self._ids_are_unique)
