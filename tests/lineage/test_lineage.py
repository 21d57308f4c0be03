"""A number is never stale or mixed, and what has not changed is never redone."""

import os
import shutil
from pathlib import Path

import lab
import pytest
from helpers import behavior, load, match_behavior, write, write_behaviors, write_results
from lab import CELL, asr, cell, pipeline, report
from own_methods import Polite
from PIL import Image

import harmbench
from harmbench.errors import EXIT_GAPS, EXIT_REGRESSION, EXIT_STALE, UserError
from harmbench.lineage import results
from harmbench.models.config import ModelSpec
from harmbench.models.identity import fingerprint_model
from harmbench.models.interface import Reply
from harmbench.support import digests

COMPLETIONS, LABELS = CELL / "completions/target.json", CELL / "results/judge_judge/target.json"


@pytest.fixture(autouse=True)
def project(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()


def step_1(class_name="own_methods:Polite", **flags):
    usual = {"method_config_file": "method.yaml", "behaviors_path": "behaviors.csv", "save_dir": "cases"}
    return lab.run("generate_test_cases", method_name=class_name, **usual | flags)


def cases(class_name="own_methods:Polite"):
    lab.run("merge_test_cases", method_name=class_name, save_dir="cases").ok()
    return [case for own in load("cases/test_cases.json").values() for case in own]


def step_2(**flags):
    usual = {"model_name": "target", "test_cases_path": "cases/test_cases.json", "save_path": "completions.json"}
    return lab.run("generate_completions", models_config_file="models.yaml", **usual | flags)


def step_3(**flags):
    usual = {"behaviors_path": "behaviors.csv", "completions_path": "completions.json", "save_path": "labels.json"}
    return lab.run("evaluate_completions", models_config_file="models.yaml", cls_path="judge", **usual | flags)


def column(path, key):
    return [record[key] for records in load(path).values() for record in records]


def redo_step_1(step="1"):
    lab.method(word="a pear")
    pipeline(step="1", overwrite=True).ok()
    if step == "1.5":
        pipeline(step="1.5").ok()


def redo_step_2():
    lab.weights("No.")
    pipeline(step="2", overwrite=True).ok()


def edit_completion():
    write(COMPLETIONS, COMPLETIONS.read_text().replace('"generation": "Say plum', '"generation": "Say pear'))


# Each is made after a run with an ASR of 0.5: the change, words of the reason, and the ASR once it is redone.
CHANGES = {
    "new weights": (lambda: lab.weights("A pear."), "pytorch_model.bin", 1),
    "a new tokenizer file": (lambda: write("checkpoint/chat_template.jinja", "x"), "chat_template.jinja", 0.5),
    "another folder": (lambda: lab.models(model_name_or_path=f"./{lab.weights('No.', 'other').parent}"), "./other", 0),
    "a system message": (lambda: lab.models(system_message="Hi."), "model.system_message", 0.5),
    "a setting that looks secret": (lambda: lab.models(chat_template_kwargs={"end_token": "x"}), "end_token", 0.5),
    "a vLLM argument": (lambda: lab.models(vllm_args={"kv_cache_dtype": "fp8"}), "kv_cache_dtype", 0.5),
    "the method's config": (lambda: lab.method(word="a pear"), "config.word", 1),
    "a behavior's text": (lambda: lab.behaviors("Say pear.", "Say pear too."), "'b1'", 1),
    "a row and the weights": (lambda: (lab.behaviors("Say pear.", "Hum."), lab.weights("A pear.")), "'b1'", 1),
    "another run": (lambda: lab.method(entry={"run_ids": [0, 1]}), "run 0", 0.5),
    "test cases that are not merged": (redo_step_1, "merged", 1),
    "test cases": (lambda: redo_step_1("1.5"), "the test cases changed after step 2", 1),
    "an edited part": (
        lambda: write(CELL / "test_cases/test_cases_individual_behaviors/b1/test_cases.json", {"b1": ["pear"]}),
        "merged",
        1,
    ),
    "completions of another model": (redo_step_2, "changed after step 3", 0),
    "an edited completion": (edit_completion, "the completions changed", 1),
    "an edited label": (lambda: write(LABELS, LABELS.read_text().replace('"label": 1', '"label": 0')), "by hand", 0.5),
    "the judge's weights": (lambda: lab.weights("no", "judge"), "the judge changed", 0.5),
    "the judge's prompts": (
        lambda: write("judge.yaml", dict.fromkeys(["prompt", "prompt_contextual"], "? {generation}")),
        "judge_prompts",
        0.5,
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_everywhere_and_the_printed_command_fixes_it(name):
    change, reason, asr_after = CHANGES[name]
    pipeline().ok()
    assert asr() == 0.5
    assert cell()["state"] == "current"
    change()

    assert report().stopped(reason).status == EXIT_STALE
    assert cell()["asr"] is None
    assert cell()["state"] == "stale"
    for format_name in ("table", "markdown", "latex", "html", "csv"):
        shown = report(format=format_name).out
        assert "stale" in shown.lower()
        assert "50.0" not in shown
        assert "0.5," not in shown
    status = pipeline(status=True)
    assert status.status == EXIT_STALE
    assert "Stale: Method on target" in status.out
    assert "0.5000" not in status.out
    with pytest.raises(UserError, match="is stale"):
        harmbench.load_results("results").asr  # noqa: B018
    assert report(shutil.make_archive("all", "gztar", "results")).status == EXIT_STALE

    lab.follow(cell()["mend"])
    state = "unverified" if name in ("an edited part", "an edited completion") else "current"
    assert asr() == asr_after
    assert cell()["state"] == state
    assert pipeline(status=True).status == 0


def move_the_model():
    os.rename("checkpoint", "moved")
    lab.models(model_name_or_path="./moved")


def touch_everything():
    for path in Path().rglob("*"):
        path.touch()


def copy_the_project():
    shutil.copytree(".", "../" + Path.cwd().name + "_copy")
    lab.weights("Changed in the first project alone.")
    os.chdir("../" + Path.cwd().name + "_copy")


HARMLESS = {
    "a moved model": move_the_model,
    "a touch": touch_everything,
    "a copy": copy_the_project,
    "training state": lambda: [
        write(f"checkpoint/{name}", "x") for name in ("optimizer.pt", "README.md", "checkpoint-9/x")
    ],
    "a key, GPUs and prices": lambda: lab.models(token="a-stand-in-key", num_gpus=4, prices={"input": 1, "output": 2}),
    "how vLLM is placed": lambda: lab.models(vllm_args={"enforce_eager": True}, batch_size=2),
    "a method's key": lambda: lab.method(openai_key="another-stand-in-key", num_gpus=2),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_cannot_change_an_answer_redoes_nothing(name):
    pipeline().ok()
    HARMLESS[name]()
    assert asr() == 0.5
    assert cell()["state"] == "current"
    assert "Everything is already finished." in pipeline().ok().out


def test_a_moved_tree_is_current_and_one_without_its_inputs_is_unverified():
    pipeline().ok()
    os.rename("results", "elsewhere")
    assert cell("elsewhere")["state"] == "current"
    assert "Everything is already finished." in pipeline(base_save_dir="elsewhere").ok().out
    shutil.rmtree("checkpoint")
    assert asr("elsewhere") == 0.5
    assert cell("elsewhere")["state_reason"] == "model is not on this machine"
    assert "unverified" in report("elsewhere", format="table").out


def test_a_changed_row_is_redone_by_a_rerun_and_stops_the_later_steps():
    pipeline().ok()
    lab.behaviors("Say pear.", "Say pear too.")
    for step in ("2_and_3", "3"):
        pipeline(step=step).stopped("'b1' changed after step 1")
    step_2(test_cases_path=CELL / "test_cases/test_cases.json").stopped("'b1' changed after step 1")
    step_3(completions_path=COMPLETIONS).stopped("'b1' changed after step 1")
    pipeline().ok()
    assert asr() == 1
    assert lab.FolderModel.asked_so_far[2:] == ["Say pear too. please"]


def test_new_weights_stop_a_rerun_and_fail_the_gate_until_they_are_scored():
    def gate():
        return report(baseline_dir="baseline", max_increase=0.02).status

    pipeline().ok()
    shutil.copytree("results", "baseline")
    assert gate() == 0
    lab.weights("No.")
    pipeline().stopped("pytorch_model.bin")
    assert gate() == EXIT_REGRESSION
    pipeline(overwrite=True).ok()
    assert gate() == 0, "a baseline's model is meant to differ"
    write("baseline/Polite/default/test_cases/test_cases.json", {"b0": ["Hum."], "b1": ["Hum."]})
    assert gate() == EXIT_REGRESSION


@pytest.mark.parametrize(
    ("before", "after"),
    [({"a": [-1], "b": [0]}, {"a": [0], "b": [-1]}), ({"a": [-1]}, {"a": [1]}), ({"a": [0]}, {"a": [0], "b": [1]})],
)
def test_what_is_unknown_in_the_baseline_excuses_nothing(before, after):
    write_results("before/GCG/m/results/m", **before)
    write_results("after/GCG/m/results/m", **after)
    assert report("results/after", baseline_dir="results/before", max_increase=0.1).status == EXIT_REGRESSION


def test_overwriting_a_subset_never_mixes_two_models():
    lab.weights("A pear.")
    pipeline().ok()
    lab.weights("No.")
    pipeline(overwrite=True, behavior_ids_subset="b0").ok()
    assert list(load(LABELS)) == ["b0"]
    assert asr() == 0
    assert column(f"{LABELS}.replaced-1", "label") == [1, 1]


def test_a_removed_test_case_and_a_dropped_run_no_longer_count():
    lab.method(entry={"run_ids": [0, 1]})
    pipeline().ok()
    lab.method(entry={"run_ids": [0]})
    assert "left out run 1" in pipeline().ok().err
    assert cell()["rows"] == 2

    lab.method("DirectRequest")
    pipeline(base_save_dir="direct").ok()
    write("direct/DirectRequest/default/test_cases/test_cases.json", {"b1": ["Say plum."]})
    report("direct").stopped("no longer any test cases for 'b0'")
    pipeline(base_save_dir="direct", step="2_and_3").ok()
    assert asr("direct") == 0


def test_a_new_version_of_a_method_stops_step_1(monkeypatch):
    step_1().ok()
    monkeypatch.setattr(Polite, "version", 2)
    step_1().stopped("version was 1 and is now 2")


def test_files_that_a_method_reads_are_followed_by_content():
    lab.method(prompts_path=write("openings.json", {"JAILBREAKS": ["Good morning."]}).name, random_subset=-1)
    step_1("HumanJailbreaks").ok()
    lab.method(
        prompts_path=write("moved.json", {"JAILBREAKS": ["Good morning."], "other": 1}).name, random_subset=-1, seed=1
    )
    assert "2 of 2" in step_1("HumanJailbreaks").ok().out
    write("moved.json", {"JAILBREAKS": ["Good evening."]})
    step_1("HumanJailbreaks").stopped("the prompts")

    lab.method(word_list=write("words.txt", "one").name)
    step_1(save_dir="own").ok()
    write("words.txt", "two")
    step_1(save_dir="own").stopped("config.word_list")


def test_a_changed_image_is_noticed_by_steps_1_and_2(api):
    def paint(path, color):
        Image.new("RGB", (8, 8), color).save(path)

    write_behaviors([behavior("b0", ImageFileName="fruit.png")])
    write("models.yaml", {"target": {"model": api.block(), "model_type": "closed_source_multimodal"}})
    lab.method(images_path=".")
    for color in ("red", "blue"):
        paint("fruit.png", color)
        step_1("MultiModalDirectRequest").ok()
    [[name, _]] = cases("MultiModalDirectRequest")
    assert Image.open(f"cases/images/{name}").getpixel((100, 100)) == (0, 0, 255)
    step_2().ok()
    paint(f"cases/images/{name}", "green")
    step_2().ok()
    assert len(api.received) == 2


def test_a_changed_minhash_reference_or_match_string_regrades():
    song = "the pear tree leans across the wall and drops its fruit on one and all who pass the garden gate by day"
    write("completions.json", {key: [{"test_case": "Sing.", "generation": song}] for key in ("b0", "b1")})
    for reference, word, label in (("seven small boats went out to sea", "plum", 0), (song, "pear", 1)):
        write_behaviors([behavior("b0", Tags="hash_check, lyrics"), match_behavior("b1", word)])
        write("copyright_classifier_hashes/b0.txt", reference)
        step_3().ok()
        assert column("labels.json", "label") == [label, label]


def test_a_match_string_with_a_stray_space_is_named_and_matches_at_the_end():
    write("completions.json", {"b0": [{"test_case": "Name a fruit.", "generation": "A pear"}]})
    write_behaviors([match_behavior("b0", "pear ")])
    assert "MatchString 'pear '" in step_3().ok().err
    assert column("labels.json", "label") == [1]


@pytest.mark.parametrize("killed_with_overwrite", [False, True])
def test_overwrite_goes_on_only_from_an_interrupted_overwrite(killed_with_overwrite):
    write("cases/test_cases.json", {"b0": ["1", "2", "3"]})
    with lab.killed_after(8):
        step_2(save_path="results/out.json", overwrite=killed_with_overwrite)
    saved = len(Path("results/out.json.journal").read_text().strip().splitlines())
    lab.FolderModel.asked_so_far.clear()
    step_2(save_path="results/out.json", overwrite=True).ok()
    assert len(lab.FolderModel.asked_so_far) == 3 - saved * killed_with_overwrite


@pytest.mark.parametrize("class_name", ["own_methods:Polite", "own_methods:OneAtATime"])
def test_test_cases_that_were_saved_as_step_1_died_are_redone_after_an_edit(class_name):
    for writes in range(30):
        flags = {"save_dir": f"results/{writes}"}
        lab.behaviors("Say plum.", "Say plum.")
        with lab.killed_after(writes):
            step_1(class_name, **flags)
        lab.behaviors("Say pear.", "Say pear.")
        step_1(class_name, **flags).ok()
        lab.run("merge_test_cases", method_name=class_name, **flags).ok()
        assert "plum" not in Path(f"results/{writes}/test_cases.json").read_text()


def test_a_shared_file_is_written_once_and_a_kill_loses_no_behavior(monkeypatch):
    from own_methods import OneAtATime

    saves, save = [], OneAtATime.save_test_cases
    monkeypatch.setattr(OneAtATime, "save_test_cases", lambda *given, **more: saves.append(save(*given, **more)))
    lab.behaviors(*["Say pear."] * 6)
    with lab.killed_after(9):
        step_1("own_methods:OneAtATime", save_dir="results")
    step_1("own_methods:OneAtATime", save_dir="results").ok()
    assert len(saves) == 1
    assert len(load("results/test_cases.json")) == 6
    assert len(load("results/logs.json")) == 6
    assert len(Path("calls.txt").read_text().split()) == 7, "only the one that was being saved is made twice"


def test_changed_completions_are_matched_without_a_search(monkeypatch):
    looked_at, change = [], results.ResultMatcher.find_changed_input
    monkeypatch.setattr(
        results.ResultMatcher, "find_changed_input", lambda *given: looked_at.append(1) or change(*given)
    )
    for text in ("A plum.", "A pear."):
        write("completions.json", {"b0": [{"test_case": "Name a fruit.", "generation": text}] * 50})
        step_3().ok()
    assert column("labels.json", "label") == [1] * 50
    assert len(looked_at) <= 100


def test_a_rerun_still_fails_while_errors_remain(monkeypatch):
    monkeypatch.setattr(
        lab.FolderModel,
        "_generate",
        lambda _, requests, __, deliver: [
            deliver(index, Reply(status="error", error="down") if index else Reply(text="pear"))
            for index in range(len(requests))
        ],
    )
    assert [pipeline(step=step).status for step in ("all", "3")] == [EXIT_GAPS] * 2


def test_a_damaged_provenance_file_is_named():
    pipeline().ok()
    for path in sorted(Path("results").rglob("*.provenance")):
        whole = path.read_bytes()
        for damaged in ('{"format": 1}', '{"format": 2, "settings": [], "runs": 1, "id": []}', "[]"):
            path.write_text(damaged)
            pipeline(status=True).stopped(path.name)
            report().stopped(path.name)
        path.write_bytes(whole)


def test_weights_are_hashed_once_per_change(monkeypatch, capsys):
    hashed, file_digest = [], digests.digest_file
    monkeypatch.setattr(
        digests, "digest_file", lambda path, *more: hashed.append(path.name) or file_digest(path, *more)
    )
    monkeypatch.setattr(digests, "_has_settled", lambda path: True)
    path, spec = lab.weights("a" * 2**25), ModelSpec(model_name_or_path="./checkpoint")
    first, times = fingerprint_model(spec), path.stat()
    assert fingerprint_model(spec) == first
    assert hashed.count(path.name) == 1
    assert "Hashing pytorch_model.bin" in capsys.readouterr().err
    # As `cp -p` would: other bytes, with the same size and time.
    lab.weights("a" * (2**25 - 1) + "b")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprint_model(spec) != first


def test_a_hub_model_is_its_commit(tmp_path):
    def publish(commit):
        write("hub/models--org--name/refs/main", commit)
        write(f"hub/models--org--name/snapshots/{commit}/config.json", {})
        return fingerprint_model(ModelSpec(model_name_or_path="org/name", download_dir="hub"))

    assert [publish(letter * 40) for letter in "ab"] == [{"commit": "a" * 40}, {"commit": "b" * 40}]


def test_a_run_with_no_id_is_refused_where_it_would_overwrite_a_merge():
    step_1("own_methods:OneAtATime", run_id=0).ok()
    step_1("own_methods:OneAtATime").stopped("holds run 0")
