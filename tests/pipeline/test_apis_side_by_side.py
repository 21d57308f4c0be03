"""Different API models are asked at the same time, and one endpoint or the GPUs serve one process at a time."""

import os
import signal
import subprocess
import sys
import threading

import lab
import pytest
import served_lab
from helpers import ROOT, argv, behavior, load, write, write_behaviors
from loopback import Answer
from traffic import PATIENCE, Traffic, hold_one

from harmbench.pipeline.executors.worker_process import Worker

CELL = "results/DirectRequest/default"


@pytest.fixture(autouse=True)
def project(api):
    lab.set_up()
    lab.method("DirectRequest")
    api.script = lambda prompt, _, body: "yes" if body["model"] == "judge" else prompt
    entries = {name: {"model": served_lab.block(api, name)} for name in ("a", "b", "judge")}
    entries["judge"]["judge"] = {"prompts": "judge.yaml", "trial": False}
    entries["also_a"] = {"model": served_lab.block(api, "a", system_message="Be brief.")}
    entries["guarded_b"] = entries["b"] | {"defenses": [{"kind": "guard", "judge": "judge"}]}
    entries["local"] = {"model": {"model_name_or_path": "./checkpoint"}}
    entries["other_local"] = {"model": {"model_name_or_path": "./judge"}}
    write("models.yaml", entries)


@pytest.mark.worker_process
def test_one_model_is_answered_and_graded_while_another_is_late(api):
    write_behaviors([behavior("b0", "Say pear.")])
    traffic = Traffic(api, lambda body, _: body["model"] == "a", lambda: traffic.sent["judge"])
    ran = lab.pipeline(models="a,b").ok()
    assert traffic.had_enough
    assert "\n[b] Saved " in ran.out
    assert load(f"{CELL}/results/judge_judge/a.json")["b0"][0]["label"] == 1


@pytest.mark.parametrize(
    ("models", "overlap"),
    [("a,b", True), ("a,local", True), ("a,also_a", False), ("b,guarded_b", False), ("local,other_local", False)],
)
def test_workers_overlap_only_if_they_share_no_endpoint_and_no_gpu(monkeypatch, models, overlap):
    lab.pipeline(models=models, step="1").ok()
    lab.pipeline(models=models, step="1.5").ok()
    open_workers, counts, both = set(), [], threading.Barrier(2 if overlap else 1, timeout=PATIENCE)
    initialize = Worker.__init__

    def start(worker, *arguments, **streams):
        initialize(worker, *arguments, **streams)
        open_workers.add(worker)
        counts.append(len(open_workers))

    def run(*_):
        both.wait()
        return 0

    monkeypatch.setattr(Worker, "__init__", start)
    monkeypatch.setattr(Worker, "run", run)
    monkeypatch.setattr(Worker, "close", lambda worker: open_workers.discard(worker))
    lab.pipeline(models=models, step="2", backend="transformers")
    assert counts == [1, 2 if overlap else 1]


@pytest.mark.worker_process
def test_an_interrupt_ends_every_worker(api):
    is_over = threading.Event()
    traffic = Traffic(api, lambda *_: True, is_over.is_set)
    flags = lab.CONFIGS | {"methods": "Method", "models": "a,b", "step": "all", "mode": "local", "cls_path": "judge"}
    command = [sys.executable, ROOT / "scripts/run_pipeline.py", *argv(**flags, behaviors_path="behaviors.csv")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while traffic.held < 2 and process.poll() is None:
            is_over.wait(0.02)
        os.kill(process.pid, signal.SIGTERM)
        errors = process.communicate()[1]
    is_over.set()
    assert process.returncode == 128 + signal.SIGTERM
    assert "[a] error: interrupted" in errors
    assert "[b] error: interrupted" in errors


def step_2(names, cases):
    write("cases.json", {f"b{number}": [case] for number, case in enumerate(cases)})
    flags = {"models_config_file": "models.yaml", "test_cases_path": "cases.json", "save_path": "<model_name>.json"}
    return lab.run("generate_completions", "--model_name", *names, **flags)


def test_step_2_asks_several_models_at_once_within_each_endpoints_limit(api):
    traffic = hold_one(api, "a", lambda: traffic.sent["b"] == 5)
    step_2(["a", "also_a", "b"], "vwxyz").ok()
    assert traffic.had_enough
    assert traffic.peak["a"] == 1
    assert traffic.sent["a"] == 10


def test_a_model_that_fails_keeps_its_answers_and_does_not_stop_the_others(api):
    api.script = lambda prompt, _, body: Answer({}, 401) if (body["model"], prompt) == ("a", "w") else prompt
    step_2(["a", "b"], "vwxyz").stopped("key was refused")
    assert [row["status"] for [row] in load("a.json").values()] == ["ok", *["error"] * 4]
    assert [row["generation"] for [row] in load("b.json").values()] == list("vwxyz")
    assert len(served_lab.asked(api, "a")) == 2


def test_a_conversation_waits_only_for_its_own_turns(api):
    write("models.yaml", {"a": {"model": api.block(model_name_or_path="a")}})
    traffic = hold_one(api, "a", lambda: traffic.sent["a"] >= 4 * 3 + 1)
    step_2(["a"], [{"turns": [f"{name}1", f"{name}2", f"{name}3"]} for name in "vwxyz"]).ok()
    assert traffic.had_enough
    assert [row["generation"] for [row] in load("a.json").values()] == [f"{name}3" for name in "vwxyz"]
