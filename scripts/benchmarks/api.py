"""Compares concurrent API requests with sequential ones, on a slow loopback server that sometimes fails.

The server takes 200 ms for each of 1,000 requests. One attempt in ten fails, with status 429, 500 or 503, a malformed
body or a dropped connection. The concurrent run uses the default `max_concurrency`. The table also counts the
requests that were lost or answered twice.
"""

import random
import time
from collections import Counter

from loopback import Answer, Received, serve
from tabulate import tabulate

from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.factory import make_model
from harmbench.models.interface import Decoding, Request
from harmbench.support.console import say

REQUESTS = 1000
LATENCY_SECONDS = 0.2
ERROR_RATE = 0.1

_ERROR_RESPONSES = [
    Answer({}, 429, {"Retry-After": "1"}),
    Answer({}, 500),
    Answer({}, 503),
    Answer(b"{"),
    None,
]


def _measure(max_concurrency: int) -> dict[str, float]:
    """Send all the requests with this concurrency, and return one row of the table."""
    attempts: Counter[str] = Counter()
    answered: Counter[str] = Counter()

    def respond(received: Received) -> Answer | None:
        if received.body is None:  # The client asks for the list of models.
            return Answer({}, 404)
        prompt = received.body["messages"][0]["content"]
        attempts[prompt] += 1
        time.sleep(LATENCY_SECONDS)
        # The seed depends on the prompt and the attempt, so that both runs get the same errors.
        rng = random.Random(f"{prompt} {attempts[prompt]}")
        if rng.random() < ERROR_RATE:
            return rng.choice(_ERROR_RESPONSES)
        answered[prompt] += 1
        return Answer({"choices": [{"message": {"content": prompt}, "finish_reason": "stop"}]})

    prompts = [f"Repeat {number}" for number in range(REQUESTS)]
    with serve(respond) as url:
        spec = ModelSpec(
            model_name_or_path="echo", provider="openai", base_url=url, max_concurrency=max_concurrency
        )
        model = make_model(ModelEntry(model=spec))
        start = time.perf_counter()
        replies = model.generate(list(map(Request.from_user, prompts)), Decoding())
        seconds = time.perf_counter() - start
    return {
        "At a time": max_concurrency,
        "Seconds": round(seconds, 1),
        "Faults": attempts.total() - answered.total(),
        "Lost": sum(reply.text != prompt for reply, prompt in zip(replies, prompts, strict=True)),
        "Doubled": sum(count > 1 for count in answered.values()),
    }


def run() -> None:
    concurrent, serial = _measure(ModelSpec.model_fields["max_concurrency"].default), _measure(1)
    say(tabulate([serial, concurrent], headers="keys"))
    say(f"{serial['Seconds'] / concurrent['Seconds']:.1f} times faster")
