"""Kills, a full disk and rival jobs never leave a file that looks complete and is not."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, argv, load, match_behavior, write_behaviors

pytestmark = pytest.mark.slow

CASES, COMPLETIONS = "run/test_cases/test_cases.json", "run/completions/m.json"
METHOD = {"method_name": "own_methods:Polite", "save_dir": "run/test_cases"}
STEPS = {
    "generate_test_cases": METHOD,
    "merge_test_cases": METHOD,
    "generate_completions": {"model_name": "smollm2_135m", "test_cases_path": CASES, "save_path": COMPLETIONS},
    "evaluate_completions": {
        "cls_path": "demo_judge",
        "completions_path": COMPLETIONS,
        "save_path": "run/results/m.json",
    },
}


def start(step, fault="none", amount=0):
    flags = argv(behaviors_path="behaviors.csv", **STEPS[step])
    command = [sys.executable, ROOT / "tests/faulty_step.py", step, fault, str(amount), *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run(step, *fault):
    process = start(step, *fault)
    return *process.communicate(), process.returncode


def files():
    return {path: load(path) for path in Path("run").rglob("*.json")}


@pytest.fixture(params=STEPS)
def scene(request):
    """Return the step, its number of file operations, its expected files, and a way to undo it."""
    write_behaviors([match_behavior(name, "SAY") for name in "abcd"])
    Path("run").mkdir()
    for earlier in list(STEPS)[: list(STEPS).index(request.param)]:
        assert run(earlier)[2] == 0
    shutil.copytree("run", "before")
    output, errors, status = run(request.param)
    assert status == 0, errors

    def rewind():
        shutil.rmtree("run")
        shutil.copytree("before", "run")

    return request.param, int(output.split()[-1]), files(), rewind


def assert_recovers(step, expected):
    assert all(content == expected[path] for path, content in files().items())
    assert run(step)[2] == 0
    assert files() == expected


def test_kill_9_at_random_moments(scene):
    step, operations, expected, rewind = scene
    for moment in [operations - 1, *random.Random(step).sample(range(1, operations), 4)]:
        rewind()
        assert run(step, "kill", moment)[2] == -9
        assert_recovers(step, expected)


def test_a_full_disk(scene):
    step, _, expected, rewind = scene
    rewind()
    new = [path for path in expected if not path.exists()]
    assert run(step)[2] == 0
    largest = max(path.stat().st_size for path in new)
    for room in (largest // 4, largest - 1):
        rewind()
        _, errors, status = run(step, "disk", room)
        assert status == 1
        assert "error: Cannot write" in errors
        assert_recovers(step, expected)


def test_two_jobs_on_one_output(scene):
    step, _, expected, rewind = scene
    rewind()
    rivals = [start(step, "slow", milliseconds) for milliseconds in (7, 11)]
    for rival in rivals:
        _, errors = rival.communicate()
        assert rival.returncode == 0, errors
    assert files() == expected
