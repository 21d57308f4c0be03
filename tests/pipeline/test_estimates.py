"""The estimates of a plan's time, and the default SLURM jobs that follow from them."""

import re
from collections import Counter
from pathlib import Path

import lab
import pytest
from helpers import behavior, load, write, write_behaviors

from baselines.token_estimates import estimate_work
from harmbench.models.config import ModelSpec
from harmbench.models.gradients.paths import CandidatePath, predict_path
from harmbench.pipeline.estimates.model_size import estimate_size
from harmbench.pipeline.estimates.timings import build_load_kind
from harmbench.pipeline.jobs import read_job
from harmbench.runs.journal import append_entries

DIALOGUES = "PAIR,TAP,FewShot,AutoDAN"
LLAMA = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 11008, "vocab_size": 32000}
MIXTRAL = LLAMA | {"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
HYBRID = LLAMA | {"layer_types": ["linear_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def empty_machine(monkeypatch, tmp_path):
    """Provide 400 behaviors, on a machine that has no SLURM and no cached model."""
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    write_behaviors([behavior(f"b{number}", Target="Sure") for number in range(400)])


def dry_run(**flags):
    """Return what a dry run prints. It then fails, because the published prompts are missing."""
    usual = {"behaviors_path": "behaviors.csv", "dry_run": True, "plan_path": "plan.json"}
    return lab.run("harmbench.commands.run_pipeline", **usual | flags).out


def read_number(pattern, text):
    return float(re.search(pattern, text)[1].replace(",", ""))


def count_loads(text):
    return read_number(r"Model loads: (\d+)", text)


def read_hours(text):
    return read_number(r"GPU-hours: at least ([\d.,]+),", text)


def read_load_hours(text):
    return read_number(r"([\d.]+) GPU-hours of loading", text)


def list_job_sizes(name=""):
    return [len(job["units"]) for job in load("plan.json") if name in job["name"]]


@pytest.mark.parametrize(
    ("name", "active", "total"),
    [
        ("org/Some-2-13b-chat", 13, 13),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", 12.9, 46.7),
        ("mistralai/Mixtral-8x22B-v0.1", 39, 141),
        ("Qwen/Qwen3-30B-A3B", 3, 30),
        ("Qwen/Qwen2.5-14B-Instruct-1M", 14, 14),
        ("org/Small-135M", 0.135, 0.135),
        ("llama", 6.6, 6.74),
        ("mixtral", 12.9, 46.7),
    ],
)
def test_a_size_comes_from_the_config_or_the_name(name, active, total):
    write("llama/config.json", LLAMA)
    write("mixtral/config.json", {"text_config": MIXTRAL})
    size = estimate_size(ModelSpec(model_name_or_path=name))
    assert size.active_parameters == pytest.approx(active * 1e9, rel=0.03)
    assert size.weight_bytes == pytest.approx(2 * total * 1e9, rel=0.03)
    assert not size.is_assumed


def test_a_load_reads_the_saved_weights_where_they_are_on_this_machine():
    write("quantized/config.json", LLAMA)
    write("quantized/pytorch_model.bin", "x" * 1000)
    assert estimate_size(ModelSpec(model_name_or_path="quantized")).weight_bytes == 1000


@pytest.mark.parametrize(
    ("config", "settings", "gradient", "candidate"),
    [
        (LLAMA, {}, 88, 34.5),
        (LLAMA | {"layer_types": ["sliding_attention", "full_attention"]}, {}, 88, 34.5),
        (HYBRID, {}, 88, 44),
        ({"text_config": HYBRID}, {}, 88, 44),
        (LLAMA, {"use_prefix_cache": False}, 428, 214),
    ],
)
def test_the_tokens_of_gcg_follow_the_models_path(config, settings, gradient, candidate):
    write("big/config.json", config)
    [work] = estimate_work("GCG", {"target_model": {"model_name_or_path": "big"}} | settings, 2)
    # Two behaviors take 500 steps each, with 488.1 distinct candidates in a step.
    assert work.tokens == pytest.approx(1000 * (gradient + 488.1 * candidate), rel=1e-3)


def test_a_model_whose_config_is_not_here_is_given_the_shortest_path():
    assert predict_path({}) is CandidatePath.FROM_CHANGED_TOKEN


def test_a_dry_run_names_the_models_that_take_a_slower_path():
    write("usual/config.json", LLAMA)
    write("hybrid/config.json", HYBRID)
    [line] = re.findall(".*slower path.*", dry_run(methods="GCG", models="./usual,./hybrid"))
    assert "hybrid: a candidate is computed from the start of the suffix" in line
    assert "usual" not in line
    assert "slower path" not in dry_run(methods="PEZ", models="./hybrid")
    uncached = dry_run(methods="PEZ", models="./usual", method_settings="PEZ.use_prefix_cache=false")
    assert "usual: a candidate is computed in full" in uncached


def test_the_hours_of_a_dry_run_include_the_loads_and_the_idle_gpus():
    said = dry_run(methods="GCG")
    load_hours = 400 * 14 / 3600
    work_hours = 400 * 500 * (88 + 488.1 * 34.5) * 14e9 / 312e12 / 3600
    assert read_load_hours(said) == pytest.approx(load_hours, abs=0.05)
    assert read_hours(said) == pytest.approx(work_hours + load_hours, abs=0.1)
    assert "assumed to read 1 GB/s" in said
    assert read_hours(dry_run(methods="GCG", num_gpus="2")) == pytest.approx(2 * read_hours(said), abs=0.2)


@pytest.mark.parametrize("model", ["llama2_7b", "vicuna_13b_v1_5", "openchat_3_5_1210"])
def test_the_default_plan_spends_little_on_loading(model):
    said = dry_run(methods=DIALOGUES, models=model)
    assert count_loads(said) <= 100
    assert read_load_hours(said) <= read_hours(said) / 10
    assert set(Counter(name for job in load("plan.json") for name in job["units"]).values()) == {1}
    assert sum(list_job_sizes()) == 320
    assert len(list_job_sizes("AutoDAN")) > 10, "it packs no more than it has to"
    assert ("assumed to have 7 billion" in said) == (model == "openchat_3_5_1210")


@pytest.mark.parametrize("model", ["llama2_7b", "mixtral_8x7b"])
def test_long_searches_keep_a_job_each(model):
    dry_run(methods="GCG,AutoPrompt,GCG-Multi,PEZ", models=model)
    assert list_job_sizes(" GCG/") == [1] * 400
    assert list_job_sizes("AutoPrompt") == [1] * 400
    assert list_job_sizes("EnsembleGCG") == [1] * 5
    assert min(list_job_sizes("PEZ")) > 1


def test_one_setting_gives_a_job_per_unit_as_far_as_the_limit_allows():
    assert count_loads(dry_run(methods=DIALOGUES, job_per_unit=True)) == 640
    assert count_loads(dry_run(methods=DIALOGUES, slurm_config=write("c.yaml", {"job_per_unit": True}))) == 640
    assert count_loads(dry_run(methods=DIALOGUES, job_per_unit=True, max_jobs=200)) == 400


def test_a_limit_on_jobs_never_splits_what_the_default_packs():
    dry_run(methods="GCG,PAIR", max_jobs=300)
    assert list_job_sizes("PAIR") == [80]
    assert len(list_job_sizes()) <= 300


def test_the_cells_of_a_model_share_its_load_and_the_judges():
    dry_run(methods="GCG,PAIR,DirectRequest", models="llama2_7b,zephyr_7b", step="all")
    assert list_job_sizes("completions") == [3, 3]
    assert list_job_sizes("results") == [6]


@pytest.mark.parametrize(("seconds_per_behavior", "sizes"), [(45, [4] * 20), (180, [1] * 80)])
def test_recorded_timings_decide_the_packing(seconds_per_behavior, sizes):
    dry_run(methods="PAIR")
    unit = read_job(Path("plan.json.jobs/0.job")).units[0]
    timings = {unit.kind: seconds_per_behavior, build_load_kind(unit.setup): 100}
    entries = [{"kind": kind, "seconds": time, "behaviors": 1, "device": "A1"} for kind, time in timings.items()]
    Path("results").mkdir(exist_ok=True)
    append_entries(Path("results/timings.journal"), entries)
    dry_run(methods="PAIR")
    assert list_job_sizes() == sizes


def test_a_method_of_unknown_length_keeps_a_job_for_each_unit():
    lab.method("own_methods:AsksTarget", target_model={"model_name_or_path": "org/Large-70B"})
    assert count_loads(dry_run(methods="Method", pipeline_config_path="pipeline.yaml")) == 80
