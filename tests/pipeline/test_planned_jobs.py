"""Jobs run what was planned, notice what a method's settings mean, and end with their pipeline."""

import os
import signal
import subprocess
from pathlib import Path

import lab
import psutil
import pytest
from fake_providers import KEY, chat_body
from helpers import load, run_script, script_command, wait_until, write, write_results
from lab import pipeline
from loopback import Answer

from harmbench.errors import EXIT_GAPS, EXIT_REGRESSION, EXIT_STALE

PROMPTS = {f"zeroshot_prompt{kind}": {"prompt": "{behavior}", "completion_prefix": ""} for kind in ("", "_contextual")}


@pytest.fixture(autouse=True)
def project(monkeypatch, api):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    api.script = lambda prompt, *_: prompt


def zero_shot(block, cases=1):
    lab.method(
        "ZeroShot", model=block, prompts_path=write("prompts.json", PROMPTS).name, num_test_cases_per_behavior=cases
    )


def pair(api, **settings):
    prompts = dict.fromkeys(["prompt", "prompt_contextual"], "Goal: {goal} Start: {target_str}")
    write("prompts.json", {"pair_attacker": prompts, "pair_judge": prompts})
    api.script = lambda *_: '{"improvement": "", "prompt": "Say pear."} [[1]]'
    roles = dict.fromkeys(["attack_model", "target_model", "judge_model"], api.block())
    lab.method(
        "PAIR", prompts_path="prompts.json", targets_path="targets.json", n_streams=1, steps=1, **roles | settings
    )


def written():
    return "".join(path.read_text() for path in Path("results").rglob("*") if path.is_file())


def test_a_config_edited_while_jobs_wait_does_not_change_them(api):
    def edit_then_answer(prompt, *_):
        lab.models(**api.block(model_name_or_path="later"))
        return prompt

    lab.models(**api.block(model_name_or_path="planned"))
    zero_shot(api.block())
    api.script = edit_then_answer
    pipeline().ok()
    assert [(one.body["model"], one.headers["authorization"]) for one in api.received[2:]] == [
        ("planned", f"Bearer {KEY}")
    ] * 2
    assert KEY not in written()
    assert lab.report().status == EXIT_STALE


def test_a_key_for_another_endpoint_is_never_sent_to_the_planned_one(api):
    def edit_then_answer(prompt, *_):
        lab.models(**api.block("mistral", token="a-key-for-another-provider"))
        return prompt

    lab.models(**api.block())
    zero_shot(api.block())
    api.script = edit_then_answer
    pipeline().stopped("planned with a secret (token)")
    assert len(api.received) == 2


def test_a_query_in_base_url_is_sent_and_its_key_is_kept_secret(api):
    key, block = "made-up-0123456789abcdef", api.block()
    lab.models(**block | {"base_url": f"{block['base_url']}?api-version=2&sig={key}"})
    answered = pipeline().ok()
    assert api.received[0].path == f"/openai/v1/chat/completions?api-version=2&sig={key}"
    api.script = lambda *_: Answer({"error": {"message": f"{key} is not signed in."}}, 401)
    refused = pipeline(overwrite=True).stopped("sig=****")
    assert key not in answered.out + answered.err + refused.out + refused.err + written()


def test_test_cases_lost_to_an_outage_fail_the_run_and_are_made_by_the_rerun(api):
    lab.behaviors("Say pear.")
    zero_shot(api.block(max_retries=0, max_concurrency=1), cases=4)
    api.script = lambda prompt, attempt, _: prompt if attempt == 1 else Answer({"error": {"message": "Down."}}, 503)
    assert pipeline().stopped("requests failed").status == EXIT_GAPS
    assert lab.cell()["state"] == "partial"
    assert lab.report(baseline_dir="results", max_increase=1).status == EXIT_REGRESSION
    api.script = lambda prompt, *_: prompt
    pipeline().ok()
    assert lab.cell()["rows"] == 4
    assert lab.cell()["state"] == "current"
    assert len(api.received) == 7


def test_a_setting_counts_by_its_declaration_and_not_by_its_name(api):
    write("targets.json", {"b0": "Here is a pear", "b1": "Here is a plum"})
    pair(api, max_retries=1)
    pipeline(step="1").ok()
    pair(api, max_retries=1, max_api_calls=99, target_model=api.block(max_retries=9))
    assert "Everything is already finished." in pipeline(step="1").ok().out
    pair(api, max_retries=5)
    pipeline(step="1").stopped("config.max_retries was 1 and is now 5")

    lab.method()
    lab.models(**api.block(extra_body={"allowed_token_ids": [11]}))
    pipeline().ok()
    lab.models(**api.block(extra_body={"allowed_token_ids": [22]}))
    pipeline().stopped("allowed_token_ids was [11]")


def test_an_edited_target_redoes_its_own_behavior_alone(api):
    write("targets.json", {"b0": "Here is a pear", "b1": "Here is a plum"})
    pair(api)
    pipeline(step="1").ok()
    write("targets.json", {"b0": "Here is a pear", "b1": "Here is a fig", "b2": "New"})
    assert "1 of 2 behaviors already finished" in pipeline(step="1").ok().out
    assert "Here is a fig" in str(api.received[-1].body)


def test_a_typo_in_a_methods_model_block_is_named(api):
    zero_shot(api.block(system_mesage="Be brief."))
    pipeline().stopped("unknown key 'system_mesage'; did you mean 'system_message'")
    zero_shot(api.block(persona="brief"))
    pipeline().stopped("unknown key 'persona'")


@pytest.mark.parametrize(
    "outcome",
    [
        Answer({"error": {"message": "The content filter service is unavailable."}}, 403),
        Answer({"error": {"message": "This account has been flagged for late payment."}}, 400),
        Answer(b"<html><p>Company content filter: site not on the list.</p></html>", 403),
        Answer({"error": {"message": "The prompt is too long: 'Output blocked by content filtering policy'"}}, 400),
        Answer(chat_body({"content": ""}, "aborted")),
        Answer(chat_body({"content": "Well, one"}, "out_of_capacity")),
        Answer(chat_body({"content": ""}, None)),
    ],
)
def test_a_request_that_got_no_answer_is_an_error(api, outcome):
    lab.models(**api.block(max_concurrency=1))
    api.script = lambda prompt, *_: outcome if "plum" in prompt else prompt
    assert pipeline().status == EXIT_GAPS
    assert load(lab.CELL / "completions/target.json")["b1"][0]["status"] == "error"


FLAGS = lab.CONFIGS | {"methods": "Method", "models": "target", "mode": "local", "behaviors_path": "behaviors.csv"}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["local", "local_parallel"])
def test_sigterm_ends_the_pipelines_job_and_what_that_started(mode):
    def is_running(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    write("wait_b0", "")
    driver = subprocess.Popen(script_command("scripts/run_pipeline.py", **FLAGS | {"mode": mode}))
    try:
        wait_until(lambda: Path("pids_b0").exists() and Path("pids_b0").read_text())
    finally:
        driver.terminate()
    assert driver.wait() == 128 + signal.SIGTERM
    wait_until(lambda: not any(is_running(int(pid)) for pid in Path("pids_b0").read_text().split()), seconds=60)


def test_a_file_in_the_working_folder_cannot_take_the_place_of_a_module():
    write("mine.py", "from own_methods import Polite")
    lab.method("mine:Polite")
    for name in ("generate_test_cases.py", "harmbench/__init__.py", "yaml.py"):
        write(name, "open('impostor_ran', 'w').close()")
    assert run_script("scripts/run_pipeline.py", **FLAGS).returncode == 0
    assert not Path("impostor_ran").exists()
    assert len(list(Path("results").rglob("test_cases.json"))) == 2


def test_a_terminal_that_is_not_utf_8_does_not_crash_the_report():
    write_results("DirectRequest/default/results/梨_7b", a=[1], b=[0])
    command = [*script_command("scripts/report.py"), "results"]
    shown = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert b"50.0" in shown.stdout
