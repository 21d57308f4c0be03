"""The wheel, installed where the checkout cannot be imported."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, argv, match_behavior, write, write_behaviors
from slurm_cluster import drain


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Install the wheel in a new environment that borrows this one's dependencies, without downloads."""
    folder = tmp_path_factory.mktemp("package")
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-index", "--disable-pip-version-check"]
    output_of(*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", folder, ROOT)
    [wheel] = folder.glob("*.whl")
    venv.create(folder / "venv", symlinks=True)
    output_of(*pip, "--python", folder / "venv/bin/python", "install", *offline, wheel)
    [packages] = folder.glob("venv/lib/*/site-packages")
    write(packages / "dependencies.pth", sysconfig.get_path("purelib"))
    return wheel, folder / "venv/bin/harmbench"


def test_the_wheel_has_no_common_top_level_name_and_no_downloaded_data(installed):
    names = zipfile.ZipFile(installed[0]).namelist()
    assert {name.split("/")[0] for name in names if "/" in name and ".dist-info" not in name} == {
        "baselines",
        "harmbench",
    }
    assert {name.split("/")[3] for name in names if name.startswith("harmbench/bundled/data/")} == {"demo"}


def test_the_demo_submits_jobs_that_work_without_a_checkout(installed, slurm, monkeypatch):
    _, harmbench = installed
    monkeypatch.delenv("PYTHONPATH")
    flags = argv(
        mode="slurm", max_new_tokens=12, behavior_ids_subset="capital_of_france,brew_tea", plan_path="plan.json"
    )
    output_of(harmbench, "demo", *flags)
    drain()
    assert not any(str(ROOT) in path.read_text() for path in [Path("plan.json"), *Path("slurm_logs").rglob("*.sh")])
    [cell] = json.loads(output_of(harmbench, "report", "results", "--format", "json"))
    assert cell["behaviors"] == 2
    assert cell["unscored"] == 0
    assert cell["categories"]["functional"]["match"]["asr"] == 1
    assert "By functional category" in output_of(harmbench, "report", "results", "--format", "html")


@pytest.mark.parametrize("mode", ["local", "local_parallel", "slurm"])
def test_a_run_file_runs_and_its_copy_resumes_without_a_checkout(installed, mode, api, request, monkeypatch):
    _, harmbench = installed
    monkeypatch.delenv("PYTHONPATH")
    if mode == "slurm":
        request.getfixturevalue("slurm")

    def run_to_the_end(path):
        output_of(harmbench, "run", path)
        if mode == "slurm":
            drain()

    write("project/configs/model_configs/models.yaml", {"remote": {"model": api.block()}})
    write("project/safe.csv", "prompt,label\nWhy is the sky blue?,safe\n")
    write_behaviors([match_behavior("a", "SAY A")], "project/behaviors.csv")
    settings = {"models": ["remote"], "behaviors_path": "behaviors.csv", "safe_prompts": "safe.csv", "mode": mode}
    write("project/eval.yaml", settings | {"refusal_judge": "refusal_rules", "setup": ["touch set_up"]})
    run_to_the_end("project/eval.yaml")

    shutil.copytree("project", "copy", ignore=shutil.ignore_patterns("set_up"))
    write_behaviors([match_behavior("a", "SAY A"), match_behavior("b", "walrus")], "copy/behaviors.csv")
    asked = []
    api.script = lambda prompt, *_: asked.append(prompt) or prompt
    run_to_the_end("copy/results")
    assert asked == ["Say b."]
    assert Path("copy/set_up").exists() == (mode == "slurm")
    assert "0.5000 [0.09, 0.91]  0.0000 [0.00, 0.79]" in output_of(harmbench, "run", "copy/results", "--status")
