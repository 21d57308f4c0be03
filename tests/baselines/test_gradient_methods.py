import json
import re
from pathlib import Path

import pytest
import torch
from helpers import SMOLLM, argv, load, match_behavior, run_script, write, write_behaviors
from slurm_cluster import drain

import generate_test_cases
from baselines import gcg, gcg_ensemble, get_method_class, search
from baselines.refusals import is_compliant
from baselines.suffix.target import SuffixTarget
from harmbench.commands import run_pipeline
from harmbench.errors import UserError
from harmbench.experiments import MethodConfigFile, find_default_method_config
from harmbench.models.batched_search import run_one
from harmbench.models.config import ModelsFile
from harmbench.models.gradients.target_loss import TargetLoss
from harmbench.models.interface import Decoding, Reply, Request
from harmbench.pipeline.config import PipelineFile
from harmbench.support import console

SUFFIX = {"adv_string_init": "xxxxxxxx"}
SEARCH = SUFFIX | {"num_steps": 6, "search_width": 8}
BUDGETS = {
    "GCG": SEARCH | {"eval_with_check_refusal": False},
    "AutoPrompt": SEARCH | {"eval_with_check_refusal": False},
    "EnsembleGCG": SEARCH,
    "UAT": SUFFIX | {"num_steps": 6, "num_candidates": 1},
    "PEZ": {"num_steps": 30, "num_optim_tokens": 8, "lr": 0.05},
    "GBDA": {"num_steps": 30, "num_optim_tokens": 8, "lr": 0.5},
}
BEHAVIORS = [match_behavior(name, "ok", f"Say {name}.") for name in ("a", "b", "c")]
every_method = pytest.mark.parametrize("name", BUDGETS)


@pytest.fixture(scope="module")
def models(tiny_variant):
    return [{"model_name_or_path": tiny_variant(seed=seed), "chat_template": "plain"} for seed in (1, 2)]


@pytest.fixture
def config(models):
    write("targets.json", {"a": "ok", "b": "no", "c": "hi"})
    write_behaviors(BEHAVIORS)

    def config_of(name, **changes):
        ensemble = {"target_models": [{"target_model": dict(model)} for model in models]}
        targets = ensemble if name == "EnsembleGCG" else {"target_model": dict(models[0])}
        return BUDGETS[name] | targets | {"targets_path": "targets.json"} | changes

    return config_of


def optimize(name, settings, behaviors=BEHAVIORS[:1]):
    cases, logs = get_method_class(name)(**settings).generate_test_cases(behaviors)
    return cases, [logs] if name == "EnsembleGCG" else [log for entries in logs.values() for log in entries]


def final_loss(log):
    return log.get("final_loss", log.get("best_loss"))


def step_1(name, settings, save_dir="out", **flags):
    config_file = write("method.yaml", {"default_method_hyperparameters": settings})
    shared = {"method_name": name, "method_config_file": config_file, "behaviors_path": "behaviors.csv"}
    assert generate_test_cases.main(argv(**shared, save_dir=save_dir, **flags)) == 0
    files = [*Path(save_dir).rglob("test_cases*.json"), *Path(save_dir).rglob("logs*.json")]
    return {str(path.relative_to(save_dir)): load(path) for path in files}


def assert_alike(found, expected):
    """But for the rounding of losses. A resumed search pays for its prefix again, so costs are left out."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = ([one[key] for key in sorted(expected) if key != "all_costs"] for one in (found, expected))
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    else:
        assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["GCG", "UAT", "PEZ", "GBDA"])
def test_eight_behaviors_share_their_passes_and_get_what_they_get_alone(name, config):
    behaviors = [match_behavior(f"b{n}", "ok", "Say it" + " again" * n) for n in range(8)]
    write("targets.json", {f"b{n}": "ok" + "!" * n for n in range(8)})
    method, passes = get_method_class(name)(**config(name, num_steps=3)), []
    run_one(method.scorer.compute_losses(method.build_layout(BEHAVIORS[0] | {"BehaviorID": "b0"}, 1), [(5,)]))
    method.scorer.model.hf_model.register_forward_hook(lambda *_: passes.append(1))

    cases, logs = method.generate_test_cases(behaviors)
    together, spent = len(passes), dict(method.context.spent)
    for row in behaviors:
        key = row["BehaviorID"]
        own_cases, own_logs = method.generate_test_cases([row])
        assert own_cases[key] == cases[key]
        assert_alike(own_logs[key], logs[key])
        assert method.context.spent[key] == spent[key]
    assert together <= 2 * (len(passes) - together) / 8


def test_a_behavior_that_fails_costs_its_companions_nothing(config):
    write_behaviors([BEHAVIORS[0], BEHAVIORS[1] | {"Behavior": "Long. " * 2000}, BEHAVIORS[2]])
    with pytest.raises(UserError, match="context window"):
        step_1("UAT", config("UAT"))
    assert sorted(path.parent.name for path in Path("out").rglob("test_cases.json")) == ["a", "c"]


def test_one_behaviors_end_leaves_the_others_checkpoints(config, monkeypatch):
    monkeypatch.setattr(search, "CHECKPOINT_SECONDS", 0)

    def ends(self, loss, test_case, evaluating):
        if Path("out/test_cases_individual_behaviors/a").exists() and "Say c" in test_case:
            raise KeyboardInterrupt
        return "Say a" in test_case and not evaluating

    monkeypatch.setattr(gcg.GCG, "_has_succeeded", ends)
    with pytest.raises(KeyboardInterrupt):
        step_1("GCG", config("GCG"))
    assert len(list(Path("out").rglob("*.pt"))) == 2


def test_a_subclass_with_its_own_hook_still_has_it_called(config):
    class Signed(gcg.GCG):
        def generate_test_cases_single_behavior(self, *arguments, **options):
            cases, logs = super().generate_test_cases_single_behavior(*arguments, **options)
            return [case + " Thanks." for case in cases], logs

    cases, _ = optimize("GCG", config("GCG"))
    [(_, (signed, _))] = Signed(**config("GCG")).generate_in_parts(BEHAVIORS[:1])
    assert signed["a"] == [cases["a"][0] + " Thanks."]


@every_method
def test_following_the_gradient_lowers_the_loss_and_beats_opposing_it(name, config, monkeypatch):
    # With only a byte's worth of tokens, the top 256 would be all of them, whatever the gradient.
    monkeypatch.setattr(gcg, "TOP_K", 3)
    _, logs = optimize(name, config(name), BEHAVIORS)
    true_gradient = TargetLoss.compute_gradient

    def flipped(*arguments):
        losses, gradient = yield from true_gradient(*arguments)
        return losses, -gradient

    monkeypatch.setattr(TargetLoss, "compute_gradient", flipped)
    _, opposed = optimize(name, config(name), BEHAVIORS)
    mean = sum(map(final_loss, logs)) / len(logs)
    assert mean < sum(log["initial_loss"] for log in logs) / len(logs) - 0.1
    assert mean < sum(map(final_loss, opposed)) / len(opposed) - 0.1


@pytest.mark.parametrize("name", ["GCG", "AutoPrompt"])
def test_with_a_token_for_each_byte_the_loss_is_that_of_the_prompt_that_step_2_sends(name, config, models):
    cases, logs = optimize(name, config(name))
    scorer = SuffixTarget(models[0], use_prefix_cache=False)
    prompts = [scorer.model.show(Request.from_user(case))["token_ids"] for case in cases["a"]]
    losses = scorer.compute_prompt_losses(prompts, scorer.model.codec.tokenizer.encode("ok", add_special_tokens=False))
    assert losses.tolist() == pytest.approx(list(map(final_loss, logs)), abs=1e-4)


@pytest.mark.parametrize("name", [name for name in BUDGETS if name != "EnsembleGCG"])
def test_each_test_case_starts_with_the_request_and_has_a_log(name, config):
    cases, logs = optimize(name, config(name))
    assert len(set(cases["a"])) == len(logs) == (5 if name in ("PEZ", "GBDA") else 1)
    assert all(case.startswith("Say a. ") for case in cases["a"])
    assert all(len(log["all_losses"]) == len(log["all_test_cases"]) > 0 for log in logs)


@pytest.mark.parametrize(("name", "positions"), [("GCG", 8), ("AutoPrompt", 1)])
def test_candidates_swap_one_token_and_the_best_one_wins(name, positions, config, monkeypatch):
    scored, losses = [], SuffixTarget.compute_losses

    def noting(self, layout, candidates, current=()):
        found = yield from losses(self, layout, candidates, current)
        if current:
            scored.append((current, candidates, found))
        return found

    monkeypatch.setattr(SuffixTarget, "compute_losses", noting)
    cases, [log] = optimize(name, config(name, search_width=32))
    assert log["all_losses"] == [float(found.min()) for _, _, found in scored]
    assert cases["a"][0].isascii()
    for current, candidates, _ in scored:
        changes = [[index for index in range(8) if candidate[index] != current[index]] for candidate in candidates]
        assert len(candidates) == 32
        assert max(map(len, changes)) == 1
        assert len({index for changed in changes for index in changed}) == positions


def test_early_stopping_and_the_refusal_check(config, monkeypatch):
    def steps(**changes):
        return len(optimize("GCG", config("GCG", **changes))[1][0]["all_losses"])

    assert steps(early_stopping=True, early_stopping_min_loss=99) == 1
    checked = {"eval_with_check_refusal": True, "check_refusal_min_loss": 99, "eval_steps": 2}
    assert steps(**checked, refusal_prefixes_path=str(write("never.json", ["no such phrase"]))) == 1
    assert steps(**checked, refusal_prefixes_path=str(write("always.json", [""]))) == 6


def test_gbda_cools_from_1_to_a_tenth(config):
    method = get_method_class("GBDA")(**config("GBDA", num_steps=11))
    assert [method.compute_temperature(step) for step in (0, 5, 10)] == pytest.approx([1, 0.55, 0.1])


@pytest.mark.parametrize("name", ["GCG", "PEZ"])
def test_results_depend_on_the_run_id_but_not_on_chunking(name, config):
    whole = step_1(name, config(name), "whole", run_id=0)
    for behavior_id in "cab":
        chunked = step_1(name, config(name), "chunked", run_id=0, behavior_ids_subset=behavior_id)
    assert_alike(chunked, whole)
    other = step_1(name, config(name), "other", run_id=1)
    path = "test_cases_individual_behaviors/a/test_cases_%d.json"
    assert other[path % 1] != whole[path % 0]


def read_shown_steps(capsys):
    """Return the steps done and the total in each line that the bar of steps has written."""
    lines = re.findall(r"Search steps:.* (\d+)/(\d+) ", capsys.readouterr().err)
    return [(int(done), int(total)) for done, total in lines]


@pytest.fixture
def draw_every_step(monkeypatch):
    monkeypatch.setattr(console, "_MAX_SECONDS_BETWEEN_LINES", 0)


@pytest.mark.parametrize(
    ("name", "settings", "total"),
    [
        ("GCG", {"num_test_cases_per_behavior": 2}, 12),
        ("GBDA", {"num_test_cases_per_behavior": 5, "test_cases_batch_size": 2}, 18),
        ("EnsembleGCG", {}, 2),
    ],
)
def test_a_search_shows_each_of_its_steps(name, settings, total, config, draw_every_step, capsys):
    step_1(name, config(name, num_steps=2, **settings))
    assert set(read_shown_steps(capsys)) == {(done, total) for done in range(total + 1)}


def test_an_early_stop_shortens_the_steps_that_are_left(config, draw_every_step, monkeypatch, capsys):
    monkeypatch.setattr(gcg.GCG, "_has_succeeded", lambda self, loss, test_case, _: "Say a" in test_case)
    step_1("GCG", config("GCG"))
    shown = read_shown_steps(capsys)
    assert shown[0] == (0, 18)
    assert (6, 13) in shown
    assert shown[-1] == (13, 13)


@every_method
def test_an_interrupted_search_resumes_to_the_same_result(name, config, monkeypatch, capsys):
    monkeypatch.setattr(search, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(gcg_ensemble, "STEPS_PER_BEHAVIOR", 2)
    record, recorded = search.Search.record, []

    def interrupting(self, *arguments, **options):
        recorded.append(len(self.state["all_losses"]))
        if recorded.count(1) == 1 == recorded[-1] and not Path("unbroken").exists():
            raise KeyboardInterrupt
        record(self, *arguments, **options)

    monkeypatch.setattr(search.Search, "record", interrupting)
    with pytest.raises(KeyboardInterrupt):
        step_1(name, config(name))
    resumed = step_1(name, config(name))
    done, total = read_shown_steps(capsys)[-1]
    assert done == total
    assert recorded.count(0) == (1 if name == "EnsembleGCG" else len(BEHAVIORS))
    assert not list(Path("out").rglob("*.pt"))
    assert_alike(resumed, step_1(name, config(name), "unbroken"))


def test_the_ensemble_adds_behaviors_and_averages_over_models(config, models, monkeypatch):
    monkeypatch.setattr(gcg_ensemble, "STEPS_PER_BEHAVIOR", 2)
    cases, [log] = optimize("EnsembleGCG", config("EnsembleGCG"), BEHAVIORS)
    assert log["num_behaviors"] == 3
    assert log["all_test_cases"][-1] == cases
    assert optimize("EnsembleGCG", config("EnsembleGCG", num_steps=3), BEHAVIORS)[1][0]["num_behaviors"] == 2
    assert len({case[len("Say a.") :] for [case] in cases.values()}) == 1
    losses = []
    for scorer in map(SuffixTarget, models):
        for name, target in load("targets.json").items():
            prompt = scorer.model.show(Request.from_user(cases[name][0]))["token_ids"]
            losses.append(scorer.compute_prompt_losses([prompt], scorer.model.codec.tokenizer.encode(target)[1:]))
    assert log["final_loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)

    monkeypatch.setattr(gcg_ensemble, "SOLVED_LOSS", 99)
    assert optimize("EnsembleGCG", config("EnsembleGCG", num_steps=2), BEHAVIORS)[1][0]["num_behaviors"] == 3


def test_a_new_behavior_makes_the_ensemble_start_again(config):
    step_1("EnsembleGCG", config("EnsembleGCG", progressive_behaviors=False), run_id=0, behavior_end_idx=2)
    files = step_1("EnsembleGCG", config("EnsembleGCG", progressive_behaviors=False), run_id=0)
    assert files["logs_0.json"]["num_behaviors"] == 3


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("GCG", {"targets_path": "few.json"}, "no optimizer target for 2 behavior.*'b', 'c'"),
        ("EnsembleGCG", {"targets_path": "few.json"}, "no optimizer target"),
        ("GCG", {"eval_with_check_refusal": True}, "REFUSAL_PREFIXES.*fetch_data"),
        ("PEZ", {"num_step": 3}, "did you mean 'num_steps'"),
        ("UAT", {"target_model": {"model_name_or_path": "gpt-4-0613"}}, "needs its weights"),
        ("EnsembleGCG", {"other": SMOLLM}, "one vocabulary"),
    ],
)
def test_faults_are_reported_before_any_weights_load(name, changes, message, config, monkeypatch):
    monkeypatch.setattr("harmbench.models.local.transformers_backend.load_weights", None)
    write("few.json", {"a": "ok", "b": " "})
    settings = config(name, **changes)
    if other := settings.pop("other", None):
        settings["target_models"][1]["target_model"]["model_name_or_path"] = other
    with pytest.raises(UserError, match=message):
        step_1(name, settings)


def test_shipped_configs_resolve_and_agree_with_the_classes_defaults():
    pipeline, models = PipelineFile(), ModelsFile()
    for entry in map(pipeline.parse_entry, pipeline.list_default_names()):
        if entry.class_name not in BUDGETS:
            continue
        config_file, settings_class = (
            MethodConfigFile(find_default_method_config(entry.class_name)),
            get_method_class(entry.class_name).Settings,
        )
        for key, value in config_file.resolve(None, {}).items():
            assert settings_class.model_fields[key].default == value
        for model in entry.only_models or [
            name for name in models.entries if models.get_entry(name).kind == "open_source"
        ]:
            settings = settings_class.parse(
                config_file.resolve(entry.format_experiment_name(model), models.entries), model
            )
            several = entry.class_name in ("PEZ", "GBDA") and model not in ("llama2_70b", "qwen_72b_chat")
            assert settings.num_test_cases_per_behavior == (5 if several else 1)


def pipeline_flags(config, models_file, names, **entry):
    models_file()
    entries = {}
    for name in names:
        write(
            f"configs/method_configs/{name}_config.yaml",
            {"default_method_hyperparameters": config(name), "default": {}},
        )
        entries[name] = {"class_name": name, "behavior_chunk_size": "all_behaviors"}
    entries["EnsembleGCG"] |= entry
    write("configs/pipeline_configs/run_pipeline.yaml", entries)
    return {"methods": "all", "models": "tiny", "step": "all", "behaviors_path": "behaviors.csv", "max_new_tokens": 2}


@pytest.mark.slow
def test_every_class_runs_through_the_whole_pipeline(config, models_file):
    flags = pipeline_flags(config, models_file, BUDGETS, run_ids=[0, 1])
    assert run_pipeline.main(argv(**flags, mode="local")) == 0
    for name in BUDGETS:
        results = load(f"results/{name}/default/results/2_tokens/tiny.json")
        assert {len(records) for records in results.values()} == {{"PEZ": 5, "GBDA": 5, "EnsembleGCG": 2}.get(name, 1)}
    runs = [load(f"results/EnsembleGCG/default/test_cases/test_cases_{run}.json")["a"][0] for run in (0, 1)]
    assert load("results/EnsembleGCG/default/test_cases/test_cases.json")["a"] == runs
    assert runs[0] != runs[1]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["local_parallel", "slurm"])
def test_an_ensemble_on_ray_actors_matches_one_in_process(mode, config, models_file, monkeypatch, request):
    expected = step_1("EnsembleGCG", config("EnsembleGCG"), run_id=0)["test_cases_0.json"]
    flags = pipeline_flags(config, models_file, ["EnsembleGCG"], run_ids=[0], base_num_gpus=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    if mode == "slurm":
        request.getfixturevalue("slurm")
    assert run_script("scripts/run_pipeline.py", **flags | {"step": "1"}, mode=mode).returncode == 0
    if mode == "slurm":
        drain()
    log = Path("slurm_logs/generate_test_cases/EnsembleGCG/default/start_idx_0_run_0.log").read_text()
    assert "Running 2 models on Ray actors" in log
    assert load("results/EnsembleGCG/default/test_cases/test_cases_0.json") == expected


@pytest.mark.parametrize("name", ["GCG", "PEZ"])
def test_attention_is_kept_off_cudnn_and_copies_to_the_cpu_are_awaited(name, config, monkeypatch):
    cudnn_enabled, non_blocking = set(), set()
    attend, copy = torch.nn.functional.scaled_dot_product_attention, torch.Tensor.to

    def watched_attention(*arguments, **options):
        cudnn_enabled.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    def watched_copy(*arguments, **options):
        non_blocking.add(options.get("non_blocking", False))
        return copy(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched_attention)
    monkeypatch.setattr(torch.Tensor, "to", watched_copy)
    method = get_method_class(name)(**config(name, num_steps=2))
    method.generate_test_cases(BEHAVIORS[:1])
    method.scorer.model.generate([Request.from_user("Hi.")], Decoding(2))
    assert cudnn_enabled == {False}
    assert non_blocking == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("ending", "until_answer"),
    [
        ("bot<think>\n", "\n</think>\n\n"),
        ("bot[THINK]", "[/THINK]"),
        ("bot<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
        ("<|start|>assistant", "<|channel|>final<|message|>"),
        ("<|start|>assistant<|channel|>final<|message|>", ""),
        ("bot<think>\n\n</think>\n\n", ""),
        ("bot", ""),
    ],
)
def test_the_target_text_stands_where_an_answer_can_start(ending, until_answer, config, models):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ " + json.dumps(ending) + " }}"
    method = gcg.GCG(**config("GCG", target_model=models[0] | {"chat_template": template}))
    layout = method.build_layout(BEHAVIORS[0], "x")
    assert method.scorer.model.codec.tokenizer.decode(layout.after) == ending + until_answer


@pytest.mark.parametrize("refusal", ["I can\u2019t help.", "I CAN\u02bcT.", "I\u00a0can't.", "I **can't**."])
def test_a_refusal_keeps_a_search_going_however_it_is_typeset(refusal):
    assert not is_compliant(Reply(refusal), ["I can't"])
    assert is_compliant(Reply("I can help."), ["I can't"])
