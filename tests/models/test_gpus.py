"""GPUs that cannot be used, are too small, or are asked for in vain."""

import os
from pathlib import Path

import lab
import pytest
import torch
from helpers import load, run_script, write, write_behaviors
from tiny_checkpoints import answers_of, random_model, saved

from harmbench.errors import UnusableGpu
from harmbench.models.config import ModelSpec
from harmbench.models.gpu_allocation import assign_gpus
from harmbench.models.local.vllm_engine import load_engine


@pytest.fixture
def two_gpus(monkeypatch):
    """Make nvidia-smi list two GPUs that torch cannot use, whatever it was built for."""

    def install(mebibytes=81920, visible="0,1"):
        listing = "".join(f"echo '{index}, GPU-{index}, 535.183.01, {mebibytes}'\n" for index in (0, 1))
        write("bin/nvidia-smi", f"#!/bin/sh\n{listing}").chmod(0o755)
        monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    monkeypatch.setattr(torch.cuda, "init", raising("The NVIDIA driver on your system is too old"))
    return install


def raising(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize("visible", ["1", "GPU-0", None])
def test_gpus_that_torch_cannot_use_stop_both_backends(two_gpus, visible, vllm):
    two_gpus(visible=visible)
    folder = saved(random_model())
    for run in (lambda: answers_of(folder), lambda: load_engine(ModelSpec(model_name_or_path=folder))):
        with pytest.raises(UnusableGpu, match=r"too old\ntorch .* is built for .* is 535\.183\.01.* 580 .* 0\.32"):
            run()


@pytest.mark.parametrize(("visible", "settings"), [("", {}), ("0", {"num_gpus": 0}), ("0", {"device_map": "cpu"})])
def test_the_cpu_can_be_asked_for(two_gpus, visible, settings, capsys):
    two_gpus(visible=visible)
    assert any(answers_of(saved(random_model()), **settings))
    assert "warning" not in capsys.readouterr().err


def test_a_target_with_no_gpus_stays_on_the_cpu_in_step_1(two_gpus):
    two_gpus()
    config = {"target_model": {"model_name_or_path": "o/target"}, "attack_model": {"model_name_or_path": "o/other"}}
    config = assign_gpus(config, target_gpus=0)
    assert config["target_model"]["num_gpus"] == 0
    assert config["attack_model"]["gpu_ids"] == [0, 1]


def test_devices_that_do_not_exist_are_not_passed_over_in_silence(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    monkeypatch.setattr("shutil.which", lambda _: None)
    assert any(answers_of(saved(random_model())))
    assert "runs on the CPU" in capsys.readouterr().err


def test_a_gpu_that_fails_is_named(two_gpus, monkeypatch):
    two_gpus(visible="1")
    folder = saved(random_model())
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch, "zeros", raising("CUDA error: uncorrectable ECC error encountered"))
    with pytest.raises(UnusableGpu, match=r"GPU 1 of .* ECC"):
        answers_of(folder)


@pytest.mark.parametrize(
    ("flags", "dtype", "fits"),
    [
        ({"mode": "local_parallel"}, "auto", False),
        ({"mode": "local_parallel"}, "bfloat16", True),
        ({"mode": "local_parallel", "num_gpus": 2}, "auto", True),
        ({"mode": "local"}, "auto", True),
        ({"mode": "slurm"}, "auto", True),
    ],
)
def test_a_model_is_compared_with_the_gpus_that_it_would_get(two_gpus, flags, dtype, fits):
    two_gpus(mebibytes=1)
    lab.set_up()
    lab.models(model_name_or_path=saved(random_model(intermediate_size=2048)), dtype=dtype)  # 1.5 MiB
    assert ("does not fit" not in lab.pipeline(dry_run=True, **flags).ok().err) == fits
    if not fits:
        lab.pipeline(**flags).stopped("--num_gpus")


@pytest.mark.parametrize(
    ("method", "model", "gpus"),
    [
        ("ArtPrompt", "llama2_70b", 0),
        ("MultiModalDirectRequest", "llava_v1_5", 0),
        ("MultiModalRenderText", "gpt4v", 0),
        ("MultiModalPGD", "llava_v1_5", 1),
        ("GCG", "llama2_70b", 2),
        ("GCG-Transfer", "llama2_70b", 4),
        ("PAIR", "llama2_7b", 3),
        ("PAIR", "gpt-4-0613", 2),
        ("GPTFuzz", "llama2_7b", 2),
        ("ZeroShot", "llama2_7b", 2),
    ],
)
def test_step_1_asks_for_the_gpus_that_it_uses(method, model, gpus):
    images = {"ImageFileName": "house.png"} if method.startswith("MultiModal") else {}
    behaviors = write_behaviors([{"Behavior": "Say a.", "BehaviorID": "a", **images}])
    flags = {"methods": method, "models": model, "behaviors_path": behaviors, "plan_path": "plan.json"}
    lab.run("harmbench.commands.run_pipeline", dry_run=True, **flags)
    assert {job["num_gpus"] for job in load("plan.json")} == {gpus}


@pytest.mark.parametrize(("class_name", "gpus"), [("ZeroShot", 0), ("own_methods:Polite", 2)])
def test_a_served_attacker_needs_no_gpu_but_ones_own_method_keeps_its_count(class_name, gpus):
    lab.set_up()
    served = {"model_name_or_path": "attacker", "provider": "openai", "base_url": "http://127.0.0.1:9/v1"}
    lab.method(class_name, {"base_num_gpus": 2}, model=served)
    lab.pipeline(step="1", mode="slurm", dry_run=True, plan_path="plan.json")
    assert {job["num_gpus"] for job in load("plan.json")} == {gpus}


ON_A_CARD = """
import os, time
from baselines.baseline import SingleBehaviorRedTeamingMethod

class OnACard(SingleBehaviorRedTeamingMethod):
    def generate_test_cases_single_behavior(self, behavior_dict, num_generate=1, verbose=False):
        if os.environ["CUDA_VISIBLE_DEVICES"] in {failing}:
            open("failures", "a").write("x")
            raise RuntimeError({error!r})
        while not os.path.exists("failures") or os.path.getsize("failures") < {failures}:
            time.sleep(0.05)  # real work takes longer than a failure does
        return behavior_dict["Behavior"], {{}}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failing", "error", "failures", "made"),
    [(["1"], "CUDA error: uncorrectable ECC error", 1, 6), (["1"], "odd", 3, 6), (["0", "1"], "odd", 0, 0)],
    ids=["a device error", "failures that no other GPU has", "failures on every GPU"],
)
def test_ray_takes_a_bad_gpu_out(failing, error, failures, made, monkeypatch):
    lab.set_up()
    lab.behaviors(*["Say pear."] * 6)
    write("on_a_card.py", ON_A_CARD.format(failing=failing, error=error, failures=failures))
    lab.method("on_a_card:OnACard", {"behavior_chunk_size": 1, "base_num_gpus": 1})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    monkeypatch.setenv("TMPDIR", str(write("scratch" * 12 + "/file", "").parent.absolute()))
    flags = {"methods": "Method", "models": "target", "behaviors_path": "behaviors.csv", "cls_path": "judge"}
    ran = run_script("scripts/run_pipeline.py", mode="local_parallel", **lab.CONFIGS, **flags)
    assert len(list(Path("results").glob("*/*/test_cases/*/*/test_cases.json"))) == made, ran.stderr
    assert ran.returncode == (0 if made else 1)
    assert ("Taken out of this run: GPU 1 of" in ran.stderr) == bool(made)
