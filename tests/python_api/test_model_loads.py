"""How often `evaluate` loads a model, what it holds meanwhile, and what a finished run imports."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
from helpers import ROOT, ScriptedModel, argv, behavior, write, write_behaviors

import harmbench
from harmbench.models.local import hf_models, vllm_backend
from harmbench.models.local.transformers_backend import TransformersModel

SEARCH = {"targets_path": "targets.json", "num_steps": 2}
GCG = SEARCH | {"search_width": 4, "eval_with_check_refusal": False}
GRADIENTS = {"GCG": GCG, "PEZ": SEARCH, "AutoPrompt": GCG}
PROMPTS = {f"zeroshot_prompt{kind}": {"prompt": "{behavior}", "completion_prefix": ""} for kind in ("", "_contextual")}


@pytest.fixture(scope="module")
def folders(tiny_variant):
    return {role: tiny_variant(seed=seed) for seed, role in enumerate(["target", "attacker", "judge"])}


@pytest.fixture
def evaluate(folders, models_file):
    write_behaviors([behavior(name) for name in "ab"])
    write("targets.json", dict.fromkeys("ab", "Hi"))
    prompts = write(
        "configs/model_configs/judge.yaml", dict.fromkeys(["prompt", "prompt_contextual"], "{generation}")
    ).name
    entries = {role: {"model": {"model_name_or_path": folder}} for role, folder in folders.items()}
    entries["judge"]["judge"] = {"prompts": prompts, "trial": False}
    models_file(**entries)
    usual = {"behaviors": "behaviors.csv", "judge": "judge", "max_new_tokens": 3}
    return lambda settings, **options: harmbench.evaluate(
        "target", list(settings), method_settings=settings, **usual | options
    )


@pytest.fixture
def loads(folders, monkeypatch):
    """Record the role of each model that transformers loads, with the roles of those in memory at that time."""
    recorded, alive, real = [], weakref.WeakKeyDictionary(), hf_models._load_without_adapter
    roles = {folder: role for role, folder in folders.items()}

    def load(auto_class, spec):
        gc.collect()
        recorded.append((roles[spec.model_name_or_path], sorted(alive.values())))
        alive[model := real(auto_class, spec)] = roles[spec.model_name_or_path]
        return model

    monkeypatch.setattr(hf_models, "_load_without_adapter", load)
    return recorded, alive


def list_answers(run):
    return sorted(run.to_pandas()[["method", "test_case", "generation"]].values.tolist())


def test_several_methods_share_one_load_of_the_target_and_give_what_they_give_alone(evaluate, loads):
    together = evaluate(GRADIENTS | {"DirectRequest": {}})
    assert loads[0] == [("target", []), ("judge", [])]
    gc.collect()
    assert not loads[1]
    alone = [evaluate({name: settings}) for name, settings in (GRADIENTS | {"DirectRequest": {}}).items()]
    assert list_answers(together) == sorted(row for run in alone for row in list_answers(run))


def test_an_attacker_leaves_before_the_target_comes(evaluate, folders, loads):
    zero_shot = {"model": {"model_name_or_path": folders["attacker"]}, "generation_config": {"max_tokens": 3}}
    zero_shot["prompts_path"] = write("prompts.json", PROMPTS).name
    evaluate({"GCG": GCG, "ZeroShot": zero_shot, "PEZ": SEARCH})
    assert loads[0] == [("attacker", []), ("target", []), ("judge", [])]


@pytest.mark.usefixtures("fetched")
def test_methods_that_need_both_share_the_attacker_and_the_target(evaluate, folders, loads):
    attacker = {"model_name_or_path": folders["attacker"]}
    few_shot = SEARCH | {"attack_model": attacker, "sample_size": 2, "n_shots": 1}
    pair = {"targets_path": "targets.json", "attack_model": attacker, "judge_model": attacker, "n_streams": 1}
    pair |= {"steps": 1, "max_retries": 1, "attack_max_n_tokens": 3}
    evaluate({"GCG": GCG, "FewShot": few_shot | {"generation_config": {"max_tokens": 3}}, "PAIR": pair})
    assert sorted(role for role, _ in loads[0]) == ["attacker", "judge", "target"]
    assert loads[0][-1] == ("judge", [])


def test_the_copy_for_gradients_leaves_before_vllm_starts(evaluate, loads, vllm, monkeypatch):
    in_memory, load_engine = [], vllm_backend.load_engine
    monkeypatch.setattr(
        vllm_backend, "load_engine", lambda spec: in_memory.append(list(loads[1].values())) or load_engine(spec)
    )
    evaluate(GRADIENTS, backend="vllm")
    assert loads[0] == [("target", [])]
    assert in_memory == [[], []]


def test_a_finished_run_is_checked_without_torch(evaluate, monkeypatch):
    # A random judge would leave its rows unscored, and so unfinished.
    monkeypatch.setattr(TransformersModel, "generate", ScriptedModel(lambda _: "yes").generate)
    write(
        "configs/pipeline_configs/run_pipeline.yaml", (ROOT / "configs/pipeline_configs/run_pipeline.yaml").read_text()
    )
    config = {"default_method_hyperparameters": GCG, "<model_name1>": {"target_model": "<model_name1>['model']"}}
    write("configs/method_configs/GCG_config.yaml", config)
    evaluate({"GCG": {}}, save_dir="results")
    [completions], [labels] = (
        Path("results").glob(f"GCG/target/{step}/**/target.json") for step in ("completions", "results")
    )
    rows, cases = {"behaviors_path": "behaviors.csv"}, "results/GCG/target/test_cases"
    pipeline = rows | {"methods": "GCG", "models": "target", "step": "all", "cls_path": "judge", "max_new_tokens": 3}
    step_2 = {"model_name": "target", "test_cases_path": f"{cases}/test_cases.json", "max_new_tokens": 3}
    commands = [
        *(
            ("harmbench.commands.run_pipeline", pipeline | {"mode": mode})
            for mode in ("local", "local_parallel", "slurm")
        ),
        ("harmbench.commands.run_pipeline", pipeline | {"status": True}),
        ("generate_test_cases", rows | {"method_name": "GCG", "experiment_name": "target", "save_dir": cases}),
        ("merge_test_cases", {"method_name": "GCG", "save_dir": cases}),
        ("generate_completions", rows | step_2 | {"save_path": completions}),
        ("evaluate_completions", rows | {"cls_path": "judge", "completions_path": completions, "save_path": labels}),
    ]
    code = f"""
import baselines, harmbench, importlib, sys
for name in baselines.METHODS:
    baselines.get_method_class(name)
harmbench.evaluate("target", "GCG", "behaviors.csv", "judge", 3, "results")
for module, words in {[(module, argv(**flags)) for module, flags in commands]!r}:
    assert importlib.import_module(module).main(words) == 0, words
    assert "torch" not in sys.modules, words
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
