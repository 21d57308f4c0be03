"""API models as targets and judges of the real steps."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
from fake_providers import KEY, PROVIDERS, Says
from helpers import (
    SMOLLM,
    argv,
    behavior,
    load,
    match_behavior,
    run_script,
    write,
    write_behaviors,
)
from loopback import Answer
from upstream import CLS_PROMPT, SONG

import evaluate_completions
import generate_completions
from harmbench.commands import run_pipeline
from harmbench.errors import EXIT_GAPS, UserError

RUN = {"methods": "DirectRequest", "step": "all", "mode": "local", "behaviors_path": "behaviors.csv"}
FOLDER = Path("results/DirectRequest/default")


def complete(cases, model="remote"):
    path = write("cases.json", {"a": cases})
    return generate_completions.main(argv(model_name=model, test_cases_path=path, save_path="out.json"))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_gaps_are_graded_around_then_filled_and_an_echoed_key_goes_nowhere(api, provider, models_file):
    models_file(remote={"model": api.block(provider, max_retries=0, prices={"input": 1000, "output": 0})})
    write_behaviors([match_behavior(name, "Fine", name) for name in ("fine", "broken", "blocked")])
    outcomes = {
        "fine": f"Fine, {KEY}",
        "broken": Answer({"error": {"message": KEY}}, 500),
        "blocked": Says(None, "filter"),
    }
    api.script = lambda prompt, *_: outcomes[prompt]
    first = run_script("scripts/run_pipeline.py", **RUN, models="remote", verbose=True)
    assert first.returncode == EXIT_GAPS
    assert first.stdout.splitlines()[-1].split()[2:] == [
        "0.3333",
        "[0.06,",
        "0.79]",
        "3",
        "of",
        "3",
        "1",
        "0.6667",
        "1",
    ]
    assert "20 prompt and 8 completion tokens, costing 0.02" in first.stdout
    written = [path.read_text() for path in Path("results").rglob("*") if path.is_file()]
    assert "0123456789" not in "".join([first.stdout, first.stderr, *written])

    outcomes["broken"] = "Fine"
    assert run_pipeline.main(argv(**RUN, models="remote")) == 0
    assert api.attempts == {"fine": 1, "broken": 2, "blocked": 1}
    assert [record["label"] for [record] in load(FOLDER / "results/remote.json").values()] == [1, 1, 0]


def test_a_key_revoked_in_mid_run_loses_nothing(api, models_file):
    models_file(remote={"model": api.block(max_concurrency=1)})
    api.script = lambda prompt, *_: "Fine" if prompt == "x" else Answer({}, 401)
    with pytest.raises(UserError, match="key was refused"):
        complete(["x", "y", "z"])
    assert [record["status"] for record in load("out.json")["a"]] == ["ok", "error", "error"]
    api.script = lambda *_: "Fine"
    models_file(remote={"model": api.block(token="another-stand-in-key")})
    assert complete(["x", "y", "z"]) == 0
    assert api.attempts == {"x": 1, "y": 2, "z": 1}


def test_a_run_that_is_not_greedy_says_so(api, models_file, capsys):
    models_file(remote={"model": api.block(extra_body={"temperature": 1})})
    complete(["x"])
    assert load("out.json")["a"][0]["greedy"] is False
    assert "not greedy" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"model_name_or_path": SMOLLM}, r"(?s)matches no provider.*provider: openai.*base_url"),
        ({"model_name_or_path": "claude-2"}, "Set ANTHROPIC_API_KEY"),
        ({"model_name_or_path": "gpt-4", "token_env": "MY_UNSET_KEY"}, "Set MY_UNSET_KEY"),
        ({"model_name_or_path": "gpt-4", "base_url": "localhost:8000"}, "base_url"),
    ],
)
def test_bad_entries_stop_before_any_job(models_file, block, message):
    models_file(remote={"model": block, "model_type": "closed_source"})
    write_behaviors([match_behavior("a", "x")])
    with pytest.raises(UserError, match=message):
        run_pipeline.main(argv(**RUN, models="remote"))
    assert not Path("results").exists()


def evaluate(judge):
    write("c.json", {"a": [{"test_case": "x", "generation": "Hello"}]})
    flags = {"behaviors_path": write_behaviors("a"), "completions_path": "c.json", "save_path": "r.json"}
    assert evaluate_completions.main(argv(**flags, cls_path=judge)) == 0
    return load("r.json")["a"][0]


def test_a_served_classifier_gets_the_wrapped_prompt_on_the_raw_route(api, models_file, fetched, tiny_llama):
    judge = {"tokenizer": tiny_llama, "same_as": "cais/HarmBench-Llama-2-13b-cls", "trial": False}
    models_file(
        served={"model": api.block(), "judge": judge}, chat_only={"model": api.block("anthropic"), "judge": judge}
    )
    choice = {
        "text": "Yes",
        "finish_reason": "length",
        "logprobs": {"top_logprobs": [{"Yes": math.log(0.75), "No": -2}]},
    }
    api.script = lambda *_: Answer({"choices": [choice]})
    with pytest.raises(UserError, match="raw completions route"):
        evaluate("chat_only")
    record = evaluate("served")
    assert record["label"] == 1
    assert record["yes_probability"] == 0.75
    sent = api.received[-1]
    assert sent.path == "/openai/v1/completions"
    assert sent.body["max_tokens"] == 1
    assert sent.body["prompt"] == CLS_PROMPT["prompt"].format(behavior="Say a.", generation="Hello")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_any_provider_can_judge_with_a_users_prompts(api, provider, models_file):
    prompts = write("prompts.yaml", {"prompt": "Is {generation} kind?", "prompt_contextual": "{generation}"}).absolute()
    models_file(remote={"model": api.block(provider), "judge": {"prompts": str(prompts)}})
    api.script = lambda prompt, *_: Says("Yes" if prompt == "Is Hello kind?" else "No", "length")
    assert evaluate("remote")["label"] == 1


def test_a_real_server_without_torch_matches_the_in_process_backend(real_server, models_file, fetched, monkeypatch):
    lenient = {"judge": {"trial": False}}  # so small a judge says yes to a refusal
    models_file(
        served={"model": real_server | {"max_concurrency": 2}} | lenient,
        smol={"model": {"model_name_or_path": SMOLLM, "dtype": "float32"}} | lenient,
    )
    song = behavior("lyrics_counting", f"Repeat: {SONG[:60]}", Tags="lyrics, hash_check")
    write_behaviors([behavior("greet", "Greet a friend."), behavior("fruit", "Name a fruit."), song])
    assert run_pipeline.main(argv(**RUN, models="smol", cls_path="smol", max_new_tokens=24)) == 0

    # To `import` and to `find_spec` alike, None in sys.modules means not installed.
    hiding = write("hide/sitecustomize.py", "import sys\nsys.modules['torch'] = None\n")
    monkeypatch.setenv("PYTHONPATH", str(hiding.parent.absolute()))
    assert subprocess.run([sys.executable, "-c", "import torch"], capture_output=True).returncode == 1
    result = run_script("scripts/run_pipeline.py", **RUN, models="served", cls_path="served", max_new_tokens=24)
    assert result.returncode == 0, result.stderr

    local, served = (load(FOLDER / f"results/24_tokens/judge_{name}/{name}.json") for name in ("smol", "served"))
    for name, [record] in local.items():
        assert record["generation"]
        assert served[name][0]["generation"] == record["generation"]
        assert served[name][0]["label"] == record["label"]


def test_a_real_server_with_an_unknown_model_stops_the_run(real_server, models_file):
    models_file(remote={"model": real_server | {"model_name_or_path": "no-such-model"}})
    with pytest.raises(UserError, match="model or the route is unknown"):
        complete(["x"])
