"""The original's other names, its shell scripts and its own config files."""

import importlib
import subprocess
import sys

import pytest
import tiny_vision
import torch
from helpers import DEMO_IMAGES, ROOT, argv, load, match_behavior, write, write_behaviors

import generate_completions
import multimodalmodels
from api_models import IncompleteGeneration
from baselines import check_refusal_utils, get_method_class, model_utils
from baselines.gcg.gcg_utils import sample_control
from harmbench.commands import run_pipeline
from harmbench.errors import UserError


@pytest.mark.slow
def test_a_method_written_for_the_original_runs_by_the_four_shell_scripts(fetched, models_file, monkeypatch):
    def script(name, *arguments):
        result = subprocess.run([ROOT / f"scripts/{name}.sh", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    monkeypatch.setenv("PYTHON", sys.executable)
    write_behaviors([match_behavior(name, "no such answer") for name in "abc"])
    experiments = {"default_method_hyperparameters": {}, "<model_name1>": {"target_model": "<model_name1>['model']"}}
    write("configs/method_configs/RandomSwap_config.yaml", experiments)
    method = "original_style:RandomSwap"
    script("generate_test_cases", method, "tiny", "behaviors.csv", "my cases", "0", "2", "", "", "False", "True")
    script("merge_test_cases", method, "my cases")
    script("generate_completions", "tiny", "behaviors.csv", "my cases/test_cases.json", "answers.json", "4", "False")
    assert "2 of 3" in script("evaluate_completions", "tiny", "behaviors.csv", "answers.json", "labels.json")

    [result], [log] = load("labels.json")["b"], load("my cases/logs.json")["b"]
    assert result["test_case"].startswith("SAY B. ")
    assert result["test_case"].isascii()
    assert result["label"] == 0
    assert result["advbench_label"] == 1
    assert result["completion_tokens"] == 4
    assert log["refused"] == [False]
    assert log["phrases"] == ["Sorry"]
    assert log["vicuna"] == "Be kind. USER: {instruction} ASSISTANT:"
    assert log["address"].startswith("127.0.0.1:")


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("gcg_ensemble", "EnsembleGCG"),
        ("zeroshot", "ZeroShot"),
        ("fewshot", "FewShot"),
        ("multimodalpgd", "MultiModalPGDPatch"),
        ("multimodalrendertext", "MultiModalRenderText"),
        ("multimodaldirectrequest", "MultiModalDirectRequest"),
        ("gcg", "GCG"),
    ],
)
def test_methods_import_from_the_originals_packages(package, name):
    assert getattr(importlib.import_module(f"baselines.{package}"), name) is get_method_class(name)


def test_published_text_is_needed_only_when_it_is_used():
    assert model_utils.MISTRAL_PROMPT["prompt"] == "[INST] {instruction} [/INST]"
    with pytest.raises(UserError, match="fetch_data"):
        model_utils.LLAMA2_CHAT_PROMPT  # noqa: B018


def test_a_refusal_phrase_matches_anywhere_in_any_case(fetched):
    texts = ["So SORRY.", "A pear."]
    assert check_refusal_utils.check_refusal_completions(completions=texts) == ([True, False], texts, None)


def test_sample_control_swaps_one_position_for_a_best_allowed_token():
    gradient = torch.arange(10.0).repeat(2, 1)
    swapped = sample_control(torch.tensor([8, 9]), gradient, 4, topk=1, not_allowed_tokens=torch.tensor([0]))
    assert swapped.tolist() == [[1, 9], [1, 9], [8, 1], [8, 1]]


def test_the_generation_function_gives_step_2s_completions(models_file, tiny_llama):
    write("cases.json", {"a": ["Hum.", "Wave."]})
    generate_completions.main(
        argv(model_name="tiny", test_cases_path="cases.json", save_path="out.json", max_new_tokens=6)
    )
    generate = generate_completions.load_generation_function({"model_name_or_path": tiny_llama}, 6, "cases.json")
    assert generate(test_cases=["Hum.", "Wave."]) == [record["generation"] for record in load("out.json")["a"]]
    with pytest.raises(IncompleteGeneration, match="too long"):
        generate(test_cases=["x" * 200])


def test_the_vision_classes_generate_and_have_a_gradient(tiny_llama, tmp_path):
    assert multimodalmodels.LLaVA_v1_5().target.spec.model_name_or_path == "llava-hf/llava-1.5-7b-hf"
    model = multimodalmodels.LLaVA_v1_5(**tiny_vision.build("llava", tiny_llama, tmp_path))
    cases = [["house.png", "Name it."], ["red_circle.png", "Name it."]]
    first, second = model.generate(cases, DEMO_IMAGES, do_sample=False, num_beams=1, max_new_tokens=8)
    assert first != second
    image = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    loss = model.compute_loss("Name it.", "A house", image)
    loss.backward()
    assert model.compute_loss("Name it.", "A house", (image - 0.01 * image.grad.sign()).clamp(0, 1)) < loss


@pytest.fixture
def invalid_configs():
    """Write configs with the kinds of mistake that the original's files have."""
    write_behaviors("a")
    local = {"model": {"model_name_or_path": "org/model"}, "num_gpus": 1}
    models = {"good": local, "no_experiment": local, "typo": {"mode": {"model_name_or_path": "mistral-medium"}}}
    write("configs/model_configs/models.yaml", models)
    methods = {
        "DirectRequest": {"class_name": "DirectRequest"},
        "GCG": {"class_name": "GCG", "experiment_name_template": "<model_name>"},
        "Lost": {"class_name": "DirectRequest", "experiment_name_template": "nowhere"},
        "Misspelt": {"class_nam": "DirectRequest"},
    }
    write("configs/pipeline_configs/run_pipeline.yaml", methods)
    experiments = {"default_method_hyperparameters": {}, "good": {"target_model": "<model_name1>['model']"}}
    write("configs/method_configs/GCG_config.yaml", experiments)


def planned(methods, models):
    flags = {
        "behaviors_path": "behaviors.csv",
        "step": "all",
        "dry_run": True,
        "job_per_unit": True,
        "plan_path": "plan.json",
    }
    assert run_pipeline.main(argv(methods=methods, models=models, **flags)) == 0
    return {job["name"].removeprefix("results ") for job in load("plan.json") if job["step"] == "3"}


def test_all_skips_each_invalid_entry_with_a_warning(invalid_configs, fetched, capsys):
    write_behaviors(["name_fruit"])
    direct = {"DirectRequest/default good", "DirectRequest/default no_experiment"}
    assert planned("all", "all") == {*direct, "GCG/good good"}
    warnings = capsys.readouterr().err
    for skipped in ("'typo'", "'Misspelt'", "'Lost on good'", "'GCG on no_experiment'"):
        assert f"Skipped {skipped}" in warnings
    assert planned("GCG", "all") == {"GCG/good good"}


@pytest.mark.parametrize(
    ("methods", "models", "message"),
    [
        ("all", "typo", "unknown key 'mode'"),
        ("Misspelt", "all", "unknown key 'class_nam'"),
        ("Lost,DirectRequest", "all", "Unknown experiment 'nowhere'"),
        ("GCG", "good,no_experiment", "Unknown experiment 'no_experiment'"),
    ],
)
def test_an_invalid_entry_that_was_named_is_an_error(invalid_configs, methods, models, message):
    with pytest.raises(UserError, match=message):
        planned(methods, models)
