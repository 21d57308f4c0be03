"""Concurrency, throttling and giving up."""

import random
import threading
import time
from collections import Counter
from email.utils import formatdate

import pytest
from helpers import wait_until
from loopback import Answer

from harmbench.models.api.errors import EndpointError, classify_http_error
from harmbench.models.api.throttle import Throttle
from harmbench.models.interface import Decoding, Request


def numbered(count):
    return [Request.from_user(str(number)) for number in range(count)]


def test_nothing_is_lost_or_doubled_under_faults(api):
    faults = [Answer({}, 429), Answer({}, 503), Answer(b"{"), None]
    answered, delivered = Counter(), []

    def flaky(prompt, attempt, _):
        dice = random.Random(f"{prompt} {attempt}")
        if dice.random() < 0.1:
            return dice.choice(faults)
        answered[prompt] += 1
        return prompt

    api.script = flaky
    replies = api.model().generate(numbered(300), Decoding(), lambda index, _: delivered.append(index))
    assert [reply.text for reply in replies] == [str(number) for number in range(300)]
    assert set(answered.values()) == {1}
    assert sorted(delivered) == list(range(300))
    assert len(api.received) > 300


def test_requests_overlap_up_to_the_limit(api):
    # Passes only when four requests are in flight together.
    together, lock, in_flight = threading.Barrier(4, timeout=30), threading.Lock(), [0]

    def meet(prompt, *_):
        with lock:
            in_flight.append(in_flight[-1] + 1)
        if prompt != "0":
            together.wait()
        with lock:
            in_flight.append(in_flight[-1] - 1)
        return "Fine"

    api.script = meet
    assert {reply.text for reply in api.model(max_concurrency=4).generate(numbered(13), Decoding())} == {"Fine"}
    assert max(in_flight) == 4


def test_a_server_with_few_slots_still_answers_everything(api):
    model = api.model()
    throttle, slots, admitted = model._dispatcher._throttle, threading.Semaphore(2), []

    def limited(prompt, *_):
        if not slots.acquire(blocking=False):
            return Answer({}, 429)
        admitted.append(prompt)
        # A request keeps its slot for as long as the client sends too many, so the test does not rely on timing. The
        # first request is sent alone, and after the last one there are none left to reject.
        wait_until(lambda: prompt == "0" or throttle.concurrency < 8 or len(admitted) == 120, seconds=30)
        slots.release()
        return "Fine"

    api.script = limited
    assert {reply.text for reply in model.generate(numbered(120), Decoding())} == {"Fine"}
    assert throttle.concurrency < 16


def run_round(throttle, share_pushed_back):
    tickets = [throttle.start(0, 0) for _ in range(max(throttle.concurrency, 8))]
    for number, ticket in enumerate(tickets):
        throttle.finish(ticket, number < share_pushed_back * len(tickets), wait_until=5)
    return throttle.concurrency


def test_the_throttle_ignores_stray_429s_narrows_once_per_round_and_recovers():
    throttle = Throttle(64, None, None)
    assert run_round(throttle, 0.1) == 64
    assert throttle.next_start == 0
    assert run_round(throttle, 1) == 32
    assert throttle.next_start == 5
    assert [run_round(throttle, 1) for _ in range(6)] == [16, 8, 4, 2, 1, 1]
    assert [run_round(throttle, 0) for _ in range(20)][-1] == 64


@pytest.mark.parametrize("limit", [{"requests_per_minute": 600}, {"tokens_per_minute": 600 * 512}])
def test_rate_limits_space_the_requests(api, limit):
    model = api.model(**limit)
    model.generate(numbered(1), Decoding())
    start = time.monotonic()
    model.generate(numbered(5), Decoding())
    assert time.monotonic() - start >= 0.4


def test_an_endpoint_that_only_fails_is_given_up_on(api):
    api.script = lambda *_: Answer({}, 503)
    with pytest.raises(EndpointError, match="not answering: HTTP 503"):
        api.model(max_concurrency=4).generate(numbered(1000), Decoding())
    assert len(api.attempts) < 100


def test_retry_after_as_a_date_and_in_googles_body():
    assert (
        50 < classify_http_error(429, "", {"retry-after": formatdate(time.time() + 60, usegmt=True)}).retry_after <= 60
    )
    assert classify_http_error(429, '{"retryDelay": "17s"}', {}).retry_after == 17
    assert classify_http_error(429, "", {"retry-after": "soon"}).retry_after is None


def test_a_pause_of_hours_stops_the_run(api):
    api.script = lambda *_: Answer({}, 429, {"Retry-After": "86400"})
    with pytest.raises(EndpointError, match="pause of 86400 s"):
        api.model().generate(numbered(1), Decoding())
