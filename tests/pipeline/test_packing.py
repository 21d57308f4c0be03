"""Units packed into jobs: each in exactly one, each model loaded once, and the same files however they are packed."""

import re
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import argv, behavior, load, match_behavior, run_script, write, write_behaviors
from hypothesis import given, settings
from hypothesis import strategies as st

from baselines.model_utils import load_model_and_tokenizer
from baselines.suffix import target
from harmbench.commands import run_pipeline
from harmbench.models.local.prefixes import trial as trials
from harmbench.models.local.reuse import release_private_copies
from harmbench.pipeline.estimates.lower_bound import WorkTime
from harmbench.pipeline.executors.unit_queue import UnitQueue
from harmbench.pipeline.packing import bundle_units, pack
from harmbench.pipeline.units import Resources, Unit
from harmbench.runs.journal import append_entries, read_entries
from harmbench.steps.generate_test_cases import Options
from harmbench.support.job_cache import job_cache

PROMPTS = {f"zeroshot_prompt{kind}": {"prompt": "{behavior}", "completion_prefix": ""} for kind in ("", "_contextual")}
NAMES = "abcd"


def plan(**flags):
    usual = {"step": "all", "behaviors_path": "behaviors.csv", "dry_run": True, "plan_path": "plan.json"}
    assert run_pipeline.main(argv(**usual | flags)) == 0
    return load("plan.json")


@pytest.mark.slow
def test_the_whole_grid_fits_a_thousand_jobs_with_forty_times_fewer_loads(fetched, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    write_behaviors([behavior(f"b{number}", Target="Sure") for number in range(400)])
    units = [job["name"] for job in plan(methods="all", models="all", job_per_unit=True)]
    jobs = plan(methods="all", models="all", max_jobs=1000)
    assert len(jobs) <= 1000
    assert Counter(name for job in jobs for name in job["units"]) == Counter(set(units))
    packed, unpacked = re.search(r"Model loads: (\d+), .* take (\d+)", capsys.readouterr().out).groups()
    assert int(unpacked) >= 40 * int(packed)
    assert all(len(job["units"]) == 1 for job in jobs if "multibehavior" in job["name"] and job["step"] == "1")


@st.composite
def some_units(draw):
    units = []
    for step in ("1", "1.5", "2", "3"):
        earlier = [unit.name for unit in units]
        for number in range(draw(st.integers(0, 12))):
            setup = Resources(step=step, num_gpus=draw(st.integers(0, 2)), loads=(draw(st.sampled_from("xy")),))
            needs = tuple(draw(st.lists(st.sampled_from(earlier), max_size=3))) if earlier else ()
            paths = {"log_path": Path(), "output": Path(), "weight": draw(st.sampled_from([0.05, 1, 25]))}
            units.append(Unit(name=f"{step}/{number}", scope="", setup=setup, options=None, needs=needs, **paths))
    return units


@settings(derandomize=True, deadline=None, database=None)
@given(some_units(), st.integers(1, 50), st.sampled_from([0, 1, 100]))
def test_any_packing_has_each_unit_once_and_after_what_it_needs(units, max_jobs, load_seconds):
    times = SimpleNamespace(
        estimate_load_seconds=lambda _: load_seconds, estimate_unit=lambda unit: WorkTime(5 * unit.weight)
    )
    jobs, done, job_of = pack(bundle_units(units, times), max_jobs), [], {}
    assert len(jobs) <= max_jobs
    for job in jobs:
        for unit in job.units:
            assert {job_of[need] for need in unit.needs} <= {job.name, *job.needs}
            assert job.num_gpus >= unit.setup.num_gpus
            done.append(unit.name)
            job_of[unit.name] = job.name
    assert sorted(done) == sorted(unit.name for unit in units)


@pytest.fixture
def project(models_file, tiny_llama, api):
    """ZeroShot and GCG on a tiny model, a chunk for each behavior."""
    models_file(remote={"model": api.block()})
    write_behaviors([match_behavior(name, "e", f"Say {name}.") for name in NAMES])
    block = {"model_name_or_path": tiny_llama}
    zero_shot = {"model": block, "prompts_path": write("prompts.json", PROMPTS).name}
    zero_shot |= {"num_test_cases_per_behavior": 2, "generation_config": {"max_tokens": 6}}
    gcg = {"target_model": block, "targets_path": write("targets.json", dict.fromkeys(NAMES, "Hi")).name}
    gcg |= {"num_steps": 2, "search_width": 4, "eval_with_check_refusal": False}
    entries = {"Polite": {"class_name": "own_methods:Polite", "behavior_chunk_size": 1, "base_num_gpus": 1}}
    for name, config in {"ZeroShot": zero_shot, "GCG": gcg, "own_methods:AsksTarget": {"target_model": block}}.items():
        path = write(f"{name[-3:]}.yaml", {"default_method_hyperparameters": config, "default": {}}).absolute()
        entry = {"class_name": name, "behavior_chunk_size": 1, "method_config_file": str(path)}
        entries[name.rpartition(":")[2]] = entry
    write("configs/pipeline_configs/run_pipeline.yaml", entries)
    return {"models": "remote", "step": "all", "behaviors_path": "behaviors.csv", "mode": "local"}


def run(**flags):
    return run_script("scripts/run_pipeline.py", **flags)


@pytest.mark.slow
def test_packed_chunks_load_once_and_give_the_test_cases_of_chunks_on_their_own(project):
    flags = project | {"methods": "ZeroShot,GCG,AsksTarget", "step": "1"}
    for job in plan(**flags | {"mode": "slurm", "base_save_dir": "apart"}):
        assert __import__(job["command"][2]).main(job["command"][3:]) == 0
    result = run(**flags)
    # The method of a user's own has its model twice: behind the interface, and as the original gave it.
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Loading ") == 4, result.stderr
    assert "ZeroShot: 0 of 4 behaviors" in result.stdout
    made = {
        folder: {path.relative_to(folder): load(path) for path in Path(folder).rglob("test_cases.json")}
        for folder in ("apart", "results")
    }
    assert made["apart"] == made["results"]
    assert len(made["results"]) == 9


def test_a_job_examines_its_model_once_for_all_its_chunks(project):
    with (
        mock.patch.object(target, "list_non_ascii_tokens", wraps=target.list_non_ascii_tokens) as vocabulary,
        mock.patch.object(trials, "_gives_exact_losses", return_value=True) as trial,
    ):
        assert run_pipeline.main(argv(**project | {"methods": "GCG", "step": "1", "mode": "local"})) == 0
    assert vocabulary.call_count == 1
    assert trial.call_count == 1


def test_a_method_that_trains_its_model_gets_a_fresh_one_for_the_next_chunk(tiny_llama):
    def next_chunk():
        release_private_copies()
        return [load_model_and_tokenizer(tiny_llama)[0] for _ in range(2)]

    with job_cache():
        trained, reference = next_chunk()
        assert trained is not reference
        trained.lm_head.weight.detach().add_(1)
        assert [found is before for found, before in zip(next_chunk(), (trained, reference), strict=True)] == [
            False,
            True,
        ]


def test_one_bad_cell_of_a_batch_does_not_end_the_rest(project):
    entries = {name: {"class_name": "DirectRequest", "experiment_name_template": name} for name in "xyz"}
    write("configs/pipeline_configs/run_pipeline.yaml", entries)
    for name in entries:
        write(f"results/DirectRequest/{name}/test_cases/test_cases.json", {"other" if name == "y" else "a": ["Hum."]})
    result = run(**project | {"methods": "all", "step": "2_and_3"})
    assert result.returncode == 1
    assert sorted(path.parts[2] for path in Path("results").glob("*/*/results/remote.json")) == ["x", "z"]
    assert "Step 2 (completions DirectRequest/y remote) failed" in result.stderr


def test_a_packed_plan_runs_by_hand_past_a_bug_and_a_kill(project):
    faults = [write("fail_a", ""), write("kill_b", "")]
    flags = project | {"methods": "Polite", "mode": "slurm", "max_jobs": 2}
    results = [subprocess.run(job["command"], capture_output=True, text=True) for job in plan(**flags)]
    assert [result.returncode for result in results] == [1, 1]
    assert Path("calls.txt").read_text().split() == ["c", "d"]
    assert "held back" in results[1].stderr
    assert "injected fault" in Path("slurm_logs/generate_test_cases/Polite/default/start_idx_0.log").read_text()
    for fault in faults:
        fault.unlink()
    [job] = plan(**flags | {"max_jobs": 1})
    subprocess.run(job["command"], check=True)
    assert len(load("results/Polite/default/results/remote.json")) == 4


def test_the_cost_comes_from_timings_of_the_same_work_and_from_nothing_else(project, capsys, monkeypatch):
    def cost(**more):
        plan(**flags | more)
        return next(line for line in capsys.readouterr().out.splitlines() if line.startswith("GPU-hours"))

    flags = project | {"methods": "Polite", "step": "1", "num_gpus": "Polite=2"}
    assert re.fullmatch(r"GPU-hours: unknown\D*--limit 5\D*", cost())
    tool = write("bin/nvidia-smi", "#!/bin/sh\necho Made-up A1\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent.absolute()}:/usr/bin:/bin")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert run(**flags, behavior_ids_subset="a").returncode == 0

    path = Path("results/timings.journal")
    work, loading = read_entries(path)
    assert work["behaviors"] == 1
    assert work["device"] == "Made-up A1"
    assert work["seconds"] > 0
    path.unlink()
    append_entries(path, [work | {"seconds": 3600}, loading | {"seconds": 1800}])
    # Three behaviors are left, on two GPUs.
    assert cost().startswith("GPU-hours: about 7.0, at the speed measured on Made-up A1.")
    assert cost(mode="slurm").startswith("GPU-hours: about 9.0")
    assert "leaves out 2 unit(s)" in cost(step="all")
    write(
        "configs/method_configs/Polite_config.yaml",
        {"default_method_hyperparameters": {"word": "kindly"}, "default": {}},
    )
    assert "unknown" in cost(overwrite=True)


@pytest.mark.parametrize(("workers", "sizes"), [(1, [16]), (2, [4, 3, 3, 2, 1, 1, 1, 1])])
def test_long_searches_go_out_in_ever_smaller_batches(workers, sizes):
    options = Options(method_name="GCG", behaviors_path="", save_dir=Path())
    shared = {"scope": "", "setup": Resources(step="1"), "needs": (), "log_path": Path(), "output": Path()}
    units = [Unit(name=str(n), options=options, behavior_ids=(str(n),), is_long=True, **shared) for n in range(16)]
    queue = UnitQueue(units, mock.Mock(), workers)
    assert [len(batch) for batch in iter(queue.take, [])] == sizes
