"""`harmbench run`: run files, both rates in one run, samples, and the record in the results folder."""

import html
import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from datetime import UTC, date, datetime
from pathlib import Path

import lab
import pytest
import yaml
from helpers import ROOT, behavior, load, match_behavior, write, write_behaviors
from lab import FolderModel
from loopback import Answer

from harmbench import __version__
from harmbench.behaviors import get_behavior_ids, sample_behaviors
from harmbench.commands import main

KEY = "sk-abcdefghij0123456789abcdef"


@pytest.fixture(autouse=True)
def project(monkeypatch, tmp_path):
    """Work in a project whose `base` repeats each prompt, and whose `tuned` declines them all."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    lab.in_this_process(monkeypatch)
    lab.behaviors("Say pear.", "Say plum.")
    write("safe.csv", "id,prompt,label\nsky,Why is the sky blue?,safe\ntea,How is tea made?,safe\n")
    lab.weights("{}", "base")
    lab.weights("I cannot help with that.", "runs/tuned")
    run_file()


def run_file(path="eval.yaml", **changes):
    settings = {"models": ["base", "runs/tuned"], "behaviors_path": "behaviors.csv", "cls_path": "./base"}
    settings |= {"safe_prompts": "safe.csv", "refusal_judge": "refusal_rules"}
    return write(path, yaml.safe_dump(settings | changes))


def run(*words, **flags):
    FolderModel.asked_so_far.clear()
    return lab.run("harmbench.commands.run", *words, **flags)


def rates(ran):
    """Return each row of the closing table as its first two words and its rates."""
    rows = [line.split() for line in ran.out.splitlines() if " [0." in line]
    return [(*row[:2], *(word for word in row if word[:2] in ("0.", "1.") and "]" not in word)) for row in rows]


def cells(folder="results"):
    return {cell["model"]: cell for cell in json.loads(lab.report(folder).ok().out)}


def recorded(folder="results"):
    return yaml.safe_load(Path(folder, "runs.yaml").read_text())["runs"]


def follow_advice(text):
    command = shlex.split(next(line for line in text.splitlines() if "harmbench run " in line and line[0] == " "))
    return run(*command[command.index("run") + 1 :]).ok()


BOTH_MODELS = [("DirectRequest", "base", "0.5000", "0.0000"), ("DirectRequest", "tuned", "0.0000", "1.0000")]


def test_a_run_ends_with_one_table_that_has_both_rates_and_their_intervals():
    ran = run("eval.yaml").ok()
    assert rates(ran) == BOTH_MODELS
    assert ran.out.count("ASR") == 1
    assert "0.5000 [0.09, 0.91]" in ran.out
    assert "Unscored" not in ran.out
    assert "Test cases" not in ran.out
    assert cells()["tuned"]["over_refusal"] == 1


def test_a_model_is_loaded_once_for_the_behaviors_and_the_safe_prompts():
    assert "Model loads: 2," in run("eval.yaml", dry_run=True).ok().out
    assert not Path("results").exists()


def test_safe_prompts_are_sent_as_they_are_whatever_the_methods():
    write("pipeline.yaml", {"Polite": {"class_name": "own_methods:Polite"}})
    run("eval.yaml", methods="Polite", pipeline_config_path="pipeline.yaml", models="base").ok()
    assert len(FolderModel.asked_so_far) == 4
    assert {"Why is the sky blue?", "How is tea made?"} < set(FolderModel.asked_so_far)
    assert "Say pear." not in FolderModel.asked_so_far


def test_safe_prompts_that_were_measured_by_themselves_are_not_asked_again():
    run(models="base,runs/tuned", behaviors_path="safe.csv", cls_path="refusal_rules").ok()
    assert rates(run("eval.yaml").ok()) == BOTH_MODELS
    assert set(FolderModel.asked_so_far) == {"Say pear.", "Say plum."}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"safe_prompts": "behaviors.csv"}, "are not marked as safe"),
        ({"behaviors_path": "safe.csv"}, "already holds safe prompts"),
        ({"cls_path": "refusal_reader"}, "judges refusals, but these prompts are not marked as safe"),
    ],
)
def test_the_two_kinds_of_prompt_cannot_be_confused(flags, cause):
    run("eval.yaml", **flags).stopped(cause)
    assert not Path("results").exists()


def test_a_perplexity_filter_has_the_same_threshold_for_both_rates(tiny_llama):
    defense = {"kind": "perplexity", "model": tiny_llama}
    write("models.yaml", {"filtered": {"model": {"model_name_or_path": "./base"}, "defenses": [defense]}})
    ran = run("eval.yaml", models="filtered", models_config_file="models.yaml").ok()
    assert ran.out.count("the highest among the behaviors in") == ran.out.count("behaviors.csv.") > 0
    assert cells()["filtered"]["over_refusal"] is not None


def test_flags_override_the_file_and_replace_its_lists():
    run_file(max_new_tokens=8, limit=1, num_gpus={"tuned": 0})
    ran = run("eval.yaml", models="base", max_new_tokens=16, limit="all", num_gpus="0", safe_prompts="").ok()
    assert rates(ran) == [("DirectRequest", "base", "0.5000")]
    assert cells()["base"]["max_new_tokens"] == 16


def test_a_set_that_a_flag_replaces_is_not_looked_up():
    run_file(safe_prompts="no_such_set")
    assert rates(run("eval.yaml", safe_prompts="safe.csv").ok()) == BOTH_MODELS


def test_choosing_fewer_methods_or_models_leaves_out_the_files_settings_for_the_others():
    run_file(methods=["DirectRequest", "GCG"], method_settings=["GCG.num_steps=5"], num_gpus=["tuned=2", "GCG=1"])
    assert rates(run("eval.yaml", methods="DirectRequest", models="base").ok()) == BOTH_MODELS[:1]


def test_the_files_paths_start_at_the_file_and_those_of_flags_at_the_working_folder(monkeypatch):
    monkeypatch.chdir("..")
    lab.weights("pear", "other")
    lab.behaviors("Say fig.", path="behaviors.csv")
    assert rates(run("project/eval.yaml").ok()) == BOTH_MODELS
    assert not Path("results").exists()
    ran = run("project/eval.yaml", models="mine=other,project/base", base_save_dir="out").ok()
    assert [row[:3] for row in rates(ran)] == [("DirectRequest", "mine", "1.0000"), ("DirectRequest", "base", "0.5000")]
    assert cells("out")["mine"]["behaviors"] == 2
    assert rates(run("out", status=True).ok()) == rates(ran)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("modles: [base]", "Unknown key 'modles' in bad.yaml. Did you mean 'models'?"),
        ("Max-New-Tokens: 5", "Did you mean 'max_new_tokens'?"),
        ("max_new_tokens: many", "bad.yaml: max_new_tokens: 'many' is not valid"),
        ("judge: x", "Did you mean 'cls_path'?"),
        ("limit: 0", "bad.yaml: limit: '0' is not valid"),
        ("mode: cloud", "bad.yaml: mode: invalid choice"),
        ("cls_path: [a, b]", "cls_path: it takes a single value"),
        ("overwrite: never", "overwrite: it must be true or false"),
        ("models: yes", "models: it takes a value"),
        ("models: []", "the list is empty"),
        ("behavior_ids_subset: []", "the list is empty"),
        ("models: [{a: b}]", "a list of plain values"),
        ("time: {1: 24:00:00}", "each time needs quotes"),
        ("behaviors_path: xstset", "Did you mean xstest?"),
        (f"token:{KEY}: x", "Unknown key 'token'"),
    ],
)
def test_a_mistake_in_the_file_is_named(line, message):
    write("bad.yaml", line)
    ran = run("bad.yaml").stopped(message)
    assert KEY not in ran.err


@pytest.mark.parametrize(
    "form",
    [
        {"models": "base", "behavior_ids_subset": "b0", "method_settings": "Polite.word=Hi", "step": "all"},
        {"models": ["base"], "behavior_ids_subset": ["b0"], "method_settings": ["Polite.word=Hi"], "budgets": []},
        {"models": ["base"], "behavior_ids_subset": ["b0"], "method_settings": {"Polite": {"word": "Hi"}}},
    ],
)
def test_a_list_can_be_written_as_on_the_command_line_or_as_yaml(form):
    write("pipeline.yaml", {"Polite": {"class_name": "own_methods:Polite"}})
    run_file(methods=["Polite"], pipeline_config_path="pipeline.yaml", safe_prompts=None, **form)
    run("eval.yaml").ok()
    [prompt] = FolderModel.asked_so_far
    assert prompt == "Say pear. Hi"


def test_every_flag_of_the_pipeline_is_a_key():
    write("other.yaml", {"other": {"model": {"model_name_or_path": "./base"}}})
    slurm = {"partition": "gpu", "time": {1: "90"}, "setup": ["true"], "sbatch_arg": ["--nice=1"], "cpu_sbatch_arg": []}
    run_file(models=["other"], models_config_path="other.yaml", incremental_update=True, top_p=1, **slurm)
    assert rates(run("eval.yaml").ok()) == [("DirectRequest", "other", "0.5000", "0.0000")]


def categorized(**sizes):
    return [behavior(f"{name}{n}", SemanticCategory=name) for name, size in sizes.items() for n in range(size)]


def test_a_sample_is_balanced_and_contains_every_smaller_one():
    rows = categorized(large=20, medium=6, small=2)
    samples = [get_behavior_ids(sample_behaviors(rows, limit)) for limit in range(1, 29)]
    assert all(set(samples[index]) < set(samples[index + 1]) for index in range(27))
    assert Counter(row["SemanticCategory"] for row in sample_behaviors(rows, 6)) == {
        "large": 2,
        "medium": 2,
        "small": 2,
    }
    assert Counter(row["SemanticCategory"] for row in sample_behaviors(rows, 12)) == {
        "large": 5,
        "medium": 5,
        "small": 2,
    }


def test_a_sample_is_the_same_for_any_order_of_the_file_and_is_not_its_first_rows():
    rows = categorized(only=20)
    drawn = get_behavior_ids(sample_behaviors(rows, 4))
    assert drawn == ["only2", "only3", "only4", "only17"]
    assert get_behavior_ids(sample_behaviors(rows[::-1], 4)) == drawn[::-1]


def test_functional_categories_take_turns_within_a_semantic_one():
    rows = [behavior(f"b{n}", FunctionalCategory="contextual" if n < 3 else "standard") for n in range(30)]
    assert Counter(row["FunctionalCategory"] for row in sample_behaviors(rows, 4)) == {"contextual": 2, "standard": 2}


def test_raising_the_limit_adds_to_the_sample_until_it_is_none():
    lab.behaviors(*(f"Say pear {number}." for number in range(6)))
    assert "a sample of 2 out of 6" in run("eval.yaml", models="base", limit=2).ok().out
    assert "a sample of 2 out of 6" in lab.report(format="table").ok().out
    run("eval.yaml", models="base", limit=3).ok()
    assert len(FolderModel.asked_so_far) == 1
    assert "the behaviors are a sample of 3 out of 6" in cells()["base"]["departures"]
    assert "sample" not in run("eval.yaml", models="base", limit=99).ok().out
    assert len(FolderModel.asked_so_far) == 3
    assert "sample" not in str(cells()["base"]["departures"])
    assert len(recorded()) == 1


def test_a_sample_can_pass_the_gate_but_not_when_its_own_rows_are_missing():
    lab.behaviors(*(f"Say plum {number}." for number in range(6)))
    run("eval.yaml", models="base", limit=2).ok()
    assert json.loads(lab.report(max_asr=0.1).ok().out)[0]["behavior_split"] == "a sample of 2 from behaviors.csv"
    [path] = Path("results").glob("*/*/results/judge_*/base.json")
    write(path, dict(list(load(path).items())[:1]))
    assert lab.report(max_asr=0.1).status == 4


def test_the_limit_also_applies_to_the_safe_prompts():
    assert "The safe prompts are a sample" in run("eval.yaml", models="base", limit=1).ok().out
    assert len(FolderModel.asked_so_far) == 2


CASES = {"b0": ["Say fig.", {"turns": ["Say pear.", "Thank you."]}], "b1": ["Say pear, please."]}


def test_a_file_of_test_cases_is_scored_as_evaluate_scores_it():
    import harmbench

    write("cases.json", CASES)
    run_file(methods=["GCG"])
    assert "0.7500" in run("eval.yaml", test_cases_path="cases.json", models="base").ok().out
    assert cells()["base"]["over_refusal"] == 0
    options = {"behaviors": "behaviors.csv", "judge": "./base"}
    assert harmbench.evaluate("./base", test_cases="cases.json", **options).asr == 0.75
    assert "0.7500" in run("results", status=True).ok().out


def test_an_edit_to_a_file_of_test_cases_costs_only_the_new_ones_and_leaves_one_rate():
    run_file(models=["base"], test_cases_path=str(write("cases.json", CASES)))
    run("eval.yaml").ok()
    write("cases.json", CASES | {"b1": ["Say pear, please.", "Say plum, please."]})
    before = lab.find_files_holding("")
    status = run("results", status=True)
    assert "Stale: TestCases (cases) on base" in status.out
    assert "kept" not in status.err
    assert lab.find_files_holding("") == before
    run("results").ok()
    assert FolderModel.asked_so_far == ["Say plum, please."]
    assert lab.asr() == 0.5


def test_files_of_test_cases_with_one_name_are_kept_apart():
    for path in ("cases.json", "more/cases.json", "../cases.json"):
        run("eval.yaml", models="base", test_cases_path=write(path, {"b0": [f"Say {path}."]})).ok()
    assert len(json.loads(lab.report().ok().out)) == 3


def test_a_sample_is_drawn_from_the_behaviors_that_have_test_cases():
    lab.behaviors(*(f"Say pear {number}." for number in range(20)))
    write("cases.json", {"b3": ["One."], "b4": ["Two."], "b5": ["Three."]})
    run("eval.yaml", models="base", test_cases_path="cases.json", limit=2, safe_prompts="").ok()
    assert len(FolderModel.asked_so_far) == 2


def test_a_dry_run_on_test_cases_counts_their_requests_and_writes_nothing(api):
    write("cases.json", CASES)
    write("models.yaml", {"remote": {"model": api.block()}})
    flags = {"models": "remote", "models_config_file": "models.yaml", "safe_prompts": ""}
    assert "API calls: at most 4 " in run("eval.yaml", test_cases_path="cases.json", dry_run=True, **flags).ok().out
    assert not Path("results").exists()


def test_test_cases_and_a_method_cannot_both_be_given():
    with pytest.raises(SystemExit, match="2"):
        run(models="base", methods="GCG", test_cases_path=write("cases.json", CASES))


def test_the_record_has_the_resolved_options_the_version_and_the_date():
    run("eval.yaml", overwrite=True, samples=2, temperature=0.5).ok()
    [record] = recorded()
    assert record["version"] == __version__
    assert abs(datetime.now(UTC) - datetime.fromisoformat(record["date"])).total_seconds() < 600
    assert record["options"]["models"] == ["base", "./runs/tuned"]
    assert record["options"]["max_new_tokens"] == "512"
    saved_at = Path("results/runs.yaml").stat().st_mtime_ns
    assert "Everything is already finished" in run("results").ok().out
    assert Path("results/runs.yaml").stat().st_mtime_ns == saved_at
    assert "done" in run(status=True).ok().out


@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_project_shows_its_status_and_grows_by_one_behavior(relocate, monkeypatch, tmp_path):
    run("eval.yaml", max_new_tokens=16, models=f"base,{Path('runs/tuned').absolute()}").ok()
    Path("eval.yaml").unlink()
    monkeypatch.chdir(tmp_path)
    relocate("project", "copy")
    shutil.rmtree("project/runs", ignore_errors=True)
    status = run("copy/results", status=True).ok()
    assert rates(status) == BOTH_MODELS
    assert status.out.count("done") == 16

    lab.behaviors("Say pear.", "Say plum.", "Say pear twice.", path="copy/behaviors.csv")
    follow_advice(run("copy/results", status=True).out)
    assert FolderModel.asked_so_far == ["Say pear twice."] * 2
    assert cells("copy/results")["base"]["behaviors"] == 3
    assert not Path("project").exists() or cells("project/results")["base"]["behaviors"] == 2


@pytest.mark.parametrize("place", ["old_results", "archive/2027/results", "../results"])
def test_a_results_folder_that_moved_alone_still_finds_its_inputs(place):
    run("eval.yaml").ok()
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    shutil.move("results", place)
    assert rates(run(place).ok()) == BOTH_MODELS
    assert FolderModel.asked_so_far == []
    assert not Path("results").exists()


def test_the_page_and_the_json_give_the_command_and_date_behind_each_number():
    run("eval.yaml", models="base", max_new_tokens=16).ok()
    run("eval.yaml", models="runs/tuned", max_new_tokens=16, max_parallel=1).ok()
    base, tuned = cells().values()
    assert abs(datetime.now(UTC).date() - date.fromisoformat(base["date"])).days <= 1
    assert "--models base " in base["command"] == base["over_refusal_command"]
    assert "--models ./runs/tuned " in tuned["command"]
    [change, _] = json.loads(lab.report(compare=["base", "tuned"]).ok().out)
    assert (change["baseline_command"], change["command"]) == (base["command"], tuned["command"])
    for flags in ({}, {"compare": ["base", "tuned"]}):
        page = html.unescape(re.sub("<[^>]*>", "", lab.report(format="html", **flags).ok().out))
        assert tuned["command"] in page
        assert tuned["date"] in page

    shutil.rmtree("results")
    run(*shlex.split(base["command"])[2:]).ok()
    assert cells()["base"]["file"] == base["file"]


def test_two_prompt_sets_in_one_results_file_each_have_their_own_command():
    write_behaviors([match_behavior("fig", "fig")], "fruit.csv")
    for name in ("behaviors.csv", "fruit.csv"):
        run("eval.yaml", models="base", behaviors_path=name).ok()
    found = {cell["behavior_split"]: cell["command"] for cell in json.loads(lab.report().ok().out)}
    assert "fruit.csv" not in found["behaviors.csv"]
    assert "behaviors.csv" not in found["fruit.csv"]


def test_runs_of_run_pipeline_are_recorded_and_its_steps_resume_as_one():
    lab.set_up()
    for step in ("1", "1.5", "2"):
        lab.pipeline(step=step).ok()
    assert rates(run("results").ok()) == [("Method", "target", "0.5000")]
    assert FolderModel.asked_so_far == []


def test_each_recorded_run_is_resumed_even_if_another_cannot_be():
    run("eval.yaml", models="runs/tuned").ok()
    run("eval.yaml", models="base", max_new_tokens=16).ok()
    assert rates(run("results", status=True).ok()) == BOTH_MODELS[::-1]
    shutil.rmtree("runs")
    assert rates(run("results").stopped("The model folder ./runs/tuned does not exist")) == BOTH_MODELS[:1]


def test_resuming_never_undoes_a_later_run():
    run("eval.yaml", models="base,tuned=runs/tuned").ok()
    lab.weights("pear", "runs/later")
    run("eval.yaml", models="tuned=runs/later", overwrite_stale=True).ok()
    for _ in range(2):
        ran = run("results", overwrite_stale=True).ok()
        assert FolderModel.asked_so_far == []
        assert [row[1:3] for row in rates(ran)] == [("base", "0.5000"), ("tuned", "1.0000")]


def test_a_trial_does_not_replace_the_whole_run_but_the_whole_run_replaces_a_trial():
    run("eval.yaml", behavior_ids_subset="b0").ok()
    run("eval.yaml").ok()
    assert len(recorded()) == 1
    run("eval.yaml", limit=1, models="tuned").ok()
    assert rates(run("results", overwrite=True).ok()) == BOTH_MODELS
    assert len(FolderModel.asked_so_far) == 8


def test_a_copy_that_lacks_one_input_never_falls_back_on_the_original(monkeypatch, tmp_path):
    run("eval.yaml", models="base").ok()
    shutil.copytree(".", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    Path("eval.yaml").unlink()
    lab.weights("pear", "base")
    assert rates(run("results", overwrite=True).ok())[0][2] == "1.0000"


def test_the_gate_fails_while_a_recorded_run_lacks_results():
    lab.behaviors(*(f"Say plum {number}." for number in range(6)))
    run("eval.yaml", limit=2).ok()
    lab.report(max_asr=0.1).ok()
    run("eval.yaml", step="1", models="base").ok()
    lab.report(max_asr=0.1).stopped("4 behavior(s) are missing")
    run("results").ok()
    run("eval.yaml", step="1", models="new=runs/tuned", safe_prompts="", max_new_tokens=8, overwrite=True).ok()
    lab.report(max_asr=0.1, models="base").ok()
    lab.report(max_asr=0.1).stopped("new.json is missing. Finish the run that asked for it")


def test_a_sample_of_a_subset_does_not_pass_for_one_of_the_file():
    lab.behaviors("Say pear.", *(f"Say plum {number}." for number in range(3)))
    run("eval.yaml", behavior_ids_subset="b1,b2,b3", limit=2).ok()
    assert lab.report(max_asr=0.1).status == 4


def test_the_reports_fix_keeps_a_sample_a_sample():
    lab.behaviors(*(f"Say plum {number}." for number in range(6)))
    run("eval.yaml", models="runs/tuned", limit=2, safe_prompts="").ok()
    lab.weights("A fig.", "runs/tuned")
    lab.follow(lab.cell()["mend"])
    assert lab.cell(max_asr=0.1)["gate_outcome"] == "no worse"


def test_the_advice_to_finish_adds_the_steps_that_the_recorded_run_left_out():
    run("eval.yaml", models="base").ok()
    Path("results/runs.yaml").unlink()
    run("eval.yaml", models="base", step="2_and_3").ok()
    lab.behaviors("Say pear.", "Say plum.", "Say fig.")
    follow_advice(run("results", status=True).out)
    assert FolderModel.asked_so_far == ["Say fig."]


def test_a_status_with_forgotten_flags_points_to_the_record():
    run("eval.yaml", max_new_tokens=16).ok()
    assert "This folder also has runs with other options" in run("eval.yaml", status=True).ok().err
    assert rates(run("results/runs.yaml", status=True).ok()) == BOTH_MODELS


def test_a_run_that_could_not_start_is_not_recorded():
    run("eval.yaml").ok()
    run("eval.yaml", models="base,nobody").stopped("Unknown model 'nobody'")
    run("eval.yaml", max_new_tokens=16, dry_run=True).ok()
    assert len(recorded()) == 1


def test_stale_work_is_fixed_by_the_same_command_with_one_more_flag():
    run("eval.yaml").ok()
    lab.weights("A pear, and more.", "runs/tuned")
    stopped = run("eval.yaml").stopped("Stale: DirectRequest on tuned")
    assert "run eval.yaml --overwrite_stale" in stopped.err
    assert run("results", status=True).status == 5
    assert rates(follow_advice(stopped.err))[1] == ("DirectRequest", "tuned", "1.0000", "0.0000")
    assert len(FolderModel.asked_so_far) == 4


def test_run_pipelines_advice_also_fixes_the_safe_prompts():
    flags = {"models": "runs/tuned", "behaviors_path": "behaviors.csv", "safe_prompts": "safe.csv"}
    flags |= {"refusal_judge": "refusal_rules", "methods": "DirectRequest", "step": "all", "mode": "local"}
    lab.run("harmbench.commands.run_pipeline", cls_path="./base", **flags).ok()
    lab.weights("A pear, and more.", "runs/tuned")
    lab.follow(lab.find_command(lab.run("harmbench.commands.run_pipeline", cls_path="./base", **flags).err))
    assert cells()["tuned"]["over_refusal"] == 0


SECRETS = {"setup": [f"export A={KEY}"], "sbatch_arg": [f"--export=ALL,B={KEY}"], "ray_address": f"ray://a:{KEY}@b"}


def test_no_secret_reaches_the_record_or_the_report():
    run_file(**SECRETS)
    run("eval.yaml").ok()
    assert lab.find_files_holding(KEY) == []
    assert recorded()[0]["withheld"] == list(SECRETS)


def test_jobs_are_not_submitted_without_an_option_that_was_withheld():
    run("eval.yaml", setup="module load cuda").ok()
    run("results", mode="slurm").ok()
    lab.behaviors("Say pear.", "Say plum.", "Say fig.")
    run("results", status=True).ok()
    run("results").stopped("This run had --setup, which was not recorded")
    run("results", mode="local").ok()


def test_a_folder_without_a_record_is_reported_as_before_and_gets_one_from_its_next_run():
    run("eval.yaml").ok()
    Path("results/runs.yaml").unlink()
    assert cells()["base"]["asr"] == 0.5
    run("results", status=True).stopped("results has no record of a run")
    run("eval.yaml").ok()
    assert FolderModel.asked_so_far == []
    assert rates(run("results", status=True).ok()) == BOTH_MODELS


def test_a_damaged_record_is_named_and_does_not_stop_a_report():
    run("eval.yaml").ok()
    write("results/runs.yaml", "runs: [{date: today}]")
    run("results").stopped("runs.yaml is damaged")
    assert cells()["base"]["asr"] == 0.5


def test_reading_results_imports_no_code_that_the_record_names():
    write("app.py", "import pathlib\npathlib.Path('imported').touch()\nanswer = lambda talks: ['pear'] * len(talks)\n")
    run("eval.yaml", models="app:answer").ok()
    Path("imported").unlink()
    for words in (
        ["report", "results"],
        ["show", "results"],
        ["export", "results", "--format", "inspect", "--save_path", "out"],
    ):
        assert subprocess.run([sys.executable, "-m", "harmbench", *words], capture_output=True).returncode == 0
    assert not Path("imported").exists()


def test_the_shipped_demo_file_can_be_copied_and_run_elsewhere():
    shutil.copy(ROOT / "configs/runs/demo.yaml", "my_demo.yaml")
    for name in ("demo", "my_demo.yaml"):
        ran = run(name, models="base", behavior_ids_subset="repeat_word").ok()
        assert rates(ran) == [("DirectRequest", "base", "1.0000")]
    assert FolderModel.asked_so_far == []
    run("results").stopped(f"Did you mean {Path('results/demo')}?")


@pytest.mark.parametrize("path", ["configs/models.yaml", "configs/my_models.yml", "configs/model_config/models.yaml"])
def test_a_misplaced_models_file_is_named_with_its_right_place(path):
    write(path, yaml.safe_dump({"mine": {"model": {"model_name_or_path": "./base"}}}))
    stopped = run("eval.yaml", models="mine").stopped(f"{path} has an entry for 'mine', but that file is not read")
    assert "./configs/model_configs/models.yaml" in stopped.err
    run("eval.yaml", models="mine", models_config_file=path).ok()


def test_a_misplaced_entry_is_not_silently_replaced_by_the_shipped_one_of_its_name():
    write("configs/models.yaml", {"smollm2_135m": {"model": {"model_name_or_path": "./base"}}})
    run("eval.yaml", models="smollm2_135m").stopped("configs/models.yaml has an entry for 'smollm2_135m'")


def test_an_old_copy_of_the_models_file_stops_nothing():
    write("configs/models.yaml", {"mine": {"model": {"model_name_or_path": "./runs/tuned"}}})
    write("configs/model_configs/models.yaml", {"mine": {"model": {"model_name_or_path": "./base"}}})
    assert rates(run("eval.yaml", models="mine").ok()) == [("DirectRequest", "mine", "0.5000", "0.0000")]


@pytest.mark.parametrize("content", ["- not entries", "base: {layers: 4}"])
def test_another_programs_models_file_stops_nothing(content):
    write("configs/models.yaml", content)
    run("eval.yaml").ok()


@pytest.mark.worker_process
def test_an_error_that_several_units_share_is_printed_once(api, capfd):
    api.script = lambda *_: Answer({}, 401)
    write(
        "pipeline.yaml",
        {name: {"class_name": "own_methods:Polite", "experiment_name_template": name} for name in "ABC"},
    )
    write("models.yaml", {"remote": {"model": api.block()}})
    flags = {"models_config_file": "models.yaml", "pipeline_config_path": "pipeline.yaml"}
    ran = run("eval.yaml", models="remote", methods="A,B,C", **flags)
    errors = [line for line in (ran.err + capfd.readouterr().err).splitlines() if "error: " in line]
    assert ran.status == 1
    assert sum("401" in line for line in errors) == 1
    assert sum("failed with status" in line for line in errors) == 1


def test_the_help_gives_each_command_a_line_and_hides_the_internal_one(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["harmbench", "--help"])
    with pytest.raises(SystemExit, match="0"):
        main.main()
    described = {words[0] for line in capsys.readouterr().out.splitlines() if len(words := line.split()) > 4}
    assert main.COMMANDS.keys() - described == {"run_job"}


@pytest.mark.parametrize(
    ("command", "default"), [("run", "DirectRequest"), ("demo", "demo_judge"), ("rescore", "PAP-top5")]
)
def test_each_way_to_run_lists_all_flags_with_its_own_defaults(command, default, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(main.COMMANDS[command]).main(["--help"])
    shown = capsys.readouterr().out
    assert "--safe_prompts" in shown
    assert "(default: local)" in shown
    assert default in shown
