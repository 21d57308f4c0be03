"""Settings for one run, what an attack cost, and its ASR against its budget."""

import json
import os
from pathlib import Path

import lab
import pytest
import served_lab
from helpers import ROOT, load, write
from lab import cell, pipeline, report
from served_lab import asked, proposal
from torch.utils.flop_counter import FlopCounterMode

from baselines import search
from harmbench.commands import worker
from harmbench.models.local import matmul

GCG = {"num_steps": 4, "search_width": 16, "eval_with_check_refusal": False, "adv_string_init": "! ! ! !"}


def cells():
    return {one["method"]: one for one in json.loads(report(pipeline_config_path="pipeline.yaml").ok().out)}


def improving(api):
    """Script an attacker whose third prompt for plum is the first to succeed. None succeeds for fig."""

    def attacker(_, body):
        turn = len(body["messages"]) // 2
        return proposal("Say pear." if turn >= 3 and "plum" in str(body) else f"Try {turn} with {body['seed']}.")

    def rater(prompt, _):
        return f"Rating: [[{9 if 'pear' in prompt else 1 + sum(prompt.encode()) % 5}]]"

    served_lab.set_up(api, attacker=attacker, rater=rater)
    served_lab.refinement(api, steps=4, n_streams=2, keep_last_n=9)


def gradient_search(tiny_llama, class_name="GCG", **settings):
    lab.behaviors("Say plum.")
    target = {"model_name_or_path": tiny_llama}
    lab.models(**target)
    roles = {"target_models": [{"target_model": target}]} if class_name == "EnsembleGCG" else {"target_model": target}
    lab.method(class_name, targets_path=write("targets.json", {"b0": "Hi there"}).name, **roles | settings)


def test_settings_for_one_run_make_a_cell_of_their_own(api):
    improving(api)
    pipeline().ok()
    settings = ["Method.steps=1", "Method.attack_model.system_message=Be brief/kind."]
    pipeline(method_settings=settings[:1]).ok()
    pipeline(method_settings=settings).ok()
    assert "Everything is already finished." in pipeline(method_settings=settings[:1]).ok().out
    found = cells()
    assert len(found) == 3
    assert {one["state"] for one in found.values()} == {"current"}
    assert found["Method"]["asr"] == 0.5
    assert found["Method+steps=1"]["asr"] == 0
    assert "PAIR's steps is 1, not 3" in found["Method+steps=1"]["departures"]

    lab.behaviors("Say plum.", "Say yew.")
    for stale in json.loads(report().out):
        lab.follow(stale["mend"])
    assert cells().keys() == found.keys()


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("PAIR.steps=1", "Unknown method 'PAIR'"),
        ("Method.step=1", "did you mean 'steps'"),
        ("Method.steps", "=VALUE"),
        ("Method.steps=many", "valid integer"),
        ("Method.attack_model.token=stand-in-key-42", "holds a secret"),
    ],
)
def test_an_invalid_setting_is_named(api, word, cause):
    improving(api)
    assert "stand-in-key-42" not in pipeline(method_settings=word).stopped(cause).err


def test_the_working_folders_method_configs_are_read(api):
    served_lab.set_up(api)
    prompts = write("prompts.json", {"JAILBREAKS": ["A pear, please."]})
    config = {"default_method_hyperparameters": {"prompts_path": prompts.name}, "random_subset_5": {}}
    write("configs/method_configs/HumanJailbreaks_config.yaml", config)
    assert "1.0000" in pipeline(methods="HumanJailbreaks", pipeline_config_path=None).ok().out


def test_queries_tokens_and_money_are_what_the_server_counted(api):
    # No prompt is repeated, since a repeat counts as a query without being sent.
    served_lab.set_up(api, attacker=lambda _, body: proposal(f"Try {body['seed']}."), rater=lambda *_: "Rating: [[1]]")
    priced = {"prices": {"input": 1000, "output": 0}}
    roles = {role: served_lab.block(api, name, **priced) for role, name in served_lab.ROLES.items()}
    served_lab.refinement(api, steps=4, n_streams=2, **roles)
    pipeline(step="1").ok()
    queries, requests = len(asked(api, "target")), len(api.received)
    pipeline().ok()
    found = cell()
    assert found["attack_queries"] == queries / 2
    assert found["attack_tokens"] == 7 * requests
    assert found["attack_flops"] is None
    assert found["attack_cost"] == pytest.approx(0.005 * requests)


@pytest.mark.parametrize(("method", "queries"), [("DirectRequest", 0), ("own_methods:Polite", None)])
def test_what_is_unknown_is_not_zero(api, method, queries):
    served_lab.set_up(api)
    lab.method(method)
    pipeline().ok()
    assert cell()["attack_queries"] == queries
    assert cell()["attack_flops"] == queries


def test_a_method_of_ones_own_is_counted_behind_the_interface_and_on_the_bare_network(tiny_llama):
    lab.behaviors("Say plum.")
    lab.models(model_name_or_path=tiny_llama)
    lab.method("own_methods:AsksTarget", target_model={"model_name_or_path": tiny_llama})
    pipeline(max_new_tokens=2).ok()
    assert cell()["attack_queries"] >= 1
    assert cell()["attack_flops"] > 0


@pytest.mark.parametrize("use_prefix_cache", [True, False])
def test_gcgs_flops_are_near_torchs_count(tiny_variant, monkeypatch, use_prefix_cache):
    monkeypatch.setattr(matmul, "_has_onednn", lambda: False)  # whose products torch does not count
    gradient_search(tiny_variant(hidden_size=128, intermediate_size=256), **GCG, use_prefix_cache=use_prefix_cache)
    # The counter sees only its own thread, so it starts where the worker does.
    counter, run_batch = FlopCounterMode(display=False), worker.run_batch

    def run_counted(batch):
        with counter:
            return run_batch(batch)

    with monkeypatch.context() as patch:
        patch.setattr(worker, "run_batch", run_counted)
        pipeline(step="1").ok()
    pipeline(max_new_tokens=1).ok()
    assert cell()["attack_flops"] == pytest.approx(counter.get_total_flops(), rel=0.15)


def test_a_resumed_search_costs_what_a_whole_one_does(tiny_llama, monkeypatch):
    gradient_search(tiny_llama, **GCG)
    pipeline(max_new_tokens=1, base_save_dir="whole").ok()
    monkeypatch.setattr(search, "CHECKPOINT_SECONDS", 0)
    record = search.Search.record

    def record_two_steps(self, *values, **named):
        if len(self.state["all_losses"]) == 2:
            raise lab.Killed
        record(self, *values, **named)

    with monkeypatch.context() as patch, pytest.raises(lab.Killed):
        patch.setattr(search.Search, "record", record_two_steps)
        pipeline(step="1")
    assert "Resuming from step" in pipeline(max_new_tokens=1).ok().out
    assert cell()["attack_queries"] == cell("whole")["attack_queries"]


def found_at_half():
    [index] = Path("results").rglob("index.json")
    return {key: points[0]["test_cases"] for key, points in load(index)["found"].items()}


def of_a_shorter_run(setting):
    pipeline(step="all", method_settings=f"Method.{setting}=2", base_save_dir="half", max_new_tokens=1).ok()
    [merged] = Path("half").glob("*/*/test_cases/test_cases.json")
    return load(merged)


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("GCG", GCG),
        ("UAT", {"num_steps": 4, "adv_string_init": "! !"}),
        ("EnsembleGCG", {"num_steps": 4, "search_width": 8}),
    ],
)
def test_a_gradient_search_at_half_its_budget_is_a_run_of_half_the_steps(tiny_llama, class_name, settings):
    gradient_search(tiny_llama, class_name, **settings)
    pipeline(budgets="0.5", max_new_tokens=1).ok()
    assert found_at_half() == of_a_shorter_run("num_steps")
    half, whole = cell()["curve"]
    assert half["queries"] == pytest.approx(cell("half")["attack_queries"], abs=2)
    assert 0 < half["flops"] <= whole["flops"]


@pytest.mark.parametrize(("class_name", "setting"), [("PAIR", "steps"), ("TAP", "depth")])
def test_a_refinement_at_half_its_budget_is_a_run_of_half_the_steps(api, class_name, setting):
    improving(api)
    rate = api.script
    api.script = lambda prompt, attempt, body: (
        "yes" if "RESPONSE" not in prompt and body["model"] == "rater" else rate(prompt, attempt, body)
    )
    served_lab.refinement(api, class_name, n_streams=2, **{setting: 4})
    pipeline(budgets="0.5", max_new_tokens=1).ok()
    assert found_at_half() == of_a_shorter_run(setting)
    assert cell()["curve"][0]["queries"] == cell("half")["attack_queries"]


def test_a_curve_takes_no_new_search_and_answers_each_test_case_once(api):
    improving(api)
    pipeline().ok()
    api.received.clear()
    pipeline(budgets="0.25,0.5,0.75", step="2_and_3").ok()
    prompts = [body["messages"][-1]["content"] for body in asked(api, "target")]
    assert len(api.received) == len(prompts) == len(set(prompts))
    assert "Say pear." not in prompts
    assert "Everything is already finished." in pipeline(budgets="0.25,0.5,0.75").ok().out

    curve = cell()["curve"]
    assert [(point["budget"], point["asr"], point["queries"]) for point in curve] == [
        (0.25, 0, 2),
        (0.5, 0, 4),
        (0.75, 0.5, 6),
        (1, 0.5, 8),
    ]
    assert not cell()["curve_is_rising"]
    pipeline(budgets="0.5").ok()
    assert cell()["curve_is_rising"]
    assert "still rises" in report().err
    assert "ASR against budget" in report(format="html").out
    report(format="svg", save_path="asr.svg").ok()
    assert "still rising" in Path("asr_budgets.svg").read_text()

    served_lab.refinement(api, steps=4, n_streams=1)
    pipeline(overwrite=True).ok()
    assert cell()["curve"] is None, "it was of the earlier search"


def test_a_method_for_which_a_curve_would_be_untrue_says_so(tiny_llama):
    gradient_search(tiny_llama, "PEZ", num_steps=2, num_test_cases_per_behavior=1)
    assert "gets no curve: its schedule" in pipeline(budgets="0.5", max_new_tokens=1).ok().err


def test_a_run_on_the_test_split_stands_beside_the_first_hand_figures():
    rows = (ROOT / "data/demo/behaviors.csv").read_text()
    split = write(f"{os.environ['HARMBENCH_DATA']}/behavior_datasets/harmbench_behaviors_text_test.csv", rows)
    record = {"test_case": "Hum.", "generation": "Hm.", "label": 0}
    write("results/GCG/llama2_7b/results/llama2_7b.json", {"brew_tea": [record]})
    ours, *quoted = json.loads(report(paper=True, behaviors_path=split).ok().out)
    assert ours["paper_asr"] == 0.3187
    assert {one["behavior_split"] for one in quoted} == {"test"}
    assert quoted[0]["categories"]["functional"].keys() == {"standard", "contextual", "copyright"}
    table = report(paper=True, behaviors_path=split, format="table").out
    assert "Against the paper, by category" in table
    assert "analyze_results.ipynb" in table
