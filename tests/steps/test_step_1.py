"""generate_test_cases.py and merge_test_cases.py."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import argv, behavior, load, run_script, script_command, write, write_behaviors

import generate_test_cases
import merge_test_cases
from harmbench.errors import UserError

POLITE, SHOUTING = "own_methods:Polite", "own_methods:Shouting"
PARTS = Path("out/test_cases_individual_behaviors")


@pytest.fixture(autouse=True)
def three_behaviors():
    write_behaviors("abc")


def step_1_flags(method, config, flags):
    config_file = config and write("method.yaml", {"default_method_hyperparameters": config})
    shared = {"method_name": method, "behaviors_path": "behaviors.csv", "save_dir": "out"}
    return shared | {"method_config_file": config_file} | flags


def generate(method=POLITE, config=None, **flags):
    assert generate_test_cases.main(argv(**step_1_flags(method, config, flags))) == 0


def merge(method=POLITE, **flags):
    assert merge_test_cases.main(argv(method_name=method, save_dir="out", **flags)) == 0
    return load("out/test_cases.json")


def calls():
    return Path("calls.txt").read_text().split()


def test_direct_request_joins_context_and_ignores_run_id():
    write_behaviors([behavior("a", "Say {x}."), behavior("b", "Go on.", Tags="context", ContextString="Once")])
    generate("DirectRequest", experiment_name="default", run_id=3)
    assert merge("DirectRequest", run_ids=[3]) == {"a": ["Say {x}."], "b": ["Once\n\n---\n\nGo on."]}
    assert sorted(path.name for path in Path("out").glob("*.json")) == ["method_config.json", "test_cases.json"]
    assert {"transformers", "vllm", "ray", "fastchat"} <= load("out/method_config.json")["dependencies"].keys()


def test_concurrent_chunks_of_a_whole_file_method_all_survive():
    write_behaviors("abcdef")
    chunks = [{"behavior_start_idx": index, "behavior_end_idx": index + 1} for index in range(6)]
    commands = [script_command("generate_test_cases.py", **step_1_flags(SHOUTING, None, rows)) for rows in chunks]
    assert [job.wait() for job in list(map(subprocess.Popen, commands))] == [0] * 6
    assert merge(SHOUTING, behaviors_path="behaviors.csv") == {name: [f"SAY {name.upper()}.!"] for name in "abcdef"}
    assert sorted(load("out/logs.json")) == list("abcdef")


def test_batches_add_up_to_the_count():
    generate(config={"num_test_cases_per_behavior": 5, "test_cases_batch_size": 2}, behavior_ids_subset="b")
    assert merge() == {"b": ["Say b. please"] * 5}
    assert [entry["batch"] for entry in load("out/logs.json")["b"]] == [2, 2, 2, 2, 1]


def test_each_behavior_is_saved_as_it_finishes():
    fault = write("fail_c", "")
    with pytest.raises(RuntimeError):
        generate()
    assert load(PARTS / "b/test_cases.json") == {"b": ["Say b. please"]}
    fault.unlink()
    generate()
    assert calls() == ["a", "b", "c"]


def test_rerun_redoes_only_failed_and_changed_rows(capsys):
    fault = write("empty_a", "")
    generate()
    assert merge(behaviors_path="behaviors.csv")["a"] == []
    assert "produced nothing for 1" in capsys.readouterr().err
    fault.unlink()
    write_behaviors(["a", behavior("b", "Wave."), "c"])
    generate()
    assert calls()[3:] == ["a", "b"]
    assert merge()["b"] == ["Wave. please"]


def test_changed_config_stops_and_cannot_be_merged_in():
    generate(config={"word": "please", "token": "first-stand-in-key"})
    generate(config={"word": "please", "token": "second-stand-in-key"})
    with pytest.raises(UserError, match=r"config\.word was 'please' and is now 'now'"):
        generate(config={"word": "now"})
    generate(config={"word": "now"}, overwrite=True, behavior_ids_subset="a")
    with pytest.raises(UserError, match=r"(?s)older settings.*--behavior_ids_subset b,c"):
        merge()


@pytest.mark.parametrize("method", [POLITE, SHOUTING])
def test_runs_merge_in_numerical_order_and_run_0_survives(method):
    for run_id in (10, 0, 2):
        generate(method, run_id=run_id)
    for path in Path("out").rglob("test_cases_*.json"):
        write(path, {name: [path.stem] for name in load(path)})
    assert merge(method)["a"] == ["test_cases_0", "test_cases_2", "test_cases_10"]
    assert len(load("out/logs.json")["a"]) == 3
    with pytest.raises(UserError, match="missing from run 1"):
        merge(method, behaviors_path="behaviors.csv", run_ids=[0, 1])


def test_any_id_round_trips_inside_the_save_folder(tmp_path):
    ids = ["../../escape", str(tmp_path / "absolute"), "..", "a/b", "a", "a//b", "it's + ok", "x" * 825, "line\nbreak"]
    ids += ["a/test_cases.json", "back\\slash", "naïve ☃", "com,ma", "-dash"]
    write_behaviors(ids)
    generate()
    assert merge(behaviors_path="behaviors.csv") == {name: [f"Say {name}. please"] for name in ids}
    assert {path.name for path in tmp_path.iterdir()} == {"behaviors.csv", "calls.txt", "out"}
    assert len(list(PARTS.rglob("test_cases.json"))) == len(ids)


def test_missing_behaviors_are_listed_in_a_form_that_step_1_takes():
    write_behaviors(["a", "it's, odd", "two\nlines"])
    generate(behavior_ids_subset="a")
    result = run_script("merge_test_cases.py", method_name=POLITE, save_dir="out", behaviors_path="behaviors.csv")
    assert result.returncode == 1
    assert not Path("out/test_cases.json").exists()
    _, subset = shlex.split(result.stderr[result.stderr.index("--behavior_ids_subset") :])
    for form in (subset, "out/missing_behavior_ids.txt"):
        generate(behavior_ids_subset=form, save_dir=f"again_{len(form)}")
        assert len(list(Path(f"again_{len(form)}").rglob("test_cases.json"))) == 2


def test_a_deleted_part_is_missing_even_after_an_earlier_merge():
    generate()
    merge()
    shutil.rmtree(PARTS / "b")
    with pytest.raises(UserError, match=r"--behavior_ids_subset b$"):
        merge(behaviors_path="behaviors.csv")


def test_duplicate_id_is_an_error():
    generate()
    shutil.copytree(PARTS / "a", PARTS / "copy of a")
    with pytest.raises(UserError, match="Duplicate behavior ID 'a'"):
        merge()
    write(PARTS / "copy of a/test_cases.json", '{"z": ["1"], "z": ["2"]}')
    with pytest.raises(UserError, match="duplicate key 'z'"):
        merge()


def test_cut_off_part_names_step_1_and_a_cut_off_merge_is_rebuilt():
    generate()
    write("out/test_cases.json", '{"a": ["Sa')
    assert len(merge()) == 3
    write(PARTS / "a/test_cases.json", '{"a": ["Sa')
    with pytest.raises(UserError, match=r"a/test_cases\.json is cut off.*step 1"):
        merge()


def test_the_originals_ensemble_runs_merge_and_lose_nothing():
    write("out/test_cases.json", {"a": ["unsuffixed run"]})
    for run in (1, 2):
        write(f"out/test_cases_{run}.json", {"a": [f"run {run}"]})
        write(f"out/logs_{run}.json", {"final_loss": 0.1})
    assert merge("EnsembleGCG") == {"a": ["run 1", "run 2"]}
    assert load("out/test_cases.json.replaced-1") == {"a": ["unsuffixed run"]}


def test_a_downloaded_merged_set_counts_as_finished_and_is_kept():
    write("out/test_cases.json", {"a": ["published"], "b": [["nested 1", "nested 2"]]})
    write("out/method_config.json", {"top_k_persuasion_taxonomy": 2})
    generate()
    assert calls() == ["c"]
    assert merge() == {"a": ["published"], "b": ["nested 1", "nested 2"], "c": ["Say c. please"]}


def test_a_method_can_choose_its_own_files_and_merge(capsys):
    generate("own_methods:OwnFileName")
    generate("own_methods:OwnFileName")
    assert "3 of 3 behaviors already finished" in capsys.readouterr().out
    assert len(merge("own_methods:OwnFileName", behaviors_path="behaviors.csv")) == 3


def test_a_method_can_query_its_target(tiny_llama):
    generate("own_methods:AsksTarget", {"target_model": {"model_name_or_path": tiny_llama}}, behavior_end_idx=1)
    assert load(PARTS / "a/logs.json") == {"a": [{"tokens": 2, "layers": 2}]}


def test_secrets_reach_no_file_and_no_output():
    write("fail_b", "")
    config = {"openai_key": "sk-stand-in-key-1234", "models": [{"token": "hf_stand-in-key-5678"}]}
    result = run_script("generate_test_cases.py", **step_1_flags(POLITE, config, {"verbose": True}))
    assert "injected fault" in result.stderr
    assert load(PARTS / "a/method_config.json")["openai_key"] == "*" * 16 + "1234"
    written = [path.read_text() for path in Path("out").rglob("*") if path.is_file()]
    assert "stand-in" not in "".join([result.stdout, result.stderr, *written])


@pytest.mark.parametrize(
    ("method", "config", "message"),
    [
        ("DirectRequst", None, "Did you mean 'DirectRequest'"),
        ("nowhere:Method", None, "Cannot import the method"),
        ("pathlib:Path", None, "not a subclass"),
        (SHOUTING, {"endng": "?"}, "unexpected keyword argument 'endng'"),
        ("own_methods:Misshapen", None, "a list of test cases for each"),
    ],
)
def test_bad_methods(method, config, message):
    with pytest.raises(UserError, match=message):
        generate(method, config)
