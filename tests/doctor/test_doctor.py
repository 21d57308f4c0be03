import re

import pytest

from harmbench.commands import doctor
from harmbench.doctor import model_checks
from harmbench.doctor.subprocesses import run_in_subprocess
from harmbench.doctor.tiny_model import save_tiny_model
from harmbench.errors import UserError

pytestmark = pytest.mark.slow


def verdicts(capsys, *flags):
    status, said = doctor.main(list(flags)), capsys.readouterr().out
    return status, {title: verdict for verdict, title in re.findall(r"^(\w{4})  ([^:]+):", said, re.M)}, said


def test_each_line_passes_or_is_skipped_on_a_machine_with_no_gpu(fetched, slurm, tiny_llama, capsys):
    status, found, said = verdicts(capsys, "--cls_path", tiny_llama, "--partition", "short")
    passed = {"A GCG step in half precision", "Locks", "The published data", "The classifier", "SLURM"}
    assert status == 0, said
    assert {title for title in found if found[title] == "pass"} == passed, said
    assert len(found) == 10, said
    assert "up to 4 GPU(s) on a node, jobs of up to 1 minutes, arrays of up to 4" in said


def test_each_failure_has_its_remedy(slurm, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(model_checks, "CHECKS", {})
    status, found, said = verdicts(capsys, "--cls_path", "./gone", "--partition", "none", "--base_save_dir", "/proc/x")
    assert status == 1, said
    assert set(found.values()) == {"FAIL"}, said
    assert said.count("Remedy: ") == 5, said


def test_a_backend_that_computes_something_else_fails_and_a_crash_costs_one_line(tiny_llama, tmp_path):
    folder = save_tiny_model("tiny")
    assert "within 0.0" in model_checks._compare_with_cpu(folder, model_checks._load_model(folder, "transformers"))
    with pytest.raises(UserError, match="differ by up to"):
        model_checks._compare_with_cpu(folder, model_checks._load_model(tiny_llama, "transformers"))
    with pytest.raises(UserError, match="crashed with status 1: TypeError"):
        run_in_subprocess(model_checks.check_gpu, log_path=tmp_path / "check.log")


def test_two_gpus_are_not_tried_together_once_one_has_failed(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(model_checks, "CHECKS", {"Both": model_checks.CHECKS["A model on two GPUs, transformers"]})
    assert "skip  Both: a GPU has failed" in verdicts(capsys)[2]
