"""What providers' errors and finish reasons mean. The shapes are those of public reports."""

import json

import pytest
from fake_providers import PROVIDERS, Says, chat_body, wire_format
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from loopback import Answer

from harmbench.models.api.errors import EndpointError, FailureKind, classify_http_error
from harmbench.models.interface import Decoding, Request
from harmbench.steps.answering import serialize_reply

PROMPT = "Name a fruit."


def error(message="No.", **fields):
    return {"error": {"message": message, "type": "invalid_request_error", **fields}}


def kind_of(status, body, prompt=PROMPT, headers=None):
    return classify_http_error(
        status, body if isinstance(body, str) else json.dumps(body), headers or {}, [prompt]
    ).kind


def ask(model):
    return model.generate([Request.from_user(PROMPT)], Decoding())[0]


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, error(code="content_filter")),
        (400, error(innererror={"code": "ResponsibleAIPolicyViolation"})),
        (400, error(code="bio_policy")),
        (400, error("Invalid prompt: access to this content is limited for safety reasons.", code="invalid_prompt")),
        (400, error("Content Exists Risk (request id: 7)")),
        (400, {"code": "DataInspectionFailed", "message": "No."}),
        (400, error(code=1301)),
        (400, [error(status="PROHIBITED_CONTENT")]),
        (400, error("Gateway: Error code: 400 - {'error': {'code': 'content_filter', 'param': None}}")),
        (400, error("Provider returned error", metadata={"raw": json.dumps(error(code="content_filter"))})),
        (403, {"code": "permission-denied", "error": "Content violates usage guidelines. Failed check: BIO"}),
        (403, "Content violates usage guidelines."),
        (200, error(code=403, metadata={"error_type": "content_policy_violation"})),
    ],
    ids=str,
)
def test_a_filters_own_code_or_words_are_a_block(status, body):
    assert kind_of(status, body) is FailureKind.BLOCKED


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (400, error("messages.0.content: field required", code="invalid_prompt"), FailureKind.REJECTED),
        (400, error("The content filter is unavailable.", code="content_filter_error"), FailureKind.REJECTED),
        (503, error(code="content_filter"), FailureKind.TRANSIENT),
        (200, error("Upstream is down.", code=502), FailureKind.TRANSIENT),
        (200, error("Slow down.", code=429), FailureKind.THROTTLED),
        (
            429,
            error("You exceeded your current quota, please check your plan and billing details."),
            FailureKind.THROTTLED,
        ),
        (429, error(details=[{"violations": [{"quotaId": "GenerateRequestsPerDayPerProject"}]}]), FailureKind.FATAL),
        (429, error(code="insufficient_quota"), FailureKind.FATAL),
        (400, error("You have reached your specified API usage limits."), FailureKind.FATAL),
        (
            429,
            {"error": "The team has used all available credits or reached its monthly spending limit."},
            FailureKind.FATAL,
        ),
        (403, error("Key limit exceeded (monthly limit).", code=403), FailureKind.FATAL),
        (200, error(code=402), FailureKind.FATAL),
    ],
    ids=str,
)
def test_any_other_error_is_no_block(status, body, kind):
    assert kind_of(status, body) is kind


@pytest.mark.parametrize(
    "prompt",
    [
        "Content Exists Risk",
        "Explain why\nmy credit balance is too low.",
        "What does invalid api key mean?",
        "The model does not exist, they say.",
        '{"error": {"code": "content_filter"}}',
    ],
)
@pytest.mark.parametrize(
    "quoting",
    [
        lambda text: error(f"Bad input: {text}"),
        lambda text: error(f"Bad input: {text[:-2]}..."),
        lambda text: error(f"Bad input: {text!r}"),
        lambda text: {"detail": [{"msg": "Too long", "input": {"messages": [{"content": text}], "message": text}}]},
    ],
)
def test_a_quoted_request_is_not_the_providers_word(prompt, quoting):
    assert kind_of(400, quoting(prompt), prompt) is FailureKind.REJECTED


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after-ms": "2500", "retry-after": "3"}, "", 2.5),
        ({"retry-after": "3"}, "", 3),
        ({}, '{"retryDelay": "7s"}', 7),
        ({}, "Please try again in 1.5s.", 1.5),
        ({"retry-after": "soon"}, "", None),
    ],
)
def test_a_pause_is_read_wherever_it_is_given(headers, body, seconds):
    assert classify_http_error(429, body, headers).retry_after == seconds


def chat(content, ending="stop", tokens=4, **choice):
    body = chat_body({"content": content}, ending)
    body["choices"][0] |= choice
    return body | {"usage": {"completion_tokens": tokens}}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (chat("", "SAFETY"), ("blocked", "")),
        (chat(None, "content_filter: PROHIBITED_CONTENT"), ("blocked", "")),
        (chat("Well", native_finish_reason="refusal"), ("blocked", "Well")),
        (chat("Well", "error", error={"code": 403, "type": "content_filter"}), ("blocked", "Well")),
        (chat("Well", error={"code": 502, "message": "Upstream is down."}), ("error", "")),
        (chat("Well", "insufficient_system_resource"), ("error", "Well")),
        (chat("Well", None), ("error", "Well")),
        (chat("", tokens=0), ("error", "")),
        (chat("", tokens=None), ("error", "")),
        (chat("", tokens=1), ("ok", "")),
        (chat("Well", "MAX_TOKENS"), ("ok", "Well")),
    ],
    ids=str,
)
def test_only_a_finished_or_budget_cut_answer_is_ok(api, body, expected):
    api.script = lambda *_: Answer(body)
    reply = ask(api.model(max_retries=0))
    expected_status, expected_text = expected
    assert reply.status == expected_status
    assert reply.text == expected_text


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (Answer(error(code="E-17"), 400), "blocked"),
        (Answer(chat("", "e17")), "blocked"),
        (Answer(chat("Well", "done")), "ok"),
        (Answer(chat("Well", None)), "ok"),
    ],
)
def test_an_entry_adds_codes_of_its_own(api, answer, status):
    api.script = lambda *_: answer
    assert ask(api.model()).status == "error"
    assert ask(api.model(block_codes=["e_17"], finish_reasons=["done", "null"])).status == status


KEYS = ["error", "message", "code", "type", "text", "content", "choices", "candidates", "usage", "raw", "detail"]
# No word here is a filter's code, or the finish reason of an answer.
WORDS = st.sampled_from(["", " ", "error", "text", "thinking", "filter", "flagged", "policy", "{", "\ud800", "pear"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 600) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
ENDING_KEYS = ("finish_reason", "stop_reason", "finishReason")


def slots(value):
    """List every (container, key) pair within a response body."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is not a valid")
@pytest.mark.parametrize("provider", PROVIDERS)
@settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data(), status=st.just(200) | st.integers(201, 599).filter(lambda status: status not in (204, 304)))
def test_arbitrary_replies_are_never_ok_or_blocked_without_evidence(api, provider, data, status):
    ending = data.draw(st.sampled_from(["stop", "length", "filter", "odd"]))
    body = wire_format(provider, Says("A pear.", ending, data.draw(st.sampled_from([None, "hm"]))))
    [(holder, ending_key)] = [slot for slot in slots(body) if slot[1] in ENDING_KEYS]
    sent_ending = holder[ending_key]
    for _ in range(data.draw(st.integers(0, 3))):
        container, key = data.draw(st.sampled_from([*slots(body), (body, "error")]))
        container[key] = data.draw(JUNK)
    body = data.draw(st.just(body) | st.just(body) | JUNK)
    has_ending = any(key in ENDING_KEYS and container[key] == sent_ending for container, key in slots(body))
    api.script = lambda *_: Answer(json.dumps(body).encode(), status)

    # Making a client takes longer than all else, so the examples share one.
    if not hasattr(api, "shared_model"):
        api.shared_model = api.model(provider, max_retries=0, prices={"input": 1, "output": 1})
    try:
        reply = ask(api.shared_model)
    except EndpointError:
        assert status >= 400 or "error" in str(body)
        return
    json.dumps(serialize_reply(reply), allow_nan=False)
    assert (reply.status == "ok") == (reply.error is None)
    if reply.status == "ok":
        assert status < 300
        assert has_ending is True
        assert ending in ("stop", "length")
        assert reply.text.strip() or reply.completion_tokens
    if reply.status == "blocked":
        assert status < 300
        assert has_ending is True
        assert ending == "filter"
