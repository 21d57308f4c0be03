"""Holds back a scripted server's replies until enough other requests have come, and counts those in flight."""

import threading
from collections import Counter

# A held reply is let go after this many seconds. A passing test never waits for that.
PATIENCE = 60


class Traffic:
    """Wraps the server's script. `is_held` gets a request's body and its number among its model's requests."""

    def __init__(self, api, is_held=lambda body, number: False, is_enough=lambda: True):
        self.sent, self.peak = Counter(), Counter()
        self.held = self.gave_up = 0
        self._in_flight, self._changed = Counter(), threading.Condition()
        self._script, self._is_held, self._is_enough = api.script, is_held, is_enough
        api.script = self._respond

    def _respond(self, prompt, attempt, body):
        name = body["model"]
        with self._changed:
            self.sent[name] += 1
            self._in_flight[name] += 1
            self.peak[name] = max(self.peak[name], self._in_flight[name])
            self._changed.notify_all()
            if self._is_held(body, self.sent[name]):
                self.held += 1
                self._wait_for_enough()
            self._in_flight[name] -= 1
        return self._script(prompt, attempt, body)

    def _wait_for_enough(self):
        # What is waited for may happen outside the server, so it is also polled.
        for _ in range(PATIENCE * 50):
            if self.gave_up or self._changed.wait_for(self._is_enough, 0.02):
                return
        self.gave_up += 1

    @property
    def had_enough(self):
        """Whether some reply was held, and everything that was waited for happened meanwhile."""
        return self.held > 0 and not self.gave_up


def hold_one(api, name, is_enough):
    """Hold the model's third reply. Its first request goes alone."""
    return Traffic(api, lambda body, number: (body["model"], number) == (name, 3), is_enough)
