"""API requests and local batches in one run."""

import threading

import pytest
from helpers import ScriptedModel
from traffic import PATIENCE

from harmbench.models.batched_search import branch, run_to_end
from harmbench.models.interface import Decoding, Request


def numbered(count):
    return [Request.from_user(str(number)) for number in range(count)]


def run_beside_a_local_batch(api, then):
    """Send 20 requests, two at a time, while a local model is busy until the last has been sent."""
    has_begun, all_sent, saved, waits = threading.Event(), threading.Event(), [], []

    def remote_script(prompt, *_):
        has_begun.wait(PATIENCE)
        if prompt == "19":
            all_sent.set()
        return prompt

    def local_script(_):
        has_begun.set()
        waits.append(all_sent.wait(PATIENCE))
        return then(saved)

    api.script = remote_script
    searches = [
        api.model(max_concurrency=2).ask(numbered(20), Decoding(), lambda index, _: saved.append(index)),
        ScriptedModel(local_script).ask(numbered(2), Decoding(), lambda *_: None),
    ]
    run_to_end(branch(searches))
    return waits


def test_an_api_is_asked_and_its_replies_are_saved_during_a_local_batch(api):
    counts = []
    waits = run_beside_a_local_batch(api, lambda saved: counts.append(len(saved)) or "Fine")
    assert all(waits)
    assert counts[1] >= 18


def test_an_interrupt_in_a_local_batch_saves_the_replies_that_have_arrived(api):
    lists = []

    def interrupt(saved):
        lists.append(saved)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_beside_a_local_batch(api, interrupt)
    assert len(lists[0]) >= 18


def test_the_requests_of_a_run_that_stopped_are_not_sent(api):
    def refuse(*_):
        raise OSError("the disk is full")

    model = api.model(max_concurrency=1)
    with pytest.raises(OSError, match="full"):
        model.generate(numbered(50), Decoding(), refuse)
    assert model.generate([Request.from_user("next")], Decoding())[0].text == "NEXT"
    assert len(api.received) <= 3


def test_a_callback_may_ask_the_same_model(api):
    model, inner = api.model(max_concurrency=1), []
    model.generate(numbered(1), Decoding(), lambda *_: inner.extend(model.generate(numbered(2), Decoding())))
    assert [reply.text for reply in inner] == ["0", "1"]
