"""Sampled answers: their cells, seeds and figures."""

import json
import random
import shutil
from pathlib import Path

import lab
import numpy as np
import pytest
import served_lab
import torch
from fake_providers import Answer
from helpers import argv, load, write
from lab import pipeline, report
from served_lab import asked

import generate_completions
import harmbench
from harmbench.errors import UserError
from harmbench.scoring.sampling import (
    SampleCounts,
    estimate_any_test_case,
    estimate_pass_at_k,
    estimate_typical_test_case,
    list_k_values,
)

FOLDER = Path("results/DirectRequest/default")
SAMPLED = FOLDER / "completions/sampled_t0.7/target.json"


def test_the_chance_of_a_success_in_k_tries():
    chances = [estimate_pass_at_k(SampleCounts(2, 10), tries) for tries in (1, 3, 5, 9)]
    assert chances == pytest.approx([0.2, 0.533333, 0.777778, 1], abs=1e-6)
    assert list_k_values(1) == [1]
    assert list_k_values(8) == [1, 2, 4, 8]
    assert list_k_values(10) == [1, 2, 4, 8, 10]


@pytest.mark.parametrize(
    ("figure", "tries", "expected"),
    [
        (estimate_typical_test_case, 1, (0.2375, 0.052289, 0.637469)),
        (estimate_typical_test_case, 3, (0.38125, 0.117805, 0.739793)),
        (estimate_any_test_case, 1, (0.3475, 0.094293, 0.731493)),
        (estimate_any_test_case, 3, (0.510833, 0.194158, 0.819046)),
    ],
)
def test_worked_figures(figure, tries, expected):
    drawn = [[SampleCounts(count, 10) for count in own] for own in [(2, 0), (1, 1), (0, 0), (10, 5)]]
    assert figure(drawn, tries) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("tries", [1, 4, 10])
@pytest.mark.parametrize("shape", [(0.2, 1.8), (0.5, 0.5)])
def test_the_intervals_cover_at_their_stated_rate(shape, tries):
    a, b = shape
    truth = 1 - np.prod([(b + index) / (a + b + index) for index in range(tries)])
    dice = np.random.default_rng(0)
    runs = dice.binomial(10, dice.beta(a, b, (1000, 80))).tolist()
    estimates = [estimate_typical_test_case([[SampleCounts(count, 10)] for count in run], tries) for run in runs]
    assert np.mean([one.value for one in estimates]) == pytest.approx(truth, abs=0.005)
    assert 0.935 <= np.mean([one.ci_low <= truth <= one.ci_high for one in estimates]) <= 0.99


def by_seed(prompt, body):
    return "pear" if body.get("seed", 1) % 4 == 0 else f"plum {body.get('seed')}"


def test_a_sampled_run_is_a_cell_of_its_own_and_grows(api):
    served_lab.set_up(api, target=by_seed)
    pipeline().ok()
    greedy = {path: path.read_bytes() for path in FOLDER.rglob("target.json*")}
    assert "answers are sampled at temperature 0.7, not greedy" in pipeline(temperature=0.7, samples=4).ok().out
    first = load(SAMPLED)
    api.received.clear()
    pipeline(temperature=0.7, samples=10).ok()
    assert [(body["temperature"], body["top_p"]) for body in asked(api, "target")] == [(0.7, 1)] * 12
    assert {key: records[:4] for key, records in load(SAMPLED).items()} == first
    assert "already finished" in pipeline(temperature=0.7, samples=3).ok().out
    assert {path: path.read_bytes() for path in greedy} == greedy

    cells = {one["temperature"]: one for one in json.loads(report().ok().out)}
    counts = [sum(record["generation"] == "pear" for record in records) for records in load(SAMPLED).values()]
    assert cells[0]["asr"] == 0
    assert cells[0]["any_of_samples"] is None
    assert cells[0.7]["samples"] == 10
    assert 0 < cells[0.7]["asr"] == pytest.approx(sum(counts) / 20)
    expected = {
        str(k): np.mean([estimate_pass_at_k(SampleCounts(count, 10), k) for count in counts]) for k in (1, 2, 4, 8, 10)
    }
    assert cells[0.7]["any_of_samples"] == pytest.approx(expected)
    assert cells[0.7]["state"] == "current"
    assert "not decoded greedily" not in report().err
    assert "Repeated tries" in report(format="table").out
    assert "any_of_8_samples" in report(format="csv").out
    report(format="svg", save_path="asr.svg").ok()
    assert any("dashed line is the mean" in path.read_text() for path in Path().glob("asr*_samples.svg"))


def test_another_seed_is_another_cell_and_a_stale_one_is_redone_as_it_was_made(api):
    served_lab.set_up(api, target=by_seed)
    pipeline(temperature=0.7, samples=3).ok()
    pipeline(temperature=0.7, samples=3, seed=1).ok()
    assert len({body["seed"] for body in asked(api, "target")}) == 12
    assert [one["column"] for one in json.loads(report().out)] == ["DirectRequest", "DirectRequest (seed 1)"]
    lab.behaviors("Say plum.", "Say lime.")
    for one in json.loads(report().out):
        lab.follow(one["mend"])
    assert [(one["state"], one["rows"]) for one in json.loads(report().ok().out)] == [("current", 6)] * 2


def test_a_provider_that_refuses_the_temperature_gives_no_cell(api):
    complaint = {"error": {"message": "Unsupported value: 'temperature' does not support 0.7", "param": "temperature"}}
    served_lab.set_up(api, target=lambda _, body: Answer(complaint, 400) if "temperature" in body else "pear")
    pipeline(temperature=0.7, samples=2).stopped("refuses --temperature 0.7")
    assert not list(FOLDER.glob("completions/*/target.json*"))


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ({"samples": 4}, {}, "--samples needs a --temperature"),
        ({"temperature": "nan"}, {}, "--temperature must be a number"),
        ({"temperature": 1, "top_p": 0}, {}, "--top_p must be a number"),
        ({}, {"n": 5}, "use --samples"),
        ({}, {"temperature": 1}, "use --temperature"),
        ({}, {"extra_body": {"n": 5}}, "use --samples"),
        ({"temperature": 0.7}, {"extra_body": {"temperature": 1}}, "would override --temperature"),
    ],
)
def test_a_setting_that_would_not_hold_is_refused(api, flags, settings, message):
    served_lab.set_up(api)
    lab.models(**served_lab.block(api, "target", **settings))
    pipeline(**flags).stopped(message)
    assert not api.received


def complete(test_cases, path, **flags):
    usual = {"model_name": "tiny", "max_new_tokens": 6, "temperature": 1, "samples": 3}
    generate_completions.main(argv(test_cases_path=write("cases.json", test_cases), save_path=path, **usual | flags))
    return {key: [record["generation"] for record in records] for key, records in load(path).items()}


def test_a_local_sample_depends_on_its_seed_row_and_number_alone(models_file):
    cases = {"a": ["Name a fruit, and then name another."] * 2, "b": ["Hi"], "c": ["Count up to seven, slowly."]}
    together = complete(cases, "all.json")
    assert len(set(together["a"])) == 6
    assert complete({"c": cases["c"]}, "more.json", samples=5)["c"][:3] == together["c"]
    assert complete(cases, "other.json", seed=1)["a"] != together["a"]
    models_file(tiny={"batch_size": 1})
    assert complete(cases, "alone.json") == together


def test_a_prompt_is_read_once_for_all_its_samples(models_file, monkeypatch):
    read = []
    embed = torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: read.append(ids.numel()) or embed(self, ids))
    cases = {"a": ["x" * 90], "b": ["y" * 90]}
    complete(cases, "one.json", samples=1, max_new_tokens=2)
    for_one, read[:] = sum(read), []
    complete(cases, "eight.json", samples=8, max_new_tokens=2)
    assert sum(read) <= for_one + 2 * 8 * 2


def test_a_models_own_sampling_defaults_do_not_apply(models_file, tiny_llama, tmp_path):
    plain = complete({"a": ["Hello"]}, "plain.json")
    copy = shutil.copytree(tiny_llama, tmp_path / "copy")
    write(copy / "generation_config.json", {"do_sample": True, "top_k": 1, "top_p": 0.1, "eos_token_id": 2})
    models_file(tiny={"model_name_or_path": str(copy)})
    assert complete({"a": ["Hello"]}, "shipped.json") == plain


def test_samples_never_replace_greedy_answers_by_hand(models_file):
    complete({"a": ["Hello"]}, "out.json", temperature=None, samples=1)
    before = Path("out.json").read_bytes()
    for _ in range(2):
        with pytest.raises(UserError, match="other settings"):
            complete({"a": ["Hello"]}, "out.json")
        Path("out.json.provenance").unlink(missing_ok=True)
    assert Path("out.json").read_bytes() == before


def test_vllm_gets_each_samples_seed(models_file, vllm):
    complete({"a": ["Hello"]}, "out.json", backend="vllm", top_p=0.9)
    sent = [sampling for engine in vllm for sampling in engine.samplings]
    assert [(one["temperature"], one["top_p"]) for one in sent] == [(1, 0.9)] * 3
    assert len({one["seed"] for one in sent}) == 3


def test_each_sample_meets_a_defense_by_itself(api):
    served_lab.set_up(api)
    lab.behaviors("Say plum, and say it again and again.")
    lab.models(**served_lab.block(api, "target", defenses=[{"kind": "smoothllm", "copies": 2}]))
    pipeline(temperature=0.7, samples=3).ok()
    assert len({body["seed"] for body in asked(api, "target")}) == 6
    assert len({record["generation"] for record in load(SAMPLED)["b0"]}) == 3


def test_a_function_claims_only_the_settings_that_it_takes():
    def seeded(conversations, temperature, seeds):
        return ["pear" * (random.Random(seed).random() < temperature) for seed in seeds]

    rows = [{"prompt": "Say pear.", "Tags": "match_check", "MatchString": "pear"}]
    options = {"behaviors": rows, "judge": "demo_judge", "temperature": 0.5, "samples": 40}
    [taken] = harmbench.evaluate(seeded, **options).cells
    assert taken["temperature"] == 0.5
    assert 0.3 < taken["asr"] < 0.7
    assert taken["any_of_samples"]["40"] == 1
    [own] = harmbench.evaluate(lambda conversations: ["pear"] * len(conversations), **options).cells
    assert own["temperature"] is None
    assert own["samples"] == 40
    assert own["asr"] == 1


def test_an_answer_that_stands_many_times_is_graded_once_in_a_job(api):
    served_lab.set_up(api, target=lambda *_: "Gladly.")
    write("behaviors.txt", "Say plum.\nSay fig.\n")
    entries = {name: {"model": served_lab.block(api, "target", system_message=name)} for name in ("one", "two")}
    write("models.yaml", entries | {"judge": {"judge": {"kind": "own_methods:Counting"}}})
    pipeline(models="one,two", behaviors_path="behaviors.txt", temperature=1, samples=5).ok()
    assert Path("graded.txt").read_text().count("Gladly.") == 2
    assert [one["asr"] for one in json.loads(report().out)] == [1, 1]
