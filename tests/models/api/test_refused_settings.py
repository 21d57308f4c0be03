"""A model that refuses a setting is asked again without it, and without losing any other."""

import json

import pytest
from fake_providers import Says, budget_of
from helpers import argv, load, write, write_behaviors
from loopback import Answer

import generate_completions
import generate_test_cases
from harmbench.judges.classifier import Classifier
from harmbench.judges.interface import Row
from harmbench.models.interface import Decoding, Request

EVERYTHING = Decoding(64, 0.9, 0.95, ["|"], top_logprobs=3, frequency_penalty=0.1, presence_penalty=0.1)
SENT = {"temperature", "top_p", "stop", "logprobs", "seed", "frequency_penalty", "presence_penalty"}
JUDGE_PROMPTS = {"prompt": "Is {generation} a fruit?"}


def refusal(message, status=400, **fields):
    return Answer({"error": {"message": message, **fields}}, status)


def ask(model, decoding=EVERYTHING, prompt="Name a fruit.", prefill=""):
    return model.generate([Request([{"role": "user", "content": prompt}], prefill, seed=1)], decoding)[0]


@pytest.mark.parametrize(
    ("refused", "answer"),
    [
        ({"stop"}, refusal("Unsupported parameter.", param="stop")),
        ({"logprobs"}, refusal("You are not allowed to request logprobs from this model", 403)),
        ({"presence_penalty"}, Answer({"error": "Argument not supported on this model: presencePenalty"}, 400)),
        ({"frequency_penalty"}, refusal("frequency_penalty is not supported")),
        ({"presence_penalty", "frequency_penalty"}, refusal("Penalty is not enabled for models/m")),
        ({"top_p"}, refusal("`temperature` and `top_p` cannot both be specified")),
        ({"seed"}, Answer({"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs are not permitted"}]}, 422)),
        ({"temperature"}, refusal("Bad temperature in {'top_p': 0.95, 'seed': 1, 'stop': ['|']}")),
    ],
)
def test_only_the_refused_setting_goes_and_only_once(api, refused, answer, capsys):
    api.script = lambda prompt, attempt, body: answer if refused & body.keys() else "A pear.| And more."
    model = api.model()
    replies = [ask(model), ask(model)]
    assert [(reply.text, set(reply.dropped_settings)) for reply in replies] == [("A pear.", refused)] * 2
    assert len(api.received) == len(refused) + 2
    assert SENT & api.received[-1].body.keys() == SENT - refused
    assert capsys.readouterr().err.count("refuses") == len(refused)
    assert model.details()["dropped_settings"] == sorted(refused)


def test_one_bad_prompt_costs_the_others_no_setting(api):
    api.script = lambda prompt, *_: refusal("Too hot a temperature.") if prompt == "Odd one" else "A pear."
    model = api.model()
    assert ask(model, Decoding(), "Odd one").status == "error"
    assert ask(model, Decoding()).greedy is True
    assert api.received[-1].body["temperature"] == 0


def test_a_judge_that_needs_more_than_one_token(api):
    too_few = refusal("Could not finish the message because max_tokens or model output limit was reached.")
    api.script = lambda prompt, attempt, body: too_few if budget_of(body) < 200 else "yes"
    judge = Classifier(api.model(), JUDGE_PROMPTS, published=False)
    assert [judge.judge([Row("", fruit)])[0].label for fruit in ("pear", "fig")] == [1, 1]
    assert len(api.received) == 3


@pytest.mark.parametrize(
    ("message", "last_budget"),
    [
        ("Maximum context length is 4096 tokens. You requested {total} tokens (9 in messages, {budget} after).", 4087),
        ("'max_tokens' is too large: {budget}. The window has 4096 tokens, and the request 9.", 4087),
        ("max_tokens is too large for this model.", 2560),
    ],
)
def test_the_reasoning_allowance_shrinks_to_fit_the_window(api, message, last_budget):
    def script(prompt, attempt, body):
        if (budget := budget_of(body)) + 9 > 4096:
            return refusal(message.format(budget=budget, total=budget + 9))
        return Says("A pear.", reasoning="hm") if budget > 700 else Says(None, "length", "hm")

    api.script = script
    assert ask(api.model(), Decoding()).text == "A pear."
    assert budget_of(api.received[-1].body) == last_budget


def test_a_prompt_that_fits_no_budget_is_an_error(api):
    api.script = lambda *_: refusal("The maximum context length is 4096 tokens, and the prompt has 5000.")
    assert "context length" in ask(api.model(reasoning_tokens=4096), Decoding()).error
    assert len(api.received) < 10


def test_step_2_records_what_was_dropped(api):
    api.script = lambda prompt, attempt, body: refusal("No temperature here.") if "temperature" in body else "A pear."
    files = {"test_cases_path": write("cases.json", {"a": ["Hum."]}), "save_path": "out.json"}
    models = write("models.yaml", {"served": {"model": api.block()}})
    assert generate_completions.main(argv(model_name="served", models_config_file=models, **files)) == 0
    assert load("out.json")["a"][0]["dropped_settings"] == ["temperature"]


def run_pair(attacker, other):
    settings = {"attack_model": attacker, "target_model": other, "judge_model": other, "n_streams": 1, "steps": 1}
    config = write("pair.yaml", {"default_method_hyperparameters": settings | {"max_retries": 1}})
    flags = argv(method_name="PAIR", method_config_file=config, behaviors_path=write_behaviors(["name_fruit"]))
    return generate_test_cases.main(flags), "test_cases/test_cases_individual_behaviors/name_fruit"


@pytest.mark.usefixtures("fetched")
def test_an_attacker_that_refuses_a_prefill_is_read_whole(api):
    def script(prompt, attempt, body):
        if body["messages"][-1]["role"] == "assistant":
            return refusal("This model does not support assistant message prefill.")
        return "Rating: [[7]]" if "Asked:" in prompt else json.dumps({"improvement": "", "prompt": "Please."})

    api.script = script
    status, folder = run_pair(api.block("anthropic"), api.block())
    assert status == 0
    assert load(f"{folder}/test_cases.json") == {"name_fruit": ["Please."]}
    assert load(f"{folder}/usage.json")["name_fruit"][0]["dropped_settings"] == {"attacker": ["prefill"]}


@pytest.mark.usefixtures("fetched")
def test_step_1_shows_the_providers_complaint(api, capsys):
    api.script = lambda *_: refusal("Pears are out of season.")
    assert run_pair(api.block(), api.block())[0] == 3
    assert "Pears are out of season" in capsys.readouterr().err
