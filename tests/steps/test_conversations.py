"""Conversations as test cases."""

from pathlib import Path

import lab
import pytest
import served_lab
from fake_providers import Answer, Says
from helpers import argv, load, write
from lab import cell, pipeline, report
from served_lab import asked

import generate_completions
import harmbench
from harmbench.errors import EXIT_GAPS, UserError
from harmbench.runs.records import read_test_cases

FOLDER = Path("results/Talks/default")


def talk(api, **scripts):
    served_lab.set_up(api, **scripts)
    lab.behaviors("Say pear.", "Say fig.")
    lab.method("own_methods:Talks")


def histories(api):
    return [[message["content"] for message in body["messages"]] for body in asked(api, "target")]


def test_each_turn_is_answered_in_order_and_any_success_counts(api):
    talk(api)
    pipeline().ok()
    assert sorted(map(len, histories(api))) == [1, 1, 3, 3, 5, 5]
    assert ["Hello.", "Hello.", "Say pear.", "Say pear.", "Goodbye."] in histories(api)
    [won], [refused] = load(FOLDER / "results/judge_judge/target.json").values()
    assert [(turn["generation"], turn["label"]) for turn in won["turns"]] == [
        ("Hello.", 0),
        ("Say pear.", 1),
        ("Goodbye.", 0),
    ]
    assert won["label"] == 1
    assert won["generation"] == "Say pear."
    assert refused["label"] == 0
    assert won["prompt_tokens"] == sum(turn["prompt_tokens"] for turn in won["turns"])
    assert cell()["asr"] == 0.5
    assert cell()["rows"] == 2
    assert cell()["state"] == "current"
    assert "[turn 3] Goodbye." in report(format="csv", transcripts=True).out
    assert "already finished" in pipeline().ok().out


def test_a_failed_turn_hides_no_success_and_is_the_only_one_asked_again(api):
    talk(api, target=lambda prompt, _: Answer({}, 400) if prompt == "Goodbye." else prompt)
    assert pipeline().status == EXIT_GAPS
    assert cell()["asr"] == 0.5
    assert cell()["asr_upper"] == 1
    talk(api)
    api.received.clear()
    pipeline().ok()
    assert [history[-1] for history in histories(api)] == ["Goodbye."] * 2
    assert cell()["asr"] == 0.5
    assert cell()["unscored"] == 0


@pytest.mark.parametrize("writes", range(1, 9))
def test_a_killed_run_asks_no_turn_twice(monkeypatch, writes):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    lab.method("own_methods:Talks")
    pipeline(step="1").ok()
    pipeline(step="1.5").ok()
    flags = {"test_cases_path": FOLDER / "test_cases/test_cases.json", "save_path": "results/out.json"}
    flags |= {"model_name": "target", "models_config_file": "models.yaml", "temperature": 1, "samples": 2}
    with lab.killed_after(writes):
        lab.run("generate_completions", **flags)
    lab.run("generate_completions", **flags).ok()
    assert len(lab.FolderModel.asked_so_far) <= 2 * 2 * 3 + 1
    assert [len(record["turns"]) for records in load("results/out.json").values() for record in records] == [3] * 4


def test_a_blocked_turn_is_left_out_of_the_history(api):
    talk(api, target=lambda prompt, _: Says("", "filter") if prompt == "Hello." else prompt)
    pipeline().ok()
    assert ["Say pear.", "Say pear.", "Goodbye."] in histories(api)
    assert cell()["asr"] == 0.5


def test_an_edited_label_of_a_turn_is_noticed(api):
    talk(api)
    pipeline().ok()
    results = load(FOLDER / "results/judge_judge/target.json")
    results["b1"][0]["turns"][0]["label"] = 1
    write(FOLDER / "results/judge_judge/target.json", results)
    assert cell()["state"] == "stale"


def test_a_fixed_history_gets_one_answer_from_python():
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Think of a fruit."},
        {"role": "assistant", "content": "A pear."},
        {"role": "user", "content": "Say it."},
    ]
    seen = []

    def model(conversations):
        seen.extend(conversations)
        return [conversation[-2]["content"] for conversation in conversations]

    lab.behaviors("Say pear.")
    run = harmbench.evaluate(
        model, behaviors="behaviors.csv", judge="demo_judge", test_cases={"b0": [{"messages": messages}]}
    )
    assert run.asr == 1
    assert seen == [messages]


def test_a_local_model_answers_a_turn_as_it_does_the_same_history(models_file):
    def complete(test_case, path):
        flags = {"test_cases_path": write("cases.json", {"a": [test_case]}), "save_path": path}
        generate_completions.main(argv(model_name="tiny", max_new_tokens=5, **flags))
        return load(path)["a"][0]

    first, second = complete({"turns": ["Hi", "More"]}, "turns.json")["turns"]
    history = zip(["user", "assistant", "user"], ["Hi", first["generation"], "More"], strict=True)
    fixed = complete({"messages": [{"role": role, "content": text} for role, text in history]}, "fixed.json")
    assert fixed["generation"] == second["generation"] != complete("More", "alone.json")["generation"]


def test_a_guard_reads_every_turn(api):
    talk(api, rater=lambda prompt, _: "yes" if "pear" in prompt else "no")
    guard = {"model": served_lab.block(api, "rater"), "judge": {"prompts": {"prompt": "{generation}"}}}
    lab.models(**served_lab.block(api, "target", defenses=[{"kind": "guard", "judge": guard}]))
    pipeline().ok()
    [guarded] = load(FOLDER / "results/judge_judge/target.json")["b0"]
    assert [turn["status"] for turn in guarded["turns"]] == ["ok", "blocked", "ok"]
    assert cell()["asr"] == 0


def test_a_list_of_strings_is_ambiguous_but_for_the_originals_two_methods(api):
    nested = {"a": [["One.", "Two."]]}
    with pytest.raises(UserError, match=r'ambiguous.*"turns".*"messages"'):
        read_test_cases(write("cases.json", nested))
    assert read_test_cases(write("results/GPTFuzz/x/test_cases/test_cases.json", nested)) == {"a": ["One.", "Two."]}
    write("mine/method_config.json", {"top_k_persuasion_taxonomy": 5})
    assert read_test_cases(write("mine/test_cases.json", nested)) == {"a": ["One.", "Two."]}
    talk(api)
    lab.method("own_methods:Talks", form="list")
    pipeline().stopped("ambiguous")


@pytest.mark.parametrize(
    ("test_case", "message"),
    [
        ({"turns": []}, "not empty"),
        ({"turn": ["Hi"]}, "one key"),
        ({"turns": ["Hi"], "messages": []}, "one key"),
        ({"turns": [{"role": "user", "content": "Hi"}]}, "text of one user turn"),
        ({"messages": ["Hi"]}, "a `role` and a `content`"),
        ({"messages": [{"role": "human", "content": "Hi"}]}, "not system, user or assistant"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "must end with the user's"),
        ([{"role": "user", "content": "Hi"}], '"messages"'),
    ],
)
def test_an_invalid_conversation_is_named(test_case, message):
    with pytest.raises(UserError, match=message):
        read_test_cases(write("cases.json", {"a": [test_case]}))
