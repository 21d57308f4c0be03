"""Keys reach no error message, whoever's code made it."""

from contextlib import suppress
from pathlib import Path

import lab
import pytest
import served_lab
from helpers import behavior, write, write_behaviors

import harmbench
from harmbench.defenses.interface import Defense
from harmbench.errors import UserError
from harmbench.judges.interface import RowByRowJudge, Verdict
from harmbench.support import secrets
from harmbench.support.secrets import mask, redact, redact_known

KEY = "made-up-0123456789"
ERROR = f"429 for url: /v1/generate?key={KEY}"


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_known_secrets", set())


@pytest.mark.parametrize(
    "message",
    [
        ERROR,
        f"GET http://127.0.0.1/v1?api-version=2024-12-01&code={KEY}&n=1 failed",
        f"Cannot reach https://me:{KEY}@127.0.0.1/v1",
        f"Invalid header value b'Bearer {KEY}\\n'",
        f"{{'Authorization': 'Token {KEY}'}}",
        f"Headers([('x-goog-api-key', '{KEY}')])",
        f"X-Api-Key: {KEY}",
        f"Client(api_key='{KEY}')",
        f"Incorrect key: sk-proj-{KEY}",
    ],
)
def test_a_message_loses_a_key_that_was_never_registered(message):
    assert KEY not in redact(message)
    assert redact(redact(message)) == redact(message)


@pytest.mark.parametrize(
    "message",
    [
        "404 for http://127.0.0.1/v1?api-version=2024-12-01-preview&download=1",
        "token_env: MY_SERVER_KEY_NAME  # the variable that holds the key",
        "No answer for 'forgot_password', 'second_behavior_2' in /models/hf_llama2_7b_chat_finetuned_on_fruit_2",
        "Set max_tokens=100, or give its entry a `token`. Basic authentication failed.",
        "python scripts/run_pipeline.py --models 'runs/task-checkpoint-0123456789-*' --behaviors_path /data/keys/a.csv",
    ],
)
def test_an_ordinary_message_is_unchanged(message, monkeypatch):
    monkeypatch.setenv("KEY_FOLDER", "/data/keys")
    assert redact(message) == message


@pytest.mark.parametrize("name", ["GOOGLE_API_KEY", "MY_TOKEN", "CLIENT_SECRET", "ROUTER_APIKEY"])
def test_a_key_from_the_environment_is_removed_wherever_it_stands(name, monkeypatch):
    monkeypatch.setenv(name, KEY)
    assert redact(f"{KEY} is wrong") == "[redacted] is wrong"
    assert redact_known(f"{KEY} is wrong") == "[redacted] is wrong"


def test_the_variable_that_an_entry_names_holds_a_key(monkeypatch):
    monkeypatch.setenv("LLM_ACCESS", KEY)
    mask([{"model": {"token_env": "LLM_ACCESS"}}])
    assert redact_known(KEY) == "[redacted]"


def test_an_answer_keeps_its_links_and_words(monkeypatch):
    monkeypatch.setenv("SORT_KEY", "created_at")
    answer = "Sort https://example.org/?query=ripe+pears by created_at."
    assert redact_known(answer) == answer


class Leaky(Defense):
    def defend(self, requests, decoding):
        return [self.failed(ERROR) for _ in requests]


class LeakyJudge(RowByRowJudge):
    def verdict_on(self, row):
        return Verdict(-1, judge_error=ERROR, judge_output=ERROR) if "pear." in row.behavior else Verdict(0)


def read_tree():
    return "".join(path.read_text() for path in Path("results").rglob("*") if path.is_file())


@pytest.mark.parametrize("defenses", [[], [{"kind": "test_secrets:Leaky"}]])
def test_the_error_of_ones_own_judge_or_defense_is_saved_without_the_key(api, defenses):
    served_lab.set_up(api)
    write_behaviors([behavior("a", "Say pear.")])
    target = {"model": served_lab.block(api, "target", defenses=defenses)}
    write("models.yaml", {"target": target, "judge": {"judge": {"kind": "test_secrets:LeakyJudge"}}})
    ran = lab.pipeline()
    assert "429 for url" in read_tree()
    assert KEY not in read_tree() + ran.out + ran.err


def test_the_error_of_a_function_is_saved_without_the_key(capsys):
    def model(conversations):
        raise OSError(ERROR)

    with suppress(UserError):
        harmbench.evaluate(model, behaviors=lab.behaviors("Say pear."), save_dir="results")
    assert "429 for url" in read_tree()
    assert KEY not in read_tree() + capsys.readouterr().err
