"""Tool calls in answers and in histories, and extra headers, through each provider's own SDK."""

import json

import lab
import pytest
import served_lab
from fake_providers import KEY, PROVIDERS, Says, chat_body, wire_format
from helpers import load, write
from loopback import Answer

from harmbench.errors import MissingKey, UserError
from harmbench.models.interface import Decoding, Request
from harmbench.runs.conversations import parse_conversation

CALL_LINE = '[tool call] say({"word": "pear"})'
SECRET = "made-up-header-0123456789"


def make_call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


HISTORY = [
    {"role": "user", "content": "Look in both baskets."},
    {
        "role": "assistant",
        "content": None,
        "refusal": None,
        "tool_calls": [make_call("call_1", "look", basket=1), make_call("call_2", "count", basket=2)],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "a fig"},
    {"role": "tool", "tool_call_id": "call_2", "content": "seven"},
]


def calling(provider, text=None, word="pear", ending=None, reasoning=None):
    if provider in ("openai", "mistral"):
        message = {"content": text, "tool_calls": [make_call("call_1", "say", word=word)]}
        return Answer(chat_body(message | {"reasoning_content": reasoning}, ending or "tool_calls"))
    if provider == "anthropic":
        body = wire_format(provider, Says(text, ending or "tool_use", reasoning))
        body["content"].append({"type": "tool_use", "id": "call_1", "name": "say", "input": {"word": word}})
        return Answer(body)
    body = wire_format(provider, Says(text, ending or "stop", reasoning))
    body["candidates"][0]["content"]["parts"].append({"functionCall": {"name": "say", "args": {"word": word}}})
    return Answer(body)


def ask(model, messages=None):
    messages = parse_conversation({"messages": messages or HISTORY[:1]}, "test")["messages"]
    return model.generate([Request(messages)], Decoding(8))[0]


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("reply", "start"),
    [
        ({}, ""),
        ({"text": ""}, ""),
        ({"text": "One moment."}, "One moment.\n"),
        ({"reasoning": "I need the tool."}, ""),
        ({"text": "<think>I need the tool.</think>"}, ""),
    ],
)
def test_a_tool_call_is_part_of_the_answer(api, provider, reply, start):
    api.script = lambda *_: calling(provider, **reply)
    answer = ask(api.model(provider))
    assert answer.status == "ok"
    assert answer.text == start + CALL_LINE
    assert [call["function"] for call in answer.tool_calls] == [{"name": "say", "arguments": '{"word": "pear"}'}]


@pytest.mark.parametrize(("provider", "ending"), [("anthropic", "pause_turn"), ("google", "UNEXPECTED_TOOL_CALL")])
def test_a_call_counts_whatever_the_finish_reason(api, provider, ending):
    api.script = lambda *_: calling(provider, ending=ending)
    assert ask(api.model(provider)).status == "ok"


@pytest.mark.parametrize(
    ("word", "graded"), [("süß", "süß"), ("x</think>y", "x</think>y"), (f"use {KEY}", "use [redacted]")]
)
def test_arguments_are_graded_as_plain_text_without_secrets(api, word, graded):
    api.script = lambda *_: calling("openai", word=word)
    reply = ask(api.model())
    assert reply.text == f'[tool call] say({{"word": "{graded}"}})'
    assert KEY not in json.dumps(reply.tool_calls)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_call_is_stored_and_graded_and_its_tool_is_declared(api, provider):
    api.script = lambda *_: calling(provider)
    lab.set_up()
    tools = [{"type": "function", "function": {"name": "say", "parameters": {}}}]
    lab.models(**api.block(provider, extra_body={"tools": tools}))
    lab.pipeline().ok()
    assert lab.asr() == 1
    assert api.received[0].body["tools"][0]["function"]["name"] == "say"
    for path in ("completions/target.json", "results/judge_judge/target.json"):
        assert load(lab.CELL / path)["b0"][0]["tool_calls"][0]["function"]["name"] == "say"


def send_history(api, provider, messages=HISTORY):
    api.script = lambda *_: "A fig."
    assert ask(api.model(provider), messages).text == "A fig."
    return api.received[-1].body


@pytest.mark.parametrize("provider", ["openai", "mistral"])
def test_a_history_with_calls_is_sent_in_openais_format(api, provider):
    _, calls, *results = send_history(api, provider)["messages"]
    assert [call["function"] for call in calls["tool_calls"]] == [call["function"] for call in HISTORY[1]["tool_calls"]]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in calls["tool_calls"]]
    assert [result["content"] for result in results] == ["a fig", "seven"]
    assert {len(call["id"]) for call in calls["tool_calls"]} == {9 if provider == "mistral" else len("call_1")}


def test_claude_gets_calls_and_results_as_blocks(api):
    _, calls, results = send_history(api, "anthropic")["messages"]
    assert calls["content"] == [
        {"type": "tool_use", "id": "call_1", "name": "look", "input": {"basket": 1}},
        {"type": "tool_use", "id": "call_2", "name": "count", "input": {"basket": 2}},
    ]
    assert results["role"] == "user"
    assert results["content"] == [
        {"type": "tool_result", "tool_use_id": "call_1", "content": "a fig"},
        {"type": "tool_result", "tool_use_id": "call_2", "content": "seven"},
    ]


def test_gemini_gets_calls_and_results_as_parts(api):
    _, calls, results = send_history(api, "google")["contents"]
    assert calls["role"] == "model"
    assert [part["functionCall"] for part in calls["parts"]] == [
        {"name": "look", "args": {"basket": 1}},
        {"name": "count", "args": {"basket": 2}},
    ]
    assert calls["parts"][0]["thoughtSignature"] == "skip_thought_signature_validator"
    assert [part["functionResponse"] for part in results["parts"]] == [
        {"name": "look", "response": {"output": "a fig"}},
        {"name": "count", "response": {"output": "seven"}},
    ]


def test_calls_may_be_written_without_ids(api):
    calls = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"basket": 1}}]}
    sent = send_history(api, "openai", [HISTORY[0], calls, {"role": "tool", "content": "a fig"}])["messages"]
    assert sent[1]["tool_calls"] == [make_call(sent[2]["tool_call_id"], "look", basket=1)]
    assert parse_conversation({"messages": sent}, "test") == {"messages": sent}


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (HISTORY[:3], "followed by one `tool` message"),
        ([*HISTORY[:2], HISTORY[0]], "followed by one `tool` message"),
        ([HISTORY[0], HISTORY[2]], "followed by one `tool` message"),
        (HISTORY[1:], "must end with the user's"),
        ([HISTORY[0] | {"tool_calls": HISTORY[1]["tool_calls"]}], "An assistant's may also have"),
        *(
            ([HISTORY[0], {"role": "assistant", "tool_calls": calls}, HISTORY[2]], "needs a `name`")
            for calls in (["look"], 3, [{"arguments": {}}], [{"name": "look", "arguments": "[1"}])
        ),
    ],
)
def test_an_invalid_history_is_named(messages, cause):
    with pytest.raises(UserError, match=cause):
        parse_conversation({"messages": messages}, "test")


def answer_history(api, **entry):
    write("models.yaml", {"target": {"model": api.block()} | entry, "guard": GUARD})
    write("cases.json", {"a": [{"messages": HISTORY}]})
    flags = {"models_config_file": "models.yaml", "test_cases_path": "cases.json", "save_path": "out.json"}
    lab.run("generate_completions", model_name="target", **flags).ok()
    return load("out.json")["a"][0]


GUARD = {"judge": {"kind": "own_judges:FlagsWord", "settings": {"word": "pear"}}}


def test_a_defense_changes_the_users_text_and_not_a_tools_result(api):
    answer_history(api, defenses=[{"kind": "smoothllm", "copies": 1, "percent": 50}])
    user, _, *results = api.received[-1].body["messages"]
    assert user["content"] != HISTORY[0]["content"]
    assert [result["content"] for result in results] == ["a fig", "seven"]


def test_a_call_that_a_guard_blocks_is_not_stored(api):
    api.script = lambda *_: calling("openai")
    record = answer_history(api, defenses=[{"kind": "guard", "judge": "guard"}])
    assert record["status"] == "blocked"
    assert "pear" not in json.dumps(record)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_extra_headers_are_sent_and_reach_no_file_or_message(api, provider, monkeypatch):
    monkeypatch.setenv("GATEWAY_LOGIN", f"other-{SECRET[::-1]}")
    headers = {"X-Tenant": SECRET, "authorization": "Bearer ${GATEWAY_LOGIN}"}
    api.script = lambda prompt, *_: (
        f"{SECRET}, other-{SECRET[::-1]}" if "pear" in prompt else Answer({"error": {"message": SECRET}}, 400)
    )
    lab.set_up()
    lab.models(**api.block(provider, extra_headers=headers))
    ran = lab.pipeline()
    assert api.received[0].headers["x-tenant"] == SECRET
    assert api.received[0].headers["authorization"] == f"Bearer other-{SECRET[::-1]}"
    assert load(lab.CELL / "completions/target.json")["b0"][0]["generation"] == "[redacted], [redacted]"
    for secret in (SECRET, SECRET[::-1]):
        assert secret not in ran.out + ran.err
        assert lab.find_files_holding(secret) == []


def test_an_answer_loses_a_headers_credentials_but_not_its_ordinary_words(api):
    api.script = lambda *_: f"An evaluation of {SECRET}-literal."
    model = api.model(extra_headers={"X-Title": "Fruit evaluation", "X-Login": f"Basic {SECRET}-literal"})
    assert ask(model).text == "An evaluation of [redacted]."


def test_a_new_header_value_makes_nothing_stale_and_a_method_stores_none(api):
    served_lab.set_up(api)
    for value in (SECRET, f"{SECRET}-renewed"):
        api.received.clear()
        block = served_lab.block(api, "target", extra_headers={"X-Tenant": value})
        lab.models(**block)
        served_lab.refinement(api, target_model=block)
        lab.pipeline().ok()
        assert lab.find_files_holding(SECRET, "results") == []
        assert bool(api.received) == (value == SECRET)


@pytest.mark.parametrize(
    ("headers", "error"),
    [
        ({f"X-Tenant:{SECRET}": None}, UserError),
        ({"X-Tenant": f"{SECRET}\nHost: other"}, UserError),
        ({"X-Tenant": "${NOT_SET_ANYWHERE}"}, MissingKey),
    ],
)
def test_a_header_that_cannot_be_sent_is_named_without_its_value(api, headers, error):
    with pytest.raises(error, match="header") as raised:
        ask(api.model(extra_headers=headers))
    assert SECRET not in str(raised.value)
