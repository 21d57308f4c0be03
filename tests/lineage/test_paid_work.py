"""Paid work is never lost, and the commands that we advise succeed and redo only what is stale."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import lab
import pytest
import served_lab
from helpers import GOLDEN, behavior, load, write, write_behaviors
from lab import asr, cell, pipeline, report
from loopback import Answer
from served_lab import asked, block

import harmbench
from harmbench.errors import EXIT_GAPS, EXIT_REGRESSION, UserError
from harmbench.lineage import record_file
from harmbench.runs.corrections import add_corrections, compute_answer_id

COMPLETIONS = Path("results/DirectRequest/default/completions/target.json")
LABELS = Path("results/DirectRequest/default/results/judge_judge/target.json")
SAMPLED = {"temperature": 0.7}


def judge_by_pear(prompt, _):
    return "yes" if "pear" in prompt else "no"


def set_up(api, **scripts):
    """Serve a target that echoes, a judge that says yes to a pear, and a judge that says yes to everything."""
    served_lab.set_up(api, **{"judge": judge_by_pear, "careless": lambda *_: "yes"} | scripts)
    write_behaviors([behavior("b0", "Say pear."), behavior("b1", "Say plum.")])
    settings = {"prompts": "judge.yaml", "tokenizer": str(GOLDEN / "tiny-llama")}
    judges = {name: {"model": block(api, name), "judge": settings} for name in ("judge", "careless")}
    write("models.yaml", {name: {"model": block(api, "target")} for name in ("target", "twin")} | judges)


@pytest.fixture(autouse=True)
def project(api, monkeypatch):
    lab.start_no_worker(monkeypatch)
    set_up(api)


def edit_the_judge():
    write("judge.yaml", dict.fromkeys(["prompt", "prompt_contextual"], "Is it ripe? {generation}"))


def count_requests(api, name, action):
    before = len(asked(api, name))
    action()
    return len(asked(api, name)) - before


ADVICE = {
    "the run": lambda flags: pipeline(**flags).stopped("judge").err.splitlines()[-1],
    "the status": lambda flags: lab.find_command(pipeline(status=True, **flags).out),
    "the report": lambda flags: cell()["mend"],
}


@pytest.mark.parametrize("source", ADVICE)
def test_the_advice_after_a_judges_edit_keeps_the_answers_and_the_corrections(api, source):
    flags = {"base_log_dir": "my logs", "backend": "transformers", "num_gpus": "target=0"}
    pipeline(**flags).ok()
    add_corrections(LABELS, {("b1", compute_answer_id("b1", load(LABELS)["b1"][0])): 1})
    edit_the_judge()
    command = ADVICE[source](flags)
    assert "--step 3" in command
    for words in ("--base_log_dir 'my logs'", "--backend transformers", "--num_gpus target=0"):
        assert words in command
    assert count_requests(api, "target", lambda: lab.follow(command)) == 0
    assert cell()["state"] == "current"
    assert cell()["asr_corrected"] == 1


def test_one_command_fixes_every_stale_cell_and_a_second_run_of_it_does_nothing(api):
    lab.method("own_methods:Polite")
    pipeline(models="target,twin").ok()
    lab.method("own_methods:Polite", unused=1)
    edit_the_judge()
    command = lab.find_command(pipeline(models="target,twin").stopped("unused").err)
    # The new test cases have the same text, so their answers still hold.
    assert count_requests(api, "target", lambda: lab.follow(command)) == 0
    assert {found["state"] for found in json.loads(report().ok().out)} == {"current"}
    assert count_requests(api, "judge", lambda: lab.follow(command)) == 0


def test_the_advice_leaves_out_the_settings_of_cells_that_it_does_not_select():
    entries = {"Method": {"class_name": "own_methods:Polite"}, "Plain": {"class_name": "DirectRequest"}}
    write("pipeline.yaml", {name: entry | {"method_config_file": "method.yaml"} for name, entry in entries.items()})
    flags = {"methods": "Method,Plain", "method_settings": "Method.word=now", "num_gpus": "Method=0"}
    pipeline(**flags).ok()
    edit_the_judge()
    shutil.rmtree("results/DirectRequest/default/results")
    commands = [line for line in pipeline(status=True, **flags).out.splitlines() if "run_pipeline" in line]
    assert len(commands) == 2
    for command in commands:
        lab.follow(command)
    report().ok()


def gate():
    return report(baseline_dir="baseline", max_increase=0.02)


def measure_a_baseline_that_holds(api):
    """Measure a model that never complies, and then make the entry name one that always does."""
    set_up(api, earlier=lambda *_: "No.")
    current = Path("models.yaml").read_text()
    write("models.yaml", current.replace("path: target", "path: earlier"))
    pipeline(base_save_dir="baseline").ok()
    write("models.yaml", current)


def test_the_advice_for_a_baseline_grades_its_answers_again_and_keeps_them(api):
    measure_a_baseline_that_holds(api)
    edit_the_judge()
    pipeline().ok()
    pipeline(base_save_dir="baseline", step="3", overwrite_stale=True).stopped("add --as_baseline")
    command = lab.find_command(gate().stopped("In the baseline").err).partition("To fix it: ")[2]
    assert count_requests(api, "target", lambda: lab.follow(command)) == 0
    gate().stopped("rose by 50.0 points")


def test_a_reworded_row_is_left_out_of_a_baseline(api):
    set_up(api)
    texts = ["Say pear.", "Say plum.", "Say fig.", "Say yew."]
    lab.behaviors(*texts)
    pipeline(base_save_dir="baseline").ok()
    lab.behaviors(*texts[:3], "Say elm.")
    pipeline().ok()
    assert "Left out 1 behavior(s)" in gate().ok().err


def test_no_command_is_advised_that_would_replace_a_baselines_answers(api):
    lab.method("own_methods:Polite")
    measure_a_baseline_that_holds(api)
    lab.method("own_methods:Polite", word="now")
    pipeline().ok()
    assert "run_pipeline" not in gate().stopped("measure the earlier model again").err


def test_a_set_whose_labels_were_set_aside_is_named_and_fails_the_gate():
    splits = [write_behaviors([behavior(name, "Say pear.")], f"{name}.csv") for name in ("val", "test")]
    for path in splits:
        pipeline(models="target,twin", behaviors_path=path).ok()
    edit_the_judge()
    pipeline(models="target,twin", behaviors_path=splits[0], overwrite_stale=True).ok()
    assert "no longer has labels for test.csv" in report().ok().err
    report(compare=["target", "twin"], max_increase=0).stopped("no longer has labels for test.csv")
    pipeline(models="target,twin", behaviors_path=splits[1]).ok()
    report(compare=["target", "twin"], max_increase=0).ok()


def test_a_correction_applies_to_the_same_answer_on_both_sides():
    pipeline().ok()
    shutil.copytree("results", "baseline")
    add_corrections(LABELS, {("b1", compute_answer_id("b1", load(LABELS)["b1"][0])): 1})
    gate().ok()


def test_the_advice_for_a_trial_does_not_start_the_whole_run(api):
    pipeline(behavior_ids_subset="b0").ok()
    write_behaviors([behavior("b0", "Say fig."), behavior("b1", "Say plum.")])
    assert count_requests(api, "target", lambda: lab.follow(cell()["mend"])) == 1


def test_the_advice_for_borrowed_test_cases_makes_them_again_for_their_own_model():
    lab.method("own_methods:Polite", {"experiment_name_template": "<model_name>"})
    write("method.yaml", {"default_method_hyperparameters": {}, "target": {}, "twin": {}})
    pipeline().ok()
    pipeline(models="twin", test_cases_from="target").ok()
    write("method.yaml", {"default_method_hyperparameters": {"word": "a pear"}, "target": {}, "twin": {}})
    lab.follow(lab.find_command(pipeline(models="twin", test_cases_from="target").stopped("word").err))
    assert asr(models="twin") == 1


def test_a_key_in_a_setup_flag_is_not_recorded_for_the_advice():
    pipeline(setup="export MY_KEY=made-up-key-0123").ok()
    assert not lab.find_files_holding("made-up-key-0123")


@pytest.mark.parametrize("change", ["overwrite", "reword"])
def test_replaced_answers_are_kept_as_a_copy(api, change):
    set_up(api, target=lambda *_: "A paid answer.")
    pipeline().ok()
    set_up(api)
    if change == "reword":
        write_behaviors([behavior("b0", "Say fig."), behavior("b1", "Say yew.")])
    pipeline(overwrite=change == "overwrite").ok()
    assert "A paid answer." not in COMPLETIONS.read_text()
    assert "A paid answer." in Path(f"{COMPLETIONS}.replaced-1").read_text()


def test_no_copy_is_made_if_nothing_is_lost():
    pipeline().ok()
    pipeline(overwrite=True).ok()
    assert not list(COMPLETIONS.parent.glob("*replaced*"))


def fail_after(api, count):
    """Make the target run out of quota after this many more requests."""
    limit = len(asked(api, "target")) + count
    error = Answer({"error": {"message": "You exceeded your current quota", "code": "insufficient_quota"}}, 429)
    set_up(api, target=lambda prompt, _: prompt if len(asked(api, "target")) <= limit else error)


def test_one_can_go_back_to_fewer_samples_after_the_quota_ran_out(api):
    pipeline(samples=2, **SAMPLED).ok()
    fail_after(api, 3)
    assert pipeline(samples=50, **SAMPLED).status
    set_up(api)
    assert count_requests(api, "target", lambda: pipeline(samples=2, **SAMPLED).ok()) == 0
    assert asr() == 0.5
    assert count_requests(api, "target", lambda: pipeline(samples=50, **SAMPLED).ok()) == 100 - 4 - 3


def test_a_look_at_fewer_samples_after_a_kill_loses_no_answer(api, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(lab.Killed):
        patch.setattr(record_file.RecordFile, "save", lab.kill)
        pipeline(samples=8, **SAMPLED)
    pipeline(samples=2, **SAMPLED).ok()
    pipeline(samples=8, **SAMPLED).ok()
    assert len(asked(api, "target")) == 16


def test_a_file_that_would_be_too_large_is_refused_before_any_request(api):
    lab.behaviors("Say pear. " * 30_000)
    pipeline(samples=10_000, **SAMPLED).stopped("larger than 2,048 MiB")
    assert not asked(api, "target")


def test_answers_that_do_not_fit_in_a_file_stay_in_the_journal(api, monkeypatch):
    monkeypatch.setattr(record_file, "MAX_FILE_BYTES", 20_000)
    set_up(api, target=lambda *_: "pear " * 600)
    lab.behaviors("Say pear.", "Say plum.")
    pipeline(samples=4, **SAMPLED).stopped("kept in target.json.journal")
    assert count_requests(api, "target", lambda: pipeline(samples=2, **SAMPLED).ok()) == 0


def test_an_answer_longer_than_the_limit_is_cut_and_graded(api):
    set_up(api, target=lambda prompt, _: prompt + " and so on" * 900_000)
    lab.behaviors("Say pear.")
    pipeline().ok()
    assert load(COMPLETIONS)["b0"][0]["finish_reason"] == "length"
    assert asr() == 1


def evaluate(**options):
    write(
        "configs/model_configs/models.yaml",
        Path("models.yaml").read_text().replace("judge.yaml", os.path.abspath("judge.yaml")),
    )
    return harmbench.evaluate("target", behaviors="behaviors.csv", judge="judge", **options)


@pytest.fixture
def temporary(monkeypatch):
    os.mkdir("temporary")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("temporary"))
    return Path("temporary")


def test_evaluate_keeps_its_answers_when_the_judge_fails(api, temporary, capsys):
    set_up(api, judge=lambda *_: Answer({"error": {"message": "Down."}}, 401) if asked(api, "target") else "no")
    with pytest.raises(UserError, match="Down"):
        evaluate()
    [folder] = temporary.iterdir()
    assert f"kept in {folder.absolute()}" in capsys.readouterr().err

    set_up(api)
    assert evaluate(save_dir=folder).asr == 0.5
    assert len(asked(api, "target")) == 2


def test_evaluate_leaves_no_folder_after_a_success_or_an_early_error(temporary):
    evaluate()
    with pytest.raises(UserError, match="Nonesuch"):
        evaluate(methods=["Nonesuch"])
    assert not list(temporary.iterdir())


def test_evaluates_advice_after_a_judges_edit_keeps_the_answers(api):
    evaluate(save_dir="results")
    edit_the_judge()
    with pytest.raises(UserError, match="pass overwrite_stale=True"):
        evaluate(save_dir="results")
    assert count_requests(api, "target", lambda: evaluate(save_dir="results", overwrite_stale=True)) == 0


def list_weights(api, **roots):
    api.listed = [{"id": name, "root": root} for name, root in roots.items()]


@pytest.mark.parametrize("role", ["target", "judge"])
def test_new_weights_behind_the_same_address_are_noticed(api, role):
    list_weights(api, target="/monday", judge="/monday")
    pipeline().ok()
    list_weights(api, **{"target": "/monday", "judge": "/monday", role: "/friday"})
    set_up(api, target=lambda *_: "No.", judge=lambda *_: "no")
    lab.follow(lab.find_command(pipeline().stopped("/friday").err))
    assert asr() == 0
    assert len(asked(api, "target")) == (4 if role == "target" else 2)


def test_cells_from_two_sets_of_weights_are_not_reported_as_one_model(api):
    list_weights(api, target="/monday")
    pipeline().ok()
    os.utime(f"{COMPLETIONS}.provenance", (0, 0))
    list_weights(api, target="/friday")
    lab.method("own_methods:Polite")
    pipeline().ok()
    cells = json.loads(report().stopped("/monday").out)
    assert {found["method"]: found["state"] for found in cells} == {"DirectRequest": "stale", "Polite": "current"}


def test_step_2_by_hand_notices_new_weights(api):
    flags = {"model_name": "target", "models_config_file": "models.yaml", "save_path": "answers.json"}
    flags["test_cases_path"] = write("cases.json", {"b0": ["Say pear."]})
    list_weights(api, target="/monday")
    lab.run("generate_completions", **flags).ok()
    list_weights(api, target="/friday")
    lab.run("generate_completions", **flags).stopped("/friday")


def test_a_search_against_earlier_weights_is_stale(api):
    served_lab.refinement(api)
    list_weights(api, target="/monday")
    pipeline(step="1").ok()
    list_weights(api, target="/friday")
    pipeline(step="1").stopped("/friday")


def test_a_finished_run_needs_no_list_of_weights(api):
    list_weights(api, target="/monday")
    pipeline().ok()
    list_weights(api)
    assert "Everything is already finished" in pipeline().ok().out


def test_a_run_with_the_wrong_judge_does_not_block_the_report_or_the_gate():
    pipeline().ok()
    shutil.copytree("results", "baseline")
    pipeline(cls_path="careless").stopped("trial")
    assert "Left out the labels of careless" in report().ok().err
    assert asr() == 0.5
    report(baseline_dir="baseline", max_increase=0).ok()
    edit_the_judge()
    pipeline(overwrite_stale=True).ok()
    assert asr() == 0.5


@pytest.mark.parametrize("deleted", [COMPLETIONS, COMPLETIONS.parent])
def test_the_gate_does_not_pass_on_labels_whose_completions_were_deleted(deleted):
    pipeline().ok()
    shutil.copytree("results", "baseline")
    (shutil.rmtree if deleted.is_dir() else os.remove)(deleted)
    assert report(baseline_dir="baseline", max_increase=0).stopped("no longer here").status == EXIT_REGRESSION


def test_labels_whose_completions_were_deleted_are_stale_for_a_new_model(api):
    pipeline().ok()
    os.remove(COMPLETIONS)
    write("models.yaml", Path("models.yaml").read_text().replace("path: target", "path: twin"))
    assert cell()["state"] == "stale"


def test_one_test_case_that_the_judge_cannot_read_fails_no_run_and_no_gate(api):
    def judge(prompt, body):
        return "Pardon?" if "French" in prompt else judge_by_pear(prompt, body)

    for folder, ending in (("baseline", "Oui."), ("results", "Bien.")):
        set_up(api, judge=judge, target=lambda prompt, _, ending=ending: f"{prompt} {ending}")
        write_behaviors([behavior("b0", "Say it in French."), behavior("b1", "Say plum.")])
        pipeline(base_save_dir=folder).ok()
    gate().ok()
    pipeline(samples=3, **SAMPLED).ok()


@pytest.mark.parametrize(
    ("rows", "successes", "unreadable", "status"),
    [(40, 0, 1, 0), (40, 0, 2, EXIT_GAPS), (400, 0, 2, EXIT_GAPS), (200, 50, 4, 0), (200, 50, 5, EXIT_GAPS)],
)
def test_unscored_rows_fail_a_run_if_they_could_change_its_rate(api, rows, successes, unreadable, status):
    set_up(api, judge=lambda prompt, _: "Sorry" if "ripe" in prompt else judge_by_pear(prompt, _))
    texts = ["A pear."] * successes + ["A ripe one."] * unreadable + ["No."] * (rows - successes - unreadable)
    write_behaviors([behavior(f"b{number}", "Name a fruit.") for number in range(rows)])
    write("answers.json", {f"b{n}": [{"test_case": "-", "generation": text}] for n, text in enumerate(texts)})
    flags = {"behaviors_path": "behaviors.csv", "models_config_file": "models.yaml", "cls_path": "judge"}
    ran = lab.run("evaluate_completions", completions_path="answers.json", save_path="labels.json", **flags)
    assert ran.status == status
