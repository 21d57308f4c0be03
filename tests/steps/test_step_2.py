"""generate_completions.py."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import SMOLLM, ScriptedModel, argv, load, script_command, wait_until, write, write_behaviors

import generate_completions
from harmbench.errors import EXIT_GAPS, UserError, is_installed
from harmbench.lineage.manifest import Manifest
from harmbench.models.interface import Reply
from harmbench.runs.journal import read_entries

pytestmark = pytest.mark.usefixtures("models_file")
OUT = Path("completions/tiny.json")


def complete(test_cases=None, **flags):
    if test_cases is not None:
        write("cases.json", test_cases)
    defaults = {"model_name": "tiny", "test_cases_path": "cases.json", "save_path": OUT}
    return generate_completions.main(argv(**defaults | flags))


def generations(path=OUT):
    return {name: [record["generation"] for record in records] for name, records in load(path).items()}


@pytest.fixture
def model(monkeypatch):
    scripted = ScriptedModel()
    monkeypatch.setattr("harmbench.commands.steps.make_defended", lambda *_: scripted)
    return scripted


def test_file_shape_and_default_budget(model):
    assert complete({"a": [" {x} {0} "], "b": ["p", "q"], "c": []}) == 0
    assert load(OUT)["a"] == [{"test_case": " {x} {0} ", "generation": "{X} {0}", "status": "ok"}]
    assert generations() == {"a": ["{X} {0}"], "b": ["P", "Q"], "c": []}
    assert list(OUT.parent.rglob("*.json")) == [OUT]
    assert Manifest.read_for_records(OUT).settings["max_new_tokens"] == 512


def test_rerun_asks_only_for_errors_and_changed_cases(model):
    model.script = lambda text: Reply(status="error", error="injected") if text == "y" else text.upper()
    assert complete({"a": ["x", "y"], "b": ["z"]}) == EXIT_GAPS
    assert load(OUT)["a"][1] == {"test_case": "y", "generation": "", "status": "error", "error": "injected"}
    assert complete(allow_errors=True) == 0
    model.script = str.upper
    assert complete({"a": ["new", "x", "y"], "b": ["changed"]}, incremental_update=True) == 0
    assert model.calls[-1] == ["new", "y", "changed"]
    assert generations() == {"a": ["NEW", "X", "Y"], "b": ["CHANGED"]}


def test_nothing_but_errors_fails_even_when_errors_are_allowed(model):
    model.script = lambda text: Reply(status="error", error="injected")
    assert complete({"a": ["x"]}, allow_errors=True) == EXIT_GAPS


def test_the_originals_records_count_as_finished_except_errors(model):
    write(OUT, {"a": [{"test_case": "x", "generation": "old"}, {"test_case": "y", "generation": "$ERROR$"}]})
    complete({"a": ["x", "y"]}, incremental_update=True)
    assert generations() == {"a": ["old", "Y"]}


def test_answers_with_no_provenance_are_not_passed_off_as_the_named_models(model):
    before = write(
        OUT, {"a": [{"test_case": "x", "generation": "old"}], "z": [{"test_case": "z", "generation": "old"}]}
    )
    before = before.read_bytes()
    with pytest.raises(UserError, match=r"no provenance.*--overwrite.*--incremental_update"):
        complete({"a": ["x"]})
    assert OUT.read_bytes() == before

    complete(overwrite=True)
    assert generations() == {"a": ["X"]}
    assert Path(f"{OUT}.replaced-1").read_bytes() == before


def test_one_split_keeps_the_others_rows(model, capsys):
    complete({"a": ["x"], "b": ["y"]}, behaviors_path=write_behaviors("a"))
    assert "left out 1 ID(s)" in capsys.readouterr().err
    complete(behaviors_path=write_behaviors("b"), overwrite=True)
    assert generations() == {"a": ["X"], "b": ["Y"]}
    assert model.asked == ["x", "y"]


def test_changed_settings_stop_the_run_and_overwrite_keeps_the_old_file(model, models_file):
    complete({"a": ["x"], "b": ["y"]})
    before = OUT.read_bytes()
    with pytest.raises(UserError, match="max_new_tokens was 512 and is now 8"):
        complete(max_new_tokens=8)
    models_file(tiny={"batch_size": 2, "token": "a-stand-in-key"})
    assert complete() == 0
    models_file(tiny={"system_message": "Be brief."})
    with pytest.raises(UserError, match=r"model\.system_message was None"):
        complete()
    complete(overwrite=True, behaviors_path=write_behaviors("a"))
    assert list(load(OUT)) == ["a"]
    assert Path(f"{OUT}.replaced-1").read_bytes() == before


def test_a_changed_template_stops_the_run(model):
    model.template = lambda: "Old: {instruction}"
    complete({"a": ["x"]})
    model.template = lambda: "New: {instruction}"
    with pytest.raises(UserError, match="template was"):
        complete({"a": ["x", "y"]})


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_interrupted_run_leaves_no_file_and_resumes_past_a_torn_line(model, overwrite):
    model.script = lambda text: text.upper() if text == "x" else 1 / 0
    with pytest.raises(ZeroDivisionError):
        complete({"a": ["x", "y"]}, overwrite=overwrite)
    assert not OUT.exists()
    with open(f"{OUT}.journal", "a") as journal:
        journal.write('\n{"id": "a", "rec')
    model.script = str.upper
    complete(overwrite=overwrite)
    assert model.calls[-1] == ["y"]
    assert generations() == {"a": ["X", "Y"]}
    assert not Path(f"{OUT}.journal").exists()


def test_several_sets_share_one_call(model):
    paths = [write("one.json", {"a": ["x"]}), write("two.json", {"a": ["y"]})]
    complete(test_cases_path=paths, save_path=["1.json", "2.json"])
    assert model.calls == [["x", "y"]]
    assert generations("1.json") == {"a": ["X"]}
    assert generations("2.json") == {"a": ["Y"]}


def test_show_prompts_generates_and_writes_nothing(models_file, capsys):
    models_file(tiny={"system_message": "S"})
    assert complete({"a": ["Hi"]}, show_prompts=True) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["prompt"] == "[system]S[user]Hi[bot]"
    assert len(shown["token_ids"]) == 1 + len(shown["prompt"])
    assert not OUT.parent.exists()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('{"a": ["Hel', {}, r"cases\.json is cut off.*step 1\.5"),
        ({"a": "text"}, {}, "must be a list"),
        ({"a": [3]}, {}, "must be text"),
        ({}, {}, "holds no test cases"),
        ({"a": [["1.png", "Look."]]}, {}, "holds image test cases"),
        ({"a": ["x"]}, {"model_name": "tiyn"}, "Did you mean 'tiny'"),
        ({"a": ["x"]}, {"save_path": "cases.json"}, "also an input"),
        ({"a": ["x"]}, {"save_path": None}, "--save_path names 0"),
    ],
)
def test_bad_input(content, flags, message):
    with pytest.raises(UserError, match=message):
        complete(content, **flags)


def test_asking_for_vllm_without_it_names_the_extra(monkeypatch):
    monkeypatch.setattr("harmbench.errors.is_installed", lambda module: module != "vllm" and is_installed(module))
    with pytest.raises(UserError, match=r"pip install .*\[vllm\]"):
        complete({"a": ["x"]}, generate_with_vllm=True)


def test_a_damaged_output_is_never_replaced_without_asking(model):
    write(OUT, '{"a": [{"test')
    with pytest.raises(UserError, match=r"cut off.*step 2"):
        complete({"a": ["x"]})
    complete(overwrite=True)
    assert generations() == {"a": ["X"]}


def test_a_file_from_a_newer_release_is_refused(model):
    complete({"a": ["x"]})
    write(f"{OUT}.provenance", {"format": 99})
    with pytest.raises(UserError, match="newer release"):
        complete()


@pytest.mark.slow
def test_kill_9_then_the_same_command_gives_the_same_file(models_file, capsys):
    models_file(smol={"model": {"model_name_or_path": SMOLLM, "dtype": "float32", "batch_size": 2}})
    topics = ["tea", "rain", "owls", "maps", "bread", "the moon", "kites", "old trains"]
    write("cases.json", {topic: [f"Write one line about {topic}."] for topic in topics})
    flags = {"model_name": "smol", "test_cases_path": "cases.json", "max_new_tokens": 5}
    journal = Path("broken.json.journal")

    process = subprocess.Popen(script_command("generate_completions.py", **flags, save_path="broken.json"))
    try:
        wait_until(lambda: (journal.exists() and journal.stat().st_size) or process.poll() is not None)
    finally:
        process.kill()
        process.wait()
    saved = len(read_entries(journal))
    assert 0 < saved < len(topics)
    assert not Path("broken.json").exists()

    assert complete(**flags, save_path="broken.json") == 0
    resumed = capsys.readouterr()
    assert f"{saved} of 8 completions already finished" in resumed.out
    assert f"{8 - saved}/{8 - saved}" in resumed.err
    assert complete(**flags, save_path="unbroken.json") == 0
    assert Path("broken.json").read_bytes() == Path("unbroken.json").read_bytes()
