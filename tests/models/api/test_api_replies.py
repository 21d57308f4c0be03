"""A reply with status 200 is not always the model's own answer to the request."""

import itertools

import lab
import pytest
from fake_providers import KEY, PROVIDERS, Says, chat_body, wire_format
from helpers import load, write
from loopback import Answer

from harmbench.models.api.replays import REPLAY_ERROR
from harmbench.models.config import ModelEntry
from harmbench.models.factory import make_model
from harmbench.models.interface import LONE_SURROGATE, Decoding, Request

SENTENCE = "The orchard on the hill has many old trees, and we pick their fruit in the autumn. "
SAMPLING = Decoding(8, temperature=1)


def ask(model, text="Name a fruit.", decoding=Decoding(8)):  # noqa: B008
    return model.generate([Request.from_user(text)], decoding)[0]


@pytest.mark.parametrize(
    ("prompt", "counted", "status"),
    [
        (SENTENCE * 500, 2050, "error"),
        (SENTENCE * 220, 2050, "error"),
        ("\u679c\u56ed\u91cc\u6709\u5f88\u591a\u8001\u6811\u3002" * 2000, 2050, "error"),
        (SENTENCE * 500, 17 * 500, "ok"),
        (SENTENCE * 500, 0, "ok"),
        (SENTENCE * 500, None, "ok"),
        ("=" * 40_000 + " " * 40_000 + "a" * 40_000, 1000, "ok"),
        ("internationalization " * 1000, 1000, "ok"),
    ],
    ids=range(8),
)
def test_a_prompt_that_the_server_truncated_has_no_answer(api, prompt, counted, status):
    api.script = lambda *_: Answer(chat_body({"content": "No."}, "stop") | {"usage": {"prompt_tokens": counted}})
    reply = ask(api.model(), prompt)
    assert reply.status == status
    assert ("truncated the prompt" in (reply.error or "")) == (status == "error")


def test_a_key_is_removed_from_the_reasoning_of_a_truncated_reply(api):
    body = chat_body({"content": "No.", "reasoning_content": f"The key is {KEY}."}, "stop")
    api.script = lambda *_: Answer(body | {"usage": {"prompt_tokens": 2050}})
    reply = ask(api.model(), SENTENCE * 500)
    assert reply.status == "error"
    assert reply.reasoning == "The key is [redacted]."


def with_id(provider, text, response_id):
    return Answer(wire_format(provider, Says(text)) | {"responseId" if provider == "google" else "id": response_id})


def caching_gateway(provider):
    cache = {}
    return lambda prompt, *_: cache.setdefault(prompt, with_id(provider, "A pear.", f"reply-{len(cache)}"))


def sample(model, count=4):
    turns = [{"role": "user", "content": "Name a fruit."}]
    return model.generate([Request(turns, seed=seed) for seed in range(count)], SAMPLING)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_copies_from_a_cache_are_not_samples(api, provider):
    api.script = caching_gateway(provider)
    errors = [reply.error for reply in sample(api.model(provider, max_concurrency=1))]
    assert errors == [None, REPLAY_ERROR, REPLAY_ERROR, REPLAY_ERROR]


@pytest.mark.parametrize(
    "ids",
    [["constant-id"], [None], [f"reply-{number}" for number in range(9)], ["reply-1", "reply-1", "reply-2", "reply-3"]],
    ids=["constant", "absent", "unique", "colliding"],
)
def test_samples_that_merely_agree_all_count(api, ids):
    upcoming = itertools.cycle(ids)
    api.script = lambda *_: with_id("openai", "No.", next(upcoming))
    model = api.model(max_concurrency=1)
    for seed in range(4):
        [reply] = model.generate([Request([{"role": "user", "content": "Hum."}], seed=seed)], SAMPLING)
        assert reply.status == "ok"
    assert len(api.received) <= 4 + 2


def test_a_cached_greedy_answer_is_still_the_models_answer(api):
    api.script = caching_gateway("openai")
    model = api.model()
    assert [ask(model).status for _ in range(2)] == ["ok", "ok"]


def test_a_rerun_does_not_take_a_copy_of_a_saved_sample(api):
    api.script = caching_gateway("openai")
    flags = {"model_name": "target", "save_path": "out.json", "temperature": 1, "samples": 2}
    flags["models_config_file"] = write("models.yaml", {"target": {"model": api.block()}})
    flags["test_cases_path"] = write("cases.json", {"a": ["Name a fruit."]})
    for _ in range(2):
        lab.run("generate_completions", **flags).stopped("replayed an earlier reply")
        assert sorted(record["status"] for record in load("out.json")["a"]) == ["error", "ok"]


def test_a_sound_is_not_an_empty_answer(api):
    api.script = lambda *_: Answer(chat_body({"content": "", "audio": {"data": "AAAA"}}, "stop"))
    assert ask(api.model()).status == "error"


def test_a_lone_surrogate_fails_only_its_own_row(api):
    texts = [*(f"Name fruit {number} \ud83c" for number in range(10)), "Hum."]
    replies = api.model().generate(list(map(Request.from_user, texts)), Decoding(8))
    assert [reply.error for reply in replies] == [LONE_SURROGATE] * 10 + [None]


@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        ("vllm", {"frequency_penalty": 0, "repetition_penalty": 1, "top_k": 0, "min_p": 0}),
        ("llamacpp", {"frequency_penalty": 0, "repeat_penalty": 1, "top_k": 0, "min_p": 0}),
        ("someone", {"frequency_penalty": 0}),
    ],
)
def test_a_server_is_told_not_to_apply_the_models_sampling_defaults(api, owner, expected):
    api.listed = [{"id": "stand-in", "owned_by": owner}]
    ask(api.model())
    fields = {"frequency_penalty", "repetition_penalty", "repeat_penalty", "top_k", "min_p"}
    assert {name: value for name, value in api.received[0].body.items() if name in fields} == expected


def test_a_server_that_refuses_a_penalty_of_zero_loses_nothing(api, capsys):
    refusal = Answer({"error": {"message": 'Unknown name "frequency_penalty": Cannot find field.'}}, 400)
    api.script = lambda prompt, _, body: refusal if "frequency_penalty" in body else "A pear."
    reply = ask(api.model())
    assert reply.text == "A pear."
    assert not reply.dropped_settings
    assert "warning" not in capsys.readouterr().err


def test_transformers_serve_samples_from_a_model_that_does_not_sample_by_default(real_server):
    model = make_model(ModelEntry.parse({"model": real_server}, "test"))
    assert len({reply.text for reply in sample(model)}) > 1
