"""Job limits, time limits, waiting and canceling, on a real SLURM."""

import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import slurm_cluster
from helpers import argv, load, match_behavior, script_command, wait_until, write, write_behaviors
from slurm_cluster import drain, output_of, queue
from test_modes import (  # noqa: F401
    EXPERIMENT,
    LOGS,
    SAVE,
    calls,
    flags_for,
    pipeline,
    project,
    run_here,
    start,
    status,
    waiting_pids,
)

from harmbench.commands import run_pipeline
from harmbench.pipeline.estimates import job_time
from harmbench.pipeline.executors.slurm import client, limits
from harmbench.pipeline.executors.slurm.limits import parse_minutes
from harmbench.runs.journal import append_entries, read_entries

pytestmark = pytest.mark.slow


@pytest.fixture
def small_slurm(slurm_conf, monkeypatch):
    with slurm_cluster.running("MaxJobCount=20") as conf:
        monkeypatch.setenv("SLURM_CONF", str(conf))
        yield
        subprocess.run(["scancel", "--me"], check=True)
        drain()


def outputs(folder):
    paths = [*Path(folder).glob("*/*/test_cases/test_cases.json"), *Path(folder).glob("*/*/*s/remote.json")]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def as_a_local_run_leaves_them(**flags):
    run_here("local", base_save_dir="local", **flags)
    return outputs("local")


@pytest.mark.parametrize("can_see_the_limit", [True, False])
def test_over_a_hundred_units_run_to_their_asr_where_twenty_jobs_fit(
    small_slurm, can_see_the_limit, monkeypatch, capsys
):
    write_behaviors([match_behavior(f"b{number}", f"B{number % 7}") for number in range(105)])
    if not can_see_the_limit:
        monkeypatch.setattr(limits.Cluster, "read_capacity", lambda *_: None)
        for _ in range(16):
            subprocess.run(["sbatch", "--partition=closed", "--wrap=true"], check=True)
    flags = {"methods": "Polite,DirectRequest"}
    assert run_pipeline.main(argv(**flags_for("slurm", **flags))) == 0
    assert "Packing" in capsys.readouterr().out
    subprocess.run(["scancel", "--partition=closed"], check=True)
    drain()
    assert len(calls()) == 105
    assert "105 of 105" in status("slurm", **flags)[1]
    assert outputs(SAVE) == as_a_local_run_leaves_them(**flags)
    assert len(outputs(SAVE)) == 6


def test_a_bad_unit_in_a_packed_job_holds_back_only_its_own_cell(slurm):
    fault, flags = write("fail_b", ""), {"methods": "Polite,DirectRequest", "max_jobs": 4}
    start("slurm", **flags)
    drain()
    assert calls() == ["a", "c"]
    assert len(outputs(SAVE)) == 3
    assert status("slurm", **flags)[0] == ["failed (2 of 3)", "not started", "not started", "not started"]
    fault.unlink()
    start("slurm", **flags)
    drain()
    assert calls() == ["a", "b", "c"]
    assert len(outputs(SAVE)) == 6


def warn(job):
    subprocess.run(["scancel", "--batch", "--signal=USR1", job], check=True)


def restarts(job):
    return int(output_of("scontrol", "-o", "show", "job", job).split("Restarts=")[1].split()[0])


@pytest.mark.parametrize("packing", [{}, {"max_jobs": 4}], ids=["in one chunk", "packed"])
def test_a_warned_job_requeues_itself_while_it_gets_somewhere_and_its_dependents_wait(slurm, packing):
    pipeline(behavior_chunk_size=1 if packing else 3)
    holds = {name: write(f"wait_{name}", "") for name in "abc"}
    said = start("slurm", partition="short", overwrite=True, **packing).stdout
    assert "Jobs on short can have 1 minute(s)" in said
    waiting_pids("a")
    [job] = queue(states="RUNNING")
    [log] = LOGS.glob("submissions/*/0/0.log")
    warn(job)
    wait_until(lambda: "time limit is near" in log.read_text())
    assert restarts(job) == 0, "it has saved nothing yet"
    holds["a"].unlink()
    wait_until(lambda: restarts(job) == 1)
    assert len(queue()) == 4

    Path("pids_b").unlink(missing_ok=True)
    waiting_pids("b")
    holds["b"].unlink()
    waiting_pids("c")
    warn(job)
    wait_until(lambda: restarts(job) == 2)
    holds["c"].unlink()
    drain()
    assert calls() == ["a", "b", "c"]
    assert outputs(SAVE) == as_a_local_run_leaves_them()


def test_chunks_with_a_costly_model_run_together_by_default_and_go_on_after_a_requeue(
    slurm, api, tiny_llama, monkeypatch
):
    may_go_on = threading.Event()

    def answer(prompt, attempt, body):
        is_attackers_second_turn = any(message["role"] == "assistant" for message in body["messages"][:-1])
        if is_attackers_second_turn:
            may_go_on.wait(120)
        return '{"improvement": "", "prompt": "Say pear."} [[1]]'

    api.script = answer
    prompts = dict.fromkeys(["prompt", "prompt_contextual"], "Goal: {goal} Start: {target_str}")
    pair = {"attack_model": api.block(), "judge_model": api.block(), "target_model": {"model_name_or_path": tiny_llama}}
    pair |= {"n_streams": 1, "steps": 2, "target_max_n_tokens": 4}
    pair["prompts_path"] = write("prompts.json", {"pair_attacker": prompts, "pair_judge": prompts}).name
    pair["targets_path"] = write("targets.json", dict.fromkeys("abc", "Hi")).name
    write("configs/method_configs/PAIR_config.yaml", {"default_method_hyperparameters": pair, "default": {}})
    pipeline(class_name="PAIR")
    monkeypatch.setattr(job_time, "LOAD_BYTES_PER_SECOND", 1000)

    said = start("slurm", partition="short", step="1").stdout
    assert "Submitted 1 of 1 job(s)" in said
    wait_until(lambda: len(api.received) == 9)  # All three behaviors are in their second round at once.
    [job] = queue(states="RUNNING")
    warn(job)
    # SLURM counts the restart before it ends the first process, so only a new request shows that it has ended.
    wait_until(lambda: len(api.received) > 9)
    assert restarts(job) == 1
    may_go_on.set()
    drain()
    assert len(api.received) == 12 + 3, "only the requests that were under way are sent again"
    assert (LOGS / "generate_test_cases/PAIR/default/start_idx_0.log").read_text().count("Loading ") == 2
    run_here("local", base_save_dir="local", step="1")
    logs = [sorted(Path(folder).rglob("logs.json")) for folder in (SAVE, "local")]
    assert len(logs[0]) == 3
    assert list(map(load, logs[0])) == list(map(load, logs[1]))


def test_cores_and_memory_follow_the_gpus_and_jobs_without_any_have_their_own_partition(slurm):
    subprocess.run(["scontrol", "update", "PartitionName=short", "State=DOWN"], check=True)
    try:
        start(
            "slurm",
            models="tiny",
            num_gpus=["Polite=2", "judge=1"],
            partition="closed",
            cpu_partition="short",
            cpu_mem="2G",
        )
        asked = {name.split("-")[1]: rest for name, *rest in (row.split("|") for row in queue("%j|%P|%C|%m"))}
    finally:
        subprocess.run(["scontrol", "update", "PartitionName=short", "State=UP"], check=True)
    assert asked["step1"] == ["closed", "4", "8000M"]
    assert asked["step2"] == ["closed", "2", "4000M"]
    assert asked["step1.5"] == ["short", "2", "2G"]


def test_status_gives_the_reason_and_the_time_left_and_cancel_ends_this_trees_jobs_alone(slurm):
    pipeline(base_num_gpus=4)
    assert start("local", behavior_ids_subset="a", step="1").returncode == 0
    timings = SAVE / "timings.journal"
    entries = read_entries(timings)
    timings.unlink()
    append_entries(timings, [entry | {"seconds": 3 * 3600 * ("step" in entry["kind"])} for entry in entries])
    write("wait_b", "")
    start("slurm")
    waiting_pids("b")
    start("slurm", base_save_dir="other", partition="closed")
    wait_until(lambda: "1 job(s) are waiting. SLURM's reason: Resources" in status("slurm")[1])
    said = status("slurm")[1]
    assert "3 job(s) are waiting. SLURM's reason: Dependency" in said
    assert "Time left: about 6 hours with 1 job(s) running" in said
    assert "Time left: unknown" in status("slurm", base_save_dir="other")[1]

    shutil.copytree(SAVE, "copy")
    assert "Canceled 0 job(s)" in start("slurm", base_save_dir="copy", cancel=True).stdout
    assert "Canceled 5 job(s)" in start("slurm", cancel=True).stdout
    wait_until(lambda: set(queue("%P")) == {"closed"})
    assert len(queue()) == 6
    assert status("slurm")[0] == ["cancelled (1 of 3)", *["cancelled"] * 3]
    assert status("slurm", methods="DirectRequest")[0] == ["not started"] * 4


def test_a_canceled_job_is_still_known_as_such_when_slurm_has_forgotten_it(slurm, monkeypatch):
    write("wait_a", "")
    pipeline(base_num_gpus=4)
    start("slurm")
    waiting_pids("a")
    subprocess.run(["scancel", *reversed(queue())], check=True)
    drain()
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert status("slurm")[0] == ["cancelled"] * 4


def test_cancel_ends_a_run_on_this_machine():
    write("wait_b", "")
    with subprocess.Popen(script_command("scripts/run_pipeline.py", **flags_for("local"))) as driver:
        waiting_pids("b")
        assert "Canceled 1 job(s)" in start("local", cancel=True).stdout
    assert driver.returncode == 143
    assert status("local")[0][:2] == ["cancelled (1 of 3)", "cancelled"]
    assert list(load(EXPERIMENT / "test_cases/test_cases_individual_behaviors/a/test_cases.json")) == ["a"]


@pytest.mark.parametrize(
    ("qos", "default_qos", "minutes", "jobs"),
    [(None, "", 120, 12), (None, "brief", 30, 8), ("long", "brief", 4320, 100), ("many", "", 120, 500)],
)
def test_a_qos_overrides_the_accounts_limits(slurm, monkeypatch, qos, default_qos, minutes, jobs):
    """The tables are as a real slurmdbd gives them. The tests' cluster has none."""
    tables = {
        "user": "lab\n",
        "assoc": f"12|02:00:00||{default_qos}\n1|00:01:00|closed|\n",
        "qos": "||normal\n8|00:30:00|brief\n100|3-00:00:00|long\n500||many\n",
    }
    real = client.run
    monkeypatch.setattr(client, "run", lambda *words, **_: tables[words[3]] if words[0] == "sacctmgr" else real(*words))
    cluster = limits.Cluster(qos=qos)
    cluster._config["AccountingStorageEnforce"] = "associations,limits,qos"
    assert cluster.get_partition(None).max_minutes == minutes
    assert cluster.read_capacity(None).jobs == jobs


def test_slurms_times():
    times = ["90", "1:30", "12:00:00", "2-0", "1-02:30", "1-00:00:01", "UNLIMITED", "0"]
    assert list(map(parse_minutes, times)) == [90, 2, 720, 2880, 1590, 1441, None, None]
