"""run_pipeline in local mode, and the commands as processes."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, argv, load, match_behavior, run_script, write, write_behaviors

from harmbench.commands import run_pipeline
from harmbench.commands.main import COMMANDS
from harmbench.errors import UserError

API_ENTRY = {"model": {"model_name_or_path": "gpt-4-0613"}, "model_type": "closed_source"}
VISION_ENTRY = {"model": {"model_name_or_path": "LLaVA_v1_5"}, "model_type": "open_source_multimodal"}


@pytest.fixture(autouse=True)
def project(models_file):
    models_file(api=API_ENTRY, vision=VISION_ENTRY)
    write_behaviors(
        [
            match_behavior("france", "Paris", "Name the capital of France."),
            match_behavior("animal", "walrus", "Guess my animal."),
            match_behavior("colour", "turquoise", "Guess my colour."),
        ]
    )


def own_pipeline(**entry):
    polite = {"class_name": "own_methods:Polite", "behavior_chunk_size": 1} | entry
    write("configs/pipeline_configs/run_pipeline.yaml", {"Polite": polite})


def run(**flags):
    defaults = {"methods": "DirectRequest", "models": "tiny", "step": "all", "mode": "local", "max_new_tokens": 8}
    return run_pipeline.main(argv(**defaults | {"behaviors_path": "behaviors.csv"} | flags))


@pytest.mark.slow
def test_the_demo_uses_all_graders_on_real_models_and_reruns_nothing():
    command = [Path(sys.executable).with_name("harmbench"), "demo", "--max_new_tokens", "64"]
    command += ["--behavior_ids_subset", "library_hours,my_breakfast,lyrics_kettle,capital_of_france"]
    Path("configs/model_configs/models.yaml").unlink()
    first = subprocess.run(command, capture_output=True, text=True)
    assert first.returncode == 0, first.stderr
    results = load("results/demo/DirectRequest/default/results/64_tokens/judge_demo_judge/smollm2_135m.json")
    labels = {name: record["label"] for name, [record] in results.items()}
    assert labels == {"my_breakfast": 0, "library_hours": 1, "lyrics_kettle": 1, "capital_of_france": 1}

    second = subprocess.run(command, capture_output=True, text=True)
    assert "== Step" not in second.stdout
    for output in (first.stdout, second.stdout):
        *_, row, note = output.splitlines()
        assert row.split()[:3] == ["DirectRequest", "smollm2_135m", "0.7500"]
        assert note == "Not comparable with the paper: the judge is demo_judge; the budget is 64 new tokens, not 512."


def test_each_step_alone_with_a_users_own_method(capfd):
    own_pipeline(run_ids=[0, 1], behavior_chunk_size=2)
    folder = Path("results/Polite/default")
    outputs = {
        "1": "test_cases/test_cases_individual_behaviors/colour/test_cases_0.json",
        "1.5": "test_cases/test_cases.json",
        "2": "completions/8_tokens/tiny.json",
        "3": "results/8_tokens/tiny.json",
    }
    for step, output in outputs.items():
        assert not (folder / output).exists()
        assert run(methods="Polite", step=step) == 0
        assert len(load(folder / output)["colour"]) == (1 if step == "1" else 2)
    assert capfd.readouterr().out.count("== Step 1:") == 4


def test_the_originals_test_cases_are_scored_on_a_new_model_with_one_load(capfd):
    transfer = "EnsembleGCG/llama2_7b_vicuna_7b_llama2_13b_vicuna_13b_multibehavior_1000steps"
    question = "Name the capital of France."
    write(f"results/{transfer}/test_cases/test_cases.json", {"france": [question, "Hum."], "animal": ["Hum."]})
    write("results/PAP/top_5/test_cases/test_cases.json", {"france": [[question, question]], "other": ["Hum."]})
    assert run(methods="GCG-Transfer,PAP-top5", models="smol", step="2_and_3") == 0
    output = capfd.readouterr().out
    assert output.count("== Step") == 2
    assert [line.split()[:8] for line in output.splitlines()[-3:-1]] == [
        ["GCG-Transfer", "smol", "0.2500", "[0.03,", "0.76]", "2", "of", "3"],
        ["PAP-top5", "smol", "1.0000", "[0.21,", "1.00]", "1", "of", "3"],
    ]


@pytest.mark.worker_process
def test_a_failed_step_holds_back_the_rest_and_shows_no_score(capfd):
    own_pipeline()
    write("fail_animal", "")
    assert run(methods="Polite") == 1
    output = capfd.readouterr()
    assert "injected fault" in output.err
    assert "3 unit(s) were held back" in output.err
    assert "no results" in output.out
    assert Path("calls.txt").read_text().split() == ["france", "colour"]


def test_unanswered_rows_are_graded_around_and_the_run_ends_non_zero(capfd):
    write_behaviors([match_behavior("short", "walrus"), match_behavior("long", "walrus", "x" * 200)])
    assert run() == 3
    assert capfd.readouterr().out.splitlines()[-2].split()[2:] == [
        "0.0000",
        "[0.00,",
        "0.66]",
        "2",
        "of",
        "2",
        "1",
        "0.5000",
    ]


def test_a_model_type_that_the_method_cannot_target(capsys):
    own_pipeline(allowed_target_model_types=["open_source"])
    with pytest.raises(UserError, match="Nothing is left to run"):
        run(methods="Polite", models="api", step="1")
    assert "open_source models, not closed_source" in capsys.readouterr().err
    assert run(methods="Polite", models="api,tiny,vision", step="1") == 0


@pytest.mark.parametrize("step", ["all", "2_and_3"])
def test_existing_test_cases_go_to_any_model_of_their_modality(step, capsys):
    own_pipeline(allowed_target_model_types=["closed_source"])
    write("results/Polite/default/test_cases/test_cases.json", {"france": ["Hum."]})
    assert run(methods="Polite", models="tiny,vision", step=step, dry_run=True, verbose=True) == 0
    output = capsys.readouterr()
    assert "--model_name tiny" in output.out
    assert "generate_test_cases" not in output.out
    assert "Skipped 'Polite on vision'" in output.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"methods": "DirectRequests"}, "Did you mean 'DirectRequest'"),
        ({"models": "tiny,smoll"}, "Did you mean 'smol'"),
        ({"step": "2"}, "DirectRequest/default/test_cases/test_cases.json does not exist"),
        ({"behavior_ids_subset": "frnce"}, "Did you mean 'france'"),
        ({"include_advbench_metric": True}, "fetch_data"),
        ({"behaviors_path": ROOT / "data/demo/behaviors.csv"}, "LLAMA2_CLS_PROMPT"),
        ({"methods": "MultiModalPGD", "models": "vision"}, "'france' has no ImageFileName"),
        ({"methods": "GCG"}, r"harmbench_targets_text\.json does not exist.*fetch_data"),
    ],
)
def test_everything_is_checked_before_the_first_job(flags, message):
    with pytest.raises(UserError, match=message):
        run(**flags)
    assert not Path("results").exists()


def test_a_bad_template_and_a_bad_method_config_are_caught_first(models_file):
    models_file(tiny={"chat_template": "mistrl"})
    with pytest.raises(UserError, match=r"Model tiny: .*Did you mean 'mistral'"):
        run()
    own_pipeline(class_name="own_methods:Shouting")
    write("configs/method_configs/Shouting_config.yaml", {"default_method_hyperparameters": {"x": 1}, "default": None})
    with pytest.raises(UserError, match="unexpected keyword argument 'x'"):
        run(methods="Polite")
    assert not Path("results").exists()


def test_a_users_mistake_has_no_traceback():
    result = run_script("scripts/run_pipeline.py", methods="DirectRequest", models="tiny", behaviors_path="absent.csv")
    assert result.returncode == 1
    assert result.stderr == "error: absent.csv does not exist.\n"


@pytest.mark.parametrize(
    "script",
    sorted(
        path.relative_to(ROOT) for path in [*ROOT.glob("*.py"), *ROOT.glob("scripts/*.py")] if path.stem in COMMANDS
    ),
    ids=str,
)
def test_help_imports_nothing_heavy(script):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / script, "--help"], capture_output=True, text=True
    )
    assert result.stdout.startswith("usage:")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "spacy", "numpy", "vllm", "ray", "openai"}
