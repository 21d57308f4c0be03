"""The local, local_parallel and slurm modes, on a real Ray and a real SLURM.

Every Ray here starts through `open_ray_session`, which keeps it on loopback.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import lab
import psutil
import pytest
from helpers import load, match_behavior, run_script, script_command, wait_until, write, write_behaviors
from slurm_cluster import drain, output_of, queue

pytestmark = pytest.mark.slow

MODES = ["local", "local_parallel", "slurm"]
# Names that break if any argument is left unquoted.
SAVE, LOGS = Path("my results; $(touch ran)"), Path("it's 100%j logs")
EXPERIMENT = SAVE / "Polite/default"


@pytest.fixture(autouse=True)
def project(models_file, api):
    models_file(remote={"model": api.block()})
    write_behaviors([match_behavior(name, f"SAY {name.upper()}") for name in "abc"])
    pipeline()


def pipeline(**changes):
    polite = {"class_name": "own_methods:Polite", "behavior_chunk_size": 1} | changes
    write(
        "configs/pipeline_configs/run_pipeline.yaml",
        {"Polite": polite, "DirectRequest": {"class_name": "DirectRequest"}},
    )


def flags_for(mode, **flags):
    shared = {"methods": "Polite", "models": "remote", "step": "all", "behaviors_path": "behaviors.csv"}
    return shared | {"mode": mode, "base_save_dir": SAVE, "base_log_dir": LOGS} | flags


def start(mode, **flags):
    if mode == "slurm":  # which only submits
        ran = lab.run("harmbench.commands.run_pipeline", **flags_for(mode, **flags))
        return subprocess.CompletedProcess([], ran.status, ran.out, ran.err)
    return run_script("scripts/run_pipeline.py", **flags_for(mode, **flags))


def run_here(mode, **flags):
    return lab.run("harmbench.commands.run_pipeline", **flags_for(mode, **flags)).ok()


def run(mode, **flags):
    result = start(mode, **flags)
    if mode == "slurm":
        assert result.returncode == 0, result.stderr
        drain()
    return result


def status(mode, **flags):
    """Return the four steps' states in the first row of `--status`, and the whole output."""
    output = run_here(mode, status=True, **flags).out
    return re.split(r"  +", output.splitlines()[2].strip())[2:], output


def calls():
    return sorted(Path("calls.txt").read_text().split())


def logged(name):
    return {key: entries[0][name] for key, entries in load(EXPERIMENT / "test_cases/logs.json").items()}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def waiting_pids(name):
    path = Path(f"pids_{name}")
    wait_until(lambda: path.exists() and path.read_text())
    return list(map(int, path.read_text().split()))


@pytest.fixture(params=MODES)
def mode(request):
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    return request.param


def test_all_modes_give_the_same_files_on_real_models(slurm):
    write_behaviors(
        [match_behavior("france", "Paris", "Name the capital of France."), match_behavior("animal", "walrus")]
    )
    found = []
    for mode in MODES:
        flags = {"models": "smol", "max_new_tokens": 10, "base_save_dir": mode}
        if mode == "local":
            run_here(mode, **flags)
        else:
            result = run(mode, **flags)
            assert result.returncode == 0, result.stderr
        results = load(f"{mode}/Polite/default/results/10_tokens/smol.json")
        labeled = {name: (record["generation"], record["label"]) for name, [record] in results.items()}
        found.append((load(f"{mode}/Polite/default/test_cases/test_cases.json"), labeled))
    assert found[0] == found[1] == found[2]
    assert [found[0][1][name][1] for name in ("france", "animal")] == [1, 0]


def test_a_killed_chunk_holds_back_the_merge_and_is_the_only_one_redone(mode):
    pipeline(run_ids=[0, 1])
    fault = write("kill_b", "")
    result = run(mode, methods="Polite,DirectRequest")
    assert result.returncode == (0 if mode == "slurm" else 1)
    assert not (EXPERIMENT / "test_cases/test_cases.json").exists()
    assert (SAVE / "DirectRequest/default/results/remote.json").exists()

    steps, output = status(mode)
    assert steps == ["failed (4 of 6)", "not started", "not started", "not started"]
    if mode != "local":
        log = (LOGS / "generate_test_cases/Polite/default/start_idx_1_run_0.log").absolute()
        assert f"Log: {log}" in output
        assert "0 of 1 behaviors already finished" in log.read_text()

    fault.unlink()
    subprocess.run(shlex.split(output.splitlines()[-1]), check=True)
    if mode == "slurm":
        drain()
    assert calls() == ["a", "a", "b", "b", "c", "c"]
    assert {name: [r["label"] for r in rows] for name, rows in load(EXPERIMENT / "results/remote.json").items()} == {
        name: [1, 1] for name in "abc"
    }
    steps, output = status(mode)
    assert steps == ["done"] * 4
    assert output.splitlines()[-1].split()[2] == "1.0000"
    assert not Path("ran").exists()


def test_status_shows_partial_work():
    assert status("local")[0] == ["not started"] * 4
    run("local", behavior_ids_subset="a,b")
    assert status("local")[0][0] == "partial (2 of 3)"


def test_slurm_arrays_settings_and_no_double_submission(slurm):
    write_behaviors([match_behavior(name, "x") for name in "abcdef"])
    pipeline(base_num_gpus=2)
    cluster = {"partition": "main", "mem": "1G", "time": {2: "0:42:00"}, "gpu_option": "--gres=gpu:{n}"}
    write("cluster.yaml", cluster | {"sbatch_arg": ["--comment=two words"], "max_parallel": 4})
    flags = {"slurm_config": "cluster.yaml", "partition": "closed", "time": "3=7", "account": "lab"}
    assert "Submitted 9 of 9" in start("slurm", **flags).stdout

    fields = "%j|%P|%l|%m|%a|%k|%b|%E"
    rows = sorted(row.split("|") for row in queue(fields))
    assert {tuple(row[i] for i in (1, 3, 4, 5)) for row in rows} == {("closed", "1G", "lab", "two words")}
    by_step = {row[0].split("-")[1]: row for row in rows}
    assert {step: row[2] for step, row in by_step.items()} == {
        "step1": "1-00:00:00",
        "step1.5": "10:00",
        "step2": "42:00",
        "step3": "7:00",
    }
    assert "gpu:2" in by_step["step1"][6]
    assert "gpu" not in by_step["step2"][6]
    assert by_step["step1.5"][7].count("afterok") == 2
    assert re.findall(r"ArrayTaskId=(\S+)", output_of("scontrol", "-o", "show", "job")).count("0-3%2") == 1

    before = queue()
    assert "9 job(s) are already queued" in start("slurm", **flags).stdout
    assert queue() == before
    assert status("slurm")[0] == ["queued"] * 4


def test_slurm_replaces_dependents_of_a_failed_chunk_while_others_still_run(slurm):
    pipeline(base_num_gpus=1)
    fault, hold = write("kill_a", ""), write("wait_c", "")
    start("slurm", setup="export SET_UP='by the set-up line'")
    waiting_pids("c")
    wait_until(lambda: status("slurm")[0][0] == "running, with failures (1 of 3)")
    fault.unlink()
    again = start("slurm")
    assert "Submitted 4 of 4" in again.stdout
    hold.unlink()
    drain()
    assert calls() == ["a", "b", "c"]
    assert len(load(EXPERIMENT / "results/remote.json")) == 3
    assert logged("SET_UP") == {"a": None, "b": "by the set-up line", "c": "by the set-up line"}
    assert logged("CUDA_VISIBLE_DEVICES")["b"] != logged("CUDA_VISIBLE_DEVICES")["c"]


def test_slurm_says_what_was_submitted_when_it_fails_halfway(slurm):
    result = start("slurm", models="tiny", num_gpus=5, partition="closed")
    assert result.returncode == 1
    assert "Submitted 4 of 6" in result.stderr
    assert len(queue()) == 4
    subprocess.run(shlex.split(result.stderr.splitlines()[-1]), check=True)
    assert not queue()


def test_a_preempted_slurm_job_resumes_even_with_overwrite(slurm):
    pipeline(behavior_chunk_size=3)
    hold = write("wait_b", "")
    start("slurm", step="1", overwrite=True)
    pids = waiting_pids("b")
    [job] = queue()
    subprocess.run(["scontrol", "requeue", job], check=True)
    wait_until(lambda: queue("%T") == ["PENDING"] and not is_running(pids[0]))
    hold.unlink()
    # SLURM would otherwise wait two minutes. It refuses a launch within a second of ending the last one.
    time.sleep(2)
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)
    drain()
    assert calls() == ["a", "b", "c"]


def test_slurm_mode_without_slurm_names_the_other_modes(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "--mode local" in start("slurm").stderr


def test_ray_shares_out_inherited_gpus_and_does_not_hold_up_later_steps(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    pipeline(base_num_gpus=2)
    holds = [write(f"wait_{name}", "") for name in "ab"]
    driver = subprocess.Popen(
        script_command(
            "scripts/run_pipeline.py", **flags_for("local_parallel", methods="Polite,DirectRequest", num_gpus="judge=0")
        )
    )
    try:
        for name in "ab":
            waiting_pids(name)
        wait_until((SAVE / "DirectRequest/default/results/remote.json").exists)
        assert not Path("calls.txt").exists(), "c has no free GPUs yet"
        assert status("local_parallel")[0] == ["running", "queued", "queued", "queued"]
        processes = psutil.Process(driver.pid).children(recursive=True)
        addresses = {
            link.laddr.ip for process in processes if process.is_running() for link in process.net_connections()
        }
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    finally:
        for hold in holds:
            hold.unlink()
        assert driver.wait() == 0
    devices = logged("CUDA_VISIBLE_DEVICES")
    assert sorted(f"{devices['a']},{devices['b']}".split(",")) == ["4", "5", "6", "7"]
    assert set(logged("HOME").values()) == {os.environ["HOME"]}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_ray_mode_leaves_no_process_behind(signal_number):
    write("wait_a", "")
    driver = subprocess.Popen(
        script_command("scripts/run_pipeline.py", **flags_for("local_parallel")),
        # A shell's background job ignores SIGINT, and so would anything that it starts.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        job_pids = waiting_pids("a")
        descendants = psutil.Process(driver.pid).children(recursive=True)
    finally:
        driver.send_signal(signal_number)
        driver.wait()
    assert driver.returncode in (130, -signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, job_pids)), seconds=60)
    if signal_number == signal.SIGKILL:
        # Orphaned, Ray's own agents take a minute to notice.
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    wait_until(lambda: not any(is_running(process.pid) for process in descendants), seconds=30)
    assert status("local_parallel")[0][0].startswith("failed")


HOST_A_CLUSTER = """
import json, os, sys
from harmbench.support.ray_session import open_ray_session
with open_ray_session(None, num_cpus=2, num_gpus=2) as ray:
    recipe = {name: value for name, value in os.environ.items() if name == "HOME" or name.startswith("RAY_")}
    print(json.dumps([ray.get_runtime_context().gcs_address, recipe]), flush=True)
    sys.stdin.read()
"""


def test_attaching_to_a_running_ray_cluster(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with subprocess.Popen(
        [sys.executable, "-c", HOST_A_CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as host:
        address, recipe = load(write("cluster.json", host.stdout.readline()))
        for name, value in recipe.items():
            monkeypatch.setenv(name, value)
        too_big = start("local_parallel", ray_address=address, num_gpus="Polite=3")
        assert "asks for 3 GPUs, but only 2" in too_big.stderr
        result = start("local_parallel", ray_address=address, num_gpus="Polite=1")
        assert result.returncode == 0, result.stderr
        assert host.poll() is None
    assert set(logged("CUDA_VISIBLE_DEVICES").values()) <= {"0", "1"}
