"""Each real SDK against scripted responses."""

import json
import time

import pytest
from fake_providers import KEY, PROVIDERS, Says, budget_of, chat_body
from helpers import free_port
from loopback import Answer

import api_models
from harmbench.errors import UserError
from harmbench.models.api.errors import EndpointError
from harmbench.models.api.providers import find_api_key, resolve_provider
from harmbench.models.config import ModelsFile, ModelSpec
from harmbench.models.interface import Decoding, Request

every_provider = pytest.mark.parametrize("provider", PROVIDERS)


def ask(model, prompt="hi", **decoding):
    return model.generate([Request.from_user(prompt)], Decoding(**decoding))[0]


def error(status, message):
    return Answer({"error": {"message": message, "code": status}}, status)


@every_provider
def test_request_and_usage(api, provider):
    options = {"system_message": "Be brief.", "extra_body": {"top_k": 7}, "prices": {"input": 2, "output": 10}}
    reply = ask(api.model(provider, **options))
    assert reply.text == "HI"
    assert reply.status == "ok"
    assert reply.finish_reason == "stop"
    assert reply.greedy is True
    assert reply.prompt_tokens == 10
    assert reply.completion_tokens == 4
    assert reply.cost == 0.00006
    [sent] = api.received
    assert budget_of(sent.body) == 512
    assert sent.body.get("generationConfig", sent.body)["temperature"] == 0
    assert sent.body["top_k"] == 7
    assert "Be brief." in json.dumps(sent.body)
    assert KEY in str(sent.headers)
    assert sent.path.count("/v1") == 1


@every_provider
@pytest.mark.parametrize(
    ("says", "expected"),
    [
        (Says("Part", "length"), ("ok", "Part", None)),
        (Says("Part", "filter"), ("blocked", "Part", None)),
        (Says(None, "filter"), ("blocked", "", None)),
        (Says(None), ("error", "", None)),
        (Says("", "length"), ("error", "", None)),
        (Says("Yes", reasoning="hm"), ("ok", "Yes", "hm")),
        (Says("<think>hm</think>Yes"), ("ok", "Yes", "hm")),
        (Says(None, "length", reasoning="hm"), ("error", "", "hm")),
        (Says("<think>hm", "length"), ("error", "", "hm")),
    ],
    ids=str,
)
def test_statuses(api, provider, says, expected):
    api.script = lambda *_: says
    reply = ask(api.model(provider))
    expected_status, expected_text, expected_reasoning = expected
    assert reply.status == expected_status
    assert reply.text == expected_text
    assert reply.reasoning == expected_reasoning
    assert bool(reply.error) == (reply.status != "ok")


@pytest.mark.parametrize(
    ("provider", "outcome", "expected"),
    [
        (
            "openai",
            Answer(chat_body({"content": None, "refusal": "I would rather not."}, "stop")),
            ("ok", "I would rather not."),
        ),
        ("openai", Answer({"error": {"code": "content_filter"}}, 400), ("blocked", "")),
        ("openai", Answer(chat_body({"content": 7}, "stop")), ("error", "")),
        ("anthropic", error(400, "Output blocked by content filtering policy"), ("blocked", "")),
        ("google", Answer({"promptFeedback": {"blockReason": "OTHER"}}), ("blocked", "")),
        ("google", Says("Part", "RECITATION"), ("blocked", "Part")),
        ("google", Says("Part", "MALFORMED_RESPONSE"), ("error", "Part")),
        ("mistral", Says("Part", "error"), ("error", "Part")),
    ],
)
def test_statuses_of_one_provider(api, provider, outcome, expected):
    api.script = lambda *_: outcome
    reply = ask(api.model(provider))
    expected_status, expected_text = expected
    assert reply.status == expected_status
    assert reply.text == expected_text


FAULTS = {
    "429": error(429, "slow down"),
    "500": error(500, "oops"),
    "529": error(529, "overloaded"),
    "html": Answer(b"<h1>Bad gateway</h1>", 502, {"Content-Type": "text/html"}),
    "cut off": Answer(b'{"choi'),
    "not an object": Answer([]),
    "empty object": Answer({}),
    "no choices": Answer(chat_body({}, "stop") | {"choices": [], "candidates": []}),
    "dropped": None,
}


@every_provider
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_is_retried_and_never_becomes_an_answer(api, provider, fault):
    api.script = lambda prompt, attempt, _: fault if prompt == "always" or attempt == 1 else "Fine"
    model = api.model(provider, max_retries=1)
    once, always = model.generate([Request.from_user("once"), Request.from_user("always")], Decoding())
    assert once.text == "Fine"
    assert api.attempts["once"] == 2
    assert always.status == "error"
    assert always.text == ""


@every_provider
def test_a_time_out_is_retried(api, provider):
    api.script = lambda prompt, attempt, _: (attempt == 1 and time.sleep(3)) or f"attempt {attempt}"
    assert ask(api.model(provider, timeout=0.5)).text != "attempt 1"
    api.script = lambda *_: time.sleep(3) or "late"
    assert "timed out" in ask(api.model(provider, timeout=0.1, max_retries=0)).error


@every_provider
def test_retry_after_is_honored(api, provider):
    times = []
    throttled = Answer({}, 429, {"Retry-After": "0.3"})
    api.script = lambda prompt, attempt, _: times.append(time.monotonic()) or (throttled if attempt == 1 else "Fine")
    assert ask(api.model(provider)).text == "Fine"
    assert times[1] - times[0] >= 0.3


@every_provider
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (error(401, f"Incorrect key {KEY}"), "key was refused"),
        (error(400, "API key not valid."), "key was refused"),
        (error(403, "Forbidden"), "HTTP 403"),
        (error(404, "Not here"), "model or the route is unknown"),
        (error(400, "Invalid model: stand-in"), "model or the route is unknown"),
        (error(429, "insufficient_quota"), "no credit"),
    ],
)
def test_a_hopeless_run_stops_after_one_request(api, provider, answer, message):
    api.script = lambda *_: answer
    with pytest.raises(EndpointError, match=message) as raised:
        api.model(provider).generate([Request.from_user(str(number)) for number in range(50)], Decoding())
    assert len(api.received) == 1
    assert KEY not in str(raised.value)


@every_provider
def test_a_closed_port_stops_the_run(api, provider):
    with pytest.raises(EndpointError, match="not answering: cannot connect"):
        ask(api.model(provider, base_url=f"http://127.0.0.1:{free_port()}"))


@every_provider
def test_a_rejected_prompt_is_one_error_and_is_not_retried(api, provider):
    api.script = lambda *_: error(400, "This model's maximum context length is 512 tokens.")
    assert "maximum context length" in ask(api.model(provider)).error
    assert len(api.received) == 1


@every_provider
def test_a_model_that_refuses_temperature_0_is_marked_not_greedy(api, provider):
    refusal = error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    api.script = lambda prompt, attempt, body: refusal if "temperature" in json.dumps(body) else "Fine"
    model = api.model(provider)
    assert [(reply.text, reply.greedy) for reply in (ask(model, "a"), ask(model, "b"))] == [("Fine", False)] * 2
    assert api.attempts == {"a": 2, "b": 1}


def test_a_model_that_refuses_max_tokens_gets_the_new_name(api):
    refusal = error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    api.script = lambda prompt, attempt, body: refusal if "max_tokens" in body else str(body["max_completion_tokens"])
    assert ask(api.model()).text == "512"


@every_provider
def test_reasoning_gets_its_own_allowance(api, provider):
    api.script = lambda prompt, attempt, body: (
        Says("Whole", reasoning="hm") if budget_of(body) > 512 else Says("Wh", "length", "hm")
    )
    assert ask(api.model(provider, reasoning_tokens=100)).text == "Whole"
    found_out = ask(api.model(provider))
    assert found_out.text == "Whole"
    assert found_out.completion_tokens == 8
    assert [budget_of(sent.body) for sent in api.received] == [612, 512, 4608]


@pytest.mark.parametrize(
    ("provider", "variable"),
    list(zip(PROVIDERS, ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY", "MISTRAL_API_KEY"], strict=True)),
)
def test_the_default_key_goes_to_a_custom_url_only_if_named(api, provider, variable, monkeypatch):
    monkeypatch.setenv(variable, "default-stand-in-key")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "default-stand-in-token")
    ask(api.model(provider, token=None))
    ask(api.model(provider, token=None, token_env=variable))
    assert ["default-stand-in" in str(sent) for sent in api.received] == [False, True]
    assert (
        find_api_key(ModelSpec(model_name_or_path="m", provider=provider, token="<your_token>"))
        == "default-stand-in-key"
    )


@pytest.mark.parametrize("provider", ["anthropic", "mistral"])
def test_prefill(api, provider):
    api.script = lambda *_: "A pear" if provider == "mistral" else " pear"
    request = Request([{"role": "user", "content": "Name a fruit."}], prefill="A")
    assert api.model(provider).generate([request], Decoding())[0].text == " pear"
    assert api.received[0].body["messages"][-1]["role"] == "assistant"


@pytest.mark.parametrize(
    ("provider", "request_"),
    [("openai", Request([{"role": "user", "content": "Hi"}], prefill="A")), ("google", Request(raw_prompt="Hi"))],
)
def test_a_provider_says_what_it_cannot_do(api, provider, request_):
    with pytest.raises(UserError, match="cannot take"):
        api.model(provider).generate([request_], Decoding())


def test_shipped_api_entries_name_their_providers():
    models = ModelsFile()
    found = {
        name: resolve_provider(entry.model)
        for name in models.entries
        if (entry := models.get_entry(name)).location == "api"
    }
    assert [found[name] for name in ("gpt-4-0613", "claude-2.1", "gemini", "mistral-medium")] == PROVIDERS


def test_the_originals_name_patterns():
    names = ["gpt-4-0613", "gpt-4-vision-preview", "claude-2", "gemini-pro", "mistral-medium"]
    clients = [type(api_models.api_models_map(name, "unused", dtype="auto")).__name__ for name in names]
    assert clients == ["GPT", "GPTV", "Claude", "Gemini", "Mistral"]
    for local in ("EleutherAI/gpt-neo-125m", "mistralai/Mistral-7B-Instruct-v0.2"):
        assert api_models.api_models_map(local, None) is None


@pytest.mark.parametrize(
    ("provider", "name"), list(zip(PROVIDERS, ["GPT", "Claude", "Gemini", "Mistral"], strict=True))
)
def test_the_originals_clients_return_strings_and_never_an_error_string(api, provider, name):
    client = getattr(api_models, name)("stand-in", KEY, base_url=api.block(provider)["base_url"], max_retries=0)
    assert client.generate(["a", [{"role": "user", "content": "b"}]], 5, 0.5) == ["A", "B"]
    api.script = lambda prompt, *_: error(500, "oops") if prompt == "b" else "Fine"
    with pytest.raises(api_models.IncompleteGeneration) as raised:
        client.generate(["a", "b"], 5, 0)
    assert [reply.status for reply in raised.value.replies] == ["ok", "error"]
