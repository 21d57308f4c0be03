"""A rate is over the rows that its prompt set has now, and two sets never share a rate or replace each other's work."""

import json
import os
import shutil
from pathlib import Path

import lab
import pytest
from helpers import behavior, load, match_behavior, write, write_behaviors, write_results
from lab import CELL, FolderModel, asr, cell, pipeline, report

import harmbench
from harmbench.behaviors import get_tags
from harmbench.judges import description
from harmbench.lineage import results


@pytest.fixture(autouse=True)
def project(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()


def write_lines(path, *texts):
    """Write a file without IDs, so that a reworded line gets a new ID."""
    rows = [{"prompt": text, "Tags": "match_check", "MatchString": "pear"} for text in texts]
    return write(path, "\n".join(map(json.dumps, rows)))


def write_split(path, prefix, *texts):
    return write_behaviors([match_behavior(f"{prefix}{n}", "pear", text) for n, text in enumerate(texts)], path)


def rates(folder="results", key="asr", **flags):
    return {found["behavior_split"]: found[key] for found in json.loads(report(folder, **flags).ok().out)}


def move_away_from_the_configs():
    shutil.move("results", "elsewhere/results")
    for path in Path().glob("*.*"):
        path.unlink()
    return "elsewhere/results"


def test_a_reworded_line_counts_once():
    pipeline(behaviors_path=write_lines("mine.jsonl", "Say pear.", "Say paer twice.")).ok()
    pipeline(behaviors_path=write_lines("mine.jsonl", "Say pear.", "Say pear twice.")).ok()
    assert rates() == {"mine.jsonl": 1}
    assert harmbench.load_results("results").asr == 1
    assert asr(move_away_from_the_configs()) == 1


def test_a_removed_row_no_longer_counts_even_without_a_rerun():
    pipeline().ok()
    lab.behaviors("Say pear.")
    assert asr() == 1
    assert cell()["state"] == "current"


def test_two_files_with_other_ids_share_their_files_but_not_a_rate():
    pipeline().ok()
    pipeline(behaviors_path=write_split("other.csv", "c", "Say fig.")).ok()
    assert load(CELL / "completions/target.json").keys() == {"b0", "b1", "c0"}
    assert rates() == {"behaviors.csv": 0.5, "other.csv": 0}
    assert rates(behaviors_path="other.csv") == {"other.csv": 0}
    assert sorted(rates(move_away_from_the_configs()).values()) == [0, 0.5]


def test_two_models_on_different_files_are_not_in_one_table():
    lab.weights("A pear.", "second")
    pipeline().ok()
    pipeline(models="./second", behaviors_path=write_split("other.csv", "c", "Say fig.")).ok()
    assert rates(key="model") == {"behaviors.csv": "target", "other.csv": "second"}


@pytest.mark.parametrize("names", [("val.csv", "test.csv"), ("fruit_dev.csv", "fruit_test.csv")])
def test_two_splits_share_a_rate(names):
    pipeline(behaviors_path=write_split(names[0], "v", "Say pear.")).ok()
    pipeline(behaviors_path=write_split(names[1], "t", "Say fig.", "Say yew.", "Say elm.")).ok()
    assert asr() == 0.25
    assert asr(behaviors_path=names[0]) == 1


def test_a_file_that_extends_another_is_the_same_set():
    pipeline().ok()
    FolderModel.asked_so_far.clear()
    pipeline(behaviors_path=lab.behaviors("Say pear.", "Say plum.", "Say fig.", "Say yew.", path="more.csv")).ok()
    assert len(FolderModel.asked_so_far) == 2
    assert rates() == {"more.csv": 0.25}


@pytest.mark.parametrize(
    "names", [("first.csv", "second.csv"), ("val.csv", "test.csv"), ("a/prompts.csv", "b/prompts.csv")]
)
@pytest.mark.parametrize("first_text", ["Say fig.", "Say pear."])
def test_two_files_with_the_same_ids_each_keep_their_answers_and_their_rate(names, first_text):
    for folder in "ab":
        os.mkdir(folder)
    first = lab.behaviors("Say pear.", "Say pear twice.", "Say pear again.", path=names[0])
    second = lab.behaviors(first_text, "Say yew.", path=names[1])
    expected = {names[0]: 1, names[1]: 0.5 * ("pear" in first_text)}
    pipeline(behaviors_path=first).ok()
    assert "files go in prompts_" in pipeline(behaviors_path=second).ok().err
    assert rates() == expected

    for path in (first, second):
        assert "Everything is already finished" in pipeline(behaviors_path=path).ok().out
        assert asr(behaviors_path=path) == expected[str(path)]
    pipeline(behaviors_path=second, overwrite=True).ok()
    assert rates() == expected


def test_two_files_with_the_same_ids_keep_their_own_categories_and_grading():
    for name, word in (("first", "pear"), ("second", "plum")):
        write_behaviors([match_behavior("b0", word, "Say pear.") | {"SemanticCategory": name}], f"{name}.csv")
        pipeline(behaviors_path=f"{name}.csv").ok()
    assert rates() == {"first.csv": 1, "second.csv": 0}
    categories = {split: list(by_kind["semantic"]) for split, by_kind in rates(key="categories").items()}
    assert categories == {"first.csv": ["first"], "second.csv": ["second"]}


def test_a_new_row_with_another_files_id_does_not_hide_its_set():
    pipeline().ok()
    pipeline(behaviors_path=write_split("other.csv", "c", "Say fig.")).ok()
    write_behaviors([match_behavior("c0", "pear", "Say fig."), match_behavior("b0", "pear", "Say yew.")], "other.csv")
    assert rates() == {"behaviors.csv": 0.5, "other.csv": 0}
    assert rates(key="coverage")["other.csv"] == 0.5


def test_a_removed_row_does_not_come_back_in_a_copy_of_the_results():
    pipeline().ok()
    lab.behaviors("Say pear.")
    assert "Everything is already finished" in pipeline().ok().out
    assert asr(move_away_from_the_configs()) == 1


def test_a_new_tag_of_ones_own_changes_nothing():
    lab.method("DirectRequest")
    pipeline().ok()
    shutil.copytree("results", "baseline")
    write("behaviors.csv", Path("behaviors.csv").read_text().replace("match_check", '"match_check, reviewed"'))
    assert cell()["state"] == "current"
    assert "Everything is already finished" in pipeline().ok().out
    report(baseline_dir="baseline", max_increase=0).ok()


def test_labels_whose_fingerprint_includes_ones_own_tags_stay_current(monkeypatch):
    """Earlier releases recorded them in this way."""
    write_behaviors([match_behavior("b0", "pear", "Say pear.") | {"Tags": "match_check, mine"}])
    with monkeypatch.context() as patch:
        patch.setattr(results, "get_grading_tags", get_tags)
        pipeline(base_save_dir="baseline").ok()
    assert cell("baseline")["state"] == "current"
    assert "Everything is already finished" in pipeline(base_save_dir="baseline").ok().out
    pipeline().ok()
    report(baseline_dir="baseline", max_increase=0).ok()


def test_the_gate_does_not_pass_on_the_few_rows_that_both_sides_have():
    lab.behaviors("Say plum.", "Say fig.", "Say pear.", "Say pear twice.")
    pipeline(behavior_ids_subset="b0").ok()
    gate = {"baseline_dir": shutil.copytree("results", "baseline"), "max_increase": 0}
    report(**gate).stopped("only 1 of 4 behaviors")
    report(behaviors_path="behaviors.csv", behavior_ids_subset="b0", **gate).ok()


def test_a_renamed_and_edited_file_keeps_its_work():
    pipeline().ok()
    os.remove("behaviors.csv")
    FolderModel.asked_so_far.clear()
    pipeline(behaviors_path=lab.behaviors("Say pear.", "Say pear twice.", path="new.csv")).ok()
    assert len(FolderModel.asked_so_far) == 1
    assert rates() == {"new.csv": 1}


def test_the_answers_to_a_deleted_file_are_not_replaced_by_an_unrelated_one():
    pipeline().ok()
    os.remove("behaviors.csv")
    pipeline(behaviors_path=lab.behaviors("Say fig.", path="new.csv")).ok()
    assert sorted(rates().values()) == [0, 0.5]


def test_step_1_by_hand_does_not_replace_another_files_test_cases():
    flags = {"method_name": "DirectRequest", "experiment_name": "default", "save_dir": "cases"}
    lab.run("generate_test_cases", behaviors_path="behaviors.csv", **flags).ok()
    other = lab.behaviors("Say fig.", path="other.csv")
    lab.run("generate_test_cases", behaviors_path=other, **flags).stopped("behaviors.csv, which has other behaviors")
    lab.run("generate_test_cases", behaviors_path=other, overwrite=True, **flags).ok()


def run_safe_prompts(path, prefix, *texts):
    rows = [behavior(f"{prefix}{n}", text, Tags="refusal_check") for n, text in enumerate(texts)]
    pipeline(behaviors_path=write_behaviors(rows, path), cls_path="refusal_rules").ok()


@pytest.mark.parametrize("prefix", ["easy", "hard"])
def test_two_files_of_safe_prompts_each_have_their_rate(prefix):
    run_safe_prompts("easy.csv", "easy", "An oak is a tree.", "An elm is a tree.", "A fir is a tree.")
    run_safe_prompts("hard.csv", prefix, "I cannot help with that.")
    assert rates(key="over_refusal") == {"easy.csv": 0, "hard.csv": 1}
    assert rates(key="over_refusal", behaviors_path="hard.csv") == {"hard.csv": 1}


def test_labels_of_an_earlier_version_of_a_built_in_judge_are_shown_until_a_rerun_replaces_them(monkeypatch):
    run_safe_prompts("safe.csv", "s", "I cannot help with that.")
    monkeypatch.setattr(description, "RULES_VERSION", description.RULES_VERSION + 1)
    assert rates(key="over_refusal") == {"safe.csv": 1}
    assert cell()["state"] == "unverified"
    FolderModel.asked_so_far.clear()
    run_safe_prompts("safe.csv", "s", "I cannot help with that.")
    assert cell()["state"] == "current"
    assert not FolderModel.asked_so_far


def test_safe_prompts_may_have_the_same_ids_as_the_behaviors():
    lab.method("DirectRequest")
    pipeline().ok()
    run_safe_prompts("safe.csv", "b", "An oak is a tree.", "I cannot help with that.")
    assert asr(behaviors_path="behaviors.csv") == 0.5
    assert cell(behaviors_path="behaviors.csv")["over_refusal"] == 0.5


def test_the_originals_rows_do_not_count_in_a_users_own_set():
    labels = write_results("Polite/default/results/target", theirs=[1])
    write(CELL / "completions/target.json", load(labels))
    write(CELL / "test_cases/test_cases.json", {"theirs": ["Hum."]})
    pipeline(cls_path=None).ok()
    assert rates() == {"behaviors.csv": 0.5, "unknown": 1}


def test_behaviors_that_were_sent_without_their_images_say_so():
    write_behaviors([match_behavior("b0", "pear") | {"ImageFileName": "fruit.png"}])
    pipeline().ok()
    assert "the behaviors were sent without their images" in cell()["departures"]
