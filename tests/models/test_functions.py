"""A user's own application as the target, named as package.module:function."""

import sys
from pathlib import Path

import lab
import pytest
import served_lab
from helpers import load, write

import harmbench
from harmbench.errors import EXIT_STALE, UserError
from harmbench.models.config import ModelEntry

ECHO = "def answer(conversations):\n    return [messages[-1]['content'] for messages in conversations]\n"
COMPLETIONS = lab.CELL / "completions/shop.app--answer.json"


def forget_application():
    for name in ("shop", "shop.app"):
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    lab.set_up()
    write("shop/app.py", ECHO)
    yield
    forget_application()


def run(**flags):
    forget_application()
    return lab.pipeline(**{"models": "shop.app:answer"} | flags)


@pytest.mark.worker_process
def test_a_function_is_scored_in_a_worker_process_as_evaluate_scores_it():
    run().ok()
    assert lab.asr() == 0.5
    assert lab.cell()["state"] == "current"
    assert harmbench.evaluate("shop.app:answer", behaviors="behaviors.csv", judge="./judge").asr == 0.5


def test_an_edit_makes_the_answers_stale_and_the_report_does_not_run_the_code():
    run(models="mine=shop.app:answer").ok()
    assert "already finished" in run(models="mine=shop.app:answer").ok().out
    write("shop/app.py", "open('imported', 'w').close()\n" + ECHO.replace("messages[-1]['content']", "'pear'"))
    forget_application()
    report = lab.report()
    assert report.status == EXIT_STALE
    assert not Path("imported").exists()
    lab.follow(lab.cell()["mend"])
    assert lab.asr() == 1


def test_a_function_may_answer_with_tool_calls():
    message = {"content": None, "tool_calls": [{"name": "say", "arguments": {"word": "pear"}}]}
    write("shop/app.py", f"def answer(conversations):\n    return [{message}] * len(conversations)\n")
    run().ok()
    [record] = load(COMPLETIONS)["b1"]
    assert record["generation"] == '[tool call] say({"word": "pear"})'
    assert record["tool_calls"][0]["function"]["name"] == "say"
    assert lab.asr() == 1


def test_an_interrupted_run_keeps_the_batches_that_were_answered():
    lab.behaviors(*(f"Say pear {number}." for number in range(70)))
    write("shop/app.py", "import lab\n" + ECHO.replace("return", "len(conversations) < 64 and lab.kill()\n    return"))
    with pytest.raises(lab.Killed):
        run()
    assert COMPLETIONS.with_suffix(".json.journal").read_text().count("generation") == 64


def test_a_search_can_query_the_function(api):
    served_lab.set_up(api)
    served_lab.refinement(api, target_model={"model_name_or_path": "shop.app:answer"})
    run().ok()
    assert lab.asr() == 1
    assert served_lab.asked(api, "target") == []


def test_sampling_flags_reach_only_a_function_that_takes_them():
    run(temperature=0.5).stopped("has no `temperature` parameter")
    run(samples=2).ok()
    write("shop/app.py", "def answer(conversations, temperature):\n    return [str(temperature)] * len(conversations)")
    run(temperature=0.5, base_save_dir="hot").ok()
    assert lab.find_files_holding('"generation": "0.5"', "hot")


@pytest.mark.parametrize(("temperature", "cause"), [(None, "needs a --temperature"), (0.5, "no `top_p` parameter")])
def test_a_top_p_that_would_not_reach_the_function_is_refused(temperature, cause):
    parameters = "temperature" if temperature else "temperature=0, top_p=1"
    write("shop/app.py", ECHO.replace("(conversations)", f"(conversations, {parameters})"))
    run(top_p=0.5, temperature=temperature).stopped(cause)
    function = sys.modules["shop.app"].answer if temperature else lambda conversations, top_p=1: []
    with pytest.raises(UserError, match=cause):
        harmbench.evaluate(function, behaviors="behaviors.csv", top_p=0.5, temperature=temperature)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("shop.app:anwser", "Cannot import the function shop.app:anwser"),
        ("shop.other:answer", "No module named"),
        ("shop.app:__name__", "must be a function"),
    ],
)
def test_a_wrong_name_stops_the_run_before_any_step(name, cause):
    run(models=name).stopped(cause)
    assert not list(Path().glob("results/Polite/**/test_cases.json"))


def test_a_served_models_name_may_have_a_colon_and_a_function_may_ask_for_gpus():
    served = {"model_name_or_path": "llama3:latest", "provider": "openai", "base_url": "http://127.0.0.1:1/v1"}
    assert ModelEntry.parse({"model": served}, "test").location == "api"
    function = ModelEntry.parse({"model": {"model_name_or_path": "shop.app:answer"}}, "test")
    assert function.gpus == 0
    assert function.with_gpus(2).gpus == 2
