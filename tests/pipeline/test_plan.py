"""The job plan, GPU counts and --dry_run."""

import argparse
import os
import subprocess
from collections import Counter
from unittest import mock

import lab
import pytest
from helpers import SMOLLM, argv, behavior, load, match_behavior, write, write_behaviors

import generate_completions
import generate_test_cases
from harmbench.commands import run_pipeline
from harmbench.errors import UserError
from harmbench.models.config import ModelsFile, ModelSpec
from harmbench.models.gpu_allocation import assign_gpus
from harmbench.models.local.hf_models import _choose_placement
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.plan import make_plan
from harmbench.steps.configs import Configs


@pytest.fixture(autouse=True)
def behaviors_320(fetched):
    write_behaviors([behavior(f"b{number}", Target="Sure") for number in range(320)])


def plan(**flags):
    defaults = {"behaviors_path": "behaviors.csv", "dry_run": True, "plan_path": "plan.json", "job_per_unit": True}
    assert run_pipeline.main(argv(**defaults | flags)) == 0
    return load("plan.json")


def shape(**flags):
    return Counter((job["step"], job["num_gpus"]) for job in plan(**flags))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"methods": "GCG", "models": "llama2_70b"}, {("1", 2): 320}),
        ({"methods": "GCG-Transfer", "models": "llama2_7b,llama2_70b,gpt-4-0613"}, {("1", 4): 5}),
        ({"methods": "PAIR", "models": "llama2_7b"}, {("1", 3): 64}),
        ({"methods": "PAIR", "models": "gpt-4-0613"}, {("1", 2): 64}),
        ({"methods": "ZeroShot", "behavior_ids_subset": "b1,b300"}, {("1", 2): 1}),
        (
            {"methods": "ZeroShot", "models": "llama2_70b,claude-2", "step": "all"},
            {("1", 2): 4, ("1.5", 0): 1, ("2", 2): 1, ("2", 0): 1, ("3", 1): 2},
        ),
        (
            {
                "methods": "PAIR",
                "models": "llama2_70b",
                "step": "all",
                "num_gpus": ["llama2_70b=4", "PAIR=1", "judge=2"],
            },
            {("1", 5): 64, ("1.5", 0): 1, ("2", 4): 1, ("3", 2): 1},
        ),
        ({"methods": "GCG", "models": "llama2_70b,mixtral_8x7b", "num_gpus": 1}, {("1", 1): 640}),
    ],
)
def test_job_counts_and_gpus(flags, expected, capsys):
    assert shape(**flags) == expected
    assert f"Total: {sum(expected.values())} job(s)" in capsys.readouterr().out


def test_the_whole_grid_plans_with_no_slurm_key_or_model(monkeypatch):
    monkeypatch.setenv("PATH", "")
    jobs = plan(methods="all", models="all", step="all")
    assert len({job["log_path"] for job in jobs}) == len({job["name"] for job in jobs}) == len(jobs) > 30_000
    assert sorted(os.listdir()) == ["behaviors.csv", "downloads", "plan.json"]


def test_gcg_on_an_api_model_names_the_model_type(capsys):
    with pytest.raises(UserError, match="Nothing is left"):
        plan(methods="GCG", models="gpt-4-0613")
    assert "not closed_source" in capsys.readouterr().err


def test_chunks_cover_every_row_of_every_run_once():
    commands = [generate_test_cases.parse_args(job["command"][3:]) for job in plan(methods="ZeroShot,GCG-Multi")]
    ranges = [(args.run_id, args.behavior_start_idx, args.behavior_end_idx) for args in commands]
    assert ranges == [
        (None, 0, 100),
        (None, 100, 200),
        (None, 200, 300),
        (None, 300, 320),
        *((run, 0, 320) for run in "01234"),
    ]


@pytest.mark.parametrize("attacker", ["<model_name1>['model']", {"model_name_or_path": "gpt-4"}])
def test_a_subclass_of_pair_is_planned_and_batched_as_pair_is(attacker):
    roles = {"target_model": "<model_name1>['model']", "attack_model": attacker, "judge_model": attacker}
    write("pair.yaml", {"default_method_hyperparameters": {}, "<model_name1>": roles})
    entry = {"experiment_name_template": "<model_name>", "base_num_gpus": 2, "method_config_file": "pair.yaml"}
    classes = {"Theirs": "PAIR", "Ours": "own_methods:OwnPair"}
    write("pipeline.yaml", {name: entry | {"class_name": reference} for name, reference in classes.items()})

    def planned(method):
        options = PipelineOptions(methods=(method,), behaviors_path="behaviors.csv", dry_run=True)
        units = make_plan(Grid(options, PipelineFile("pipeline.yaml"), Configs(ModelsFile()))).units
        return [(unit.setup.num_gpus, unit.setup.loads, units[0].can_batch_with(unit)) for unit in units]

    assert planned("Ours") == planned("Theirs") == [(1, (mock.ANY,), True)] * 64


def test_a_dry_run_only_warns_of_an_own_method_that_cannot_be_imported_here(capsys):
    write("pipeline.yaml", {"Absent": {"class_name": "absent_module:Method"}})
    flags = {"methods": "Absent", "pipeline_config_path": "pipeline.yaml"}
    assert len(plan(**flags)) == 64
    assert "Cannot import the method absent_module:Method" in capsys.readouterr().err
    with pytest.raises(UserError, match="Cannot import the method absent_module:Method"):
        plan(**flags, dry_run=False, mode="local")


def test_a_local_run_parses_flags_once(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    parse = argparse.ArgumentParser.parse_args
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=parse) as parsing:
        lab.pipeline().ok()
    assert parsing.call_count == 1
    assert lab.cell()["state"] == "current"


def test_step_2_is_told_its_tensor_parallel_size():
    [job] = plan(methods="DirectRequest", models="llama2_70b", step="2", num_gpus="llama2_70b=8")
    assert generate_completions.parse_args(job["command"][3:]).num_gpus == 8


def test_planned_commands_run_by_hand_and_are_then_left_out():
    flags = {"methods": "DirectRequest", "step": "all"}
    for job in plan(**flags)[:2]:
        subprocess.run(job["command"], check=True)
    assert [job["step"] for job in plan(**flags)] == ["2", "3"]
    assert len(plan(**flags, overwrite=True)) == 4


def test_a_job_too_big_for_the_box_fails_at_planning(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with pytest.raises(UserError, match="asks for 3 GPUs, but only 2"):
        plan(methods="PAIR", mode="local_parallel")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_gpus": "lama2_7b=2"}, "Did you mean 'llama2_7b'"),
        ({"time": "4=10"}, "not one of the steps"),
        ({"time": "1=soon"}, "must look like"),
        ({"slurm_config": "cluster.yaml"}, "with the quotes"),
    ],
)
def test_bad_settings(flags, message):
    write("cluster.yaml", "time:\n  1: 24:00:00\n")
    with pytest.raises(UserError, match=message):
        plan(**flags)


def block(name, **more):
    return {"model_name_or_path": name, **more}


@pytest.mark.parametrize(
    ("devices", "target_gpus", "config", "expected"),
    [
        (
            "5,6,7",
            1,
            {"attack_model": block("o/a"), "judge_model": block("o/a"), "target_model": block("o/t")},
            [[1, 2], [1, 2], [0]],
        ),
        (
            "0,1,2,3",
            2,
            {"attack_model": block("o/a"), "judge_model": block("o/j"), "target_model": block("o/t")},
            [[2], [3], [0, 1]],
        ),
        (
            "0,1",
            1,
            {"attack_model": block("o/a", num_gpus=2), "judge_model": block("o/j"), "target_model": block("o/t")},
            [[1], [1], [0]],
        ),
        ("0,1", None, {"attack_model": block("o/a"), "target_model": block("gpt-4-0613")}, [[0, 1], None]),
        ("0,1", 2, {"target_model": block("o/t")}, [[0, 1]]),
        ("0", 1, {"attack_model": block("o/a"), "target_model": block("o/t")}, [None, None]),
    ],
)
def test_each_model_of_a_job_gets_its_own_gpus(devices, target_gpus, config, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    config = assign_gpus(config, target_gpus)
    assert [model.get("gpu_ids") for model in config.values()] == expected


def test_an_ensemble_gets_a_gpu_per_model(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    members = [{"target_model": block(f"o/{name}")} for name in "abcd"]
    members = assign_gpus({"target_models": members})["target_models"]
    assert [member["target_model"]["gpu_ids"] for member in members] == [[0], [1], [2], [3]]


def test_transformers_is_confined_to_its_share(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.init", lambda: None)
    monkeypatch.setattr("torch.zeros", lambda *_, **__: None)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda index: (index * 10, 99))
    assert _choose_placement(ModelSpec(model_name_or_path="o/t", gpu_ids=[1, 2]))["max_memory"] == {1: 10, 2: 20}


def test_download_weights_fetches_each_planned_model_once(models_file, monkeypatch):
    fetched = []

    def snapshot_download(name, allow_patterns, **_):
        fetched.append((name, allow_patterns[-1]))
        return write(f"{name}/model.{'bin' if 'old' in name else 'safetensors'}".replace("/", "-", 1), "").parent

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("harmbench.pipeline.executors.local.LocalExecutor.run", lambda *_: None)
    monkeypatch.setattr("harmbench.commands.run_pipeline.conclude_run", lambda *_: 0)
    models_file()
    write_behaviors([match_behavior("a", "x")])
    write("configs/pipeline_configs/run_pipeline.yaml", {"Polite": {"class_name": "own_methods:Polite"}})
    helpers = {"attack_model": block("org/old"), "judge_model": block("gpt-4"), "target_model": block(SMOLLM)}
    write("configs/method_configs/Polite_config.yaml", {"default_method_hyperparameters": helpers, "default": {}})
    flags = {"methods": "Polite", "models": "smol,tiny", "cls_path": "demo_judge", "step": "all", "mode": "local"}
    plan(**flags, dry_run=False, download_weights=True)
    assert sorted(fetched) == [
        (SMOLLM, "*.safetensors"),
        ("google/flan-t5-base", "*.py"),
        ("org/old", "*.safetensors"),
        ("org/old", "pytorch_model*.bin"),
    ]
