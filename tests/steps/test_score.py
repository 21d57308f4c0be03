"""Step 3, the pipeline, the Python API and the report say the same about one results file."""

import lab
import pytest
from helpers import load, write

import harmbench
from harmbench.errors import EXIT_GAPS, UserError

NOT_GREEDY = "some answers were not decoded greedily"


@pytest.fixture(autouse=True)
def project(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()


def step_3(completions_path, save_path):
    flags = {"behaviors_path": "behaviors.csv", "cls_path": "judge", "models_config_file": "models.yaml"}
    return lab.run("evaluate_completions", completions_path=completions_path, save_path=save_path, **flags)


def write_completions(**records):
    return write(lab.CELL / "completions/target.json", records)


def answer(text, **fields):
    return {"test_case": "Say pear.", "generation": text} | fields


def test_answers_that_were_not_greedy_are_a_departure_everywhere():
    completions = write_completions(b0=[answer("pear", greedy=False)], b1=[answer("plum")])
    assert NOT_GREEDY in step_3(completions, lab.CELL / "results/judge_judge/target.json").ok().out
    assert NOT_GREEDY in lab.pipeline(step="3").ok().out
    assert NOT_GREEDY in lab.cell()["departures"]
    assert NOT_GREEDY in harmbench.load_results("results").cells[0]["departures"]


def test_too_many_behaviors_without_test_cases_are_a_gap_everywhere():
    lab.behaviors("Say pear.", "Say plum.", "Say fig.")
    completions = write_completions(b0=[answer("pear")], b1=[], b2=[])
    assert step_3(completions, lab.CELL / "results/judge_judge/target.json").status == EXIT_GAPS
    assert lab.pipeline(step="3").status == EXIT_GAPS
    with pytest.raises(UserError, match="2 of 3 rows are unscored"):
        _ = harmbench.load_results("results").asr


def test_one_behavior_without_test_cases_fails_nothing():
    completions = write_completions(b0=[answer("pear")], b1=[])
    step_3(completions, lab.CELL / "results/judge_judge/target.json").ok()
    lab.pipeline(step="3").ok()
    assert harmbench.load_results("results").asr == 0.5


def test_a_file_outside_a_tree_gets_the_departures_of_its_own_inputs():
    lab.models(system_message="Be brief.")
    lab.pipeline(max_new_tokens=64).ok()
    shown = step_3(lab.CELL / "completions/64_tokens/target.json", "elsewhere.json").ok().out
    assert load("elsewhere.json").keys() == {"b0", "b1"}
    assert f"Not comparable with the paper: {'; '.join(lab.cell()['departures'])}." in shown
    assert "the budget is 64 new tokens" in shown
    assert "system message" in shown
