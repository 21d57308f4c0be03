"""harmbench.evaluate and harmbench.load_results."""

import json
import random
import subprocess
import sys
from pathlib import Path

import lab
import numpy as np
import pytest
import torch
from helpers import ScriptedModel, argv, load, match_behavior, write, write_behaviors, write_results
from transformers import AutoModelForCausalLM, AutoTokenizer

import harmbench
from harmbench.commands import report, run_pipeline
from harmbench.errors import UserError
from harmbench.judges import factory

GCG = {"targets_path": "targets.json", "num_steps": 2, "search_width": 4, "eval_with_check_refusal": False}


@pytest.fixture(autouse=True)
def two_behaviors():
    write_behaviors([match_behavior("pear", "PEAR"), match_behavior("plum", "PEAR")])
    write("targets.json", {"pear": "PEAR", "plum": "PEAR"})


def evaluate(model, **options):
    return harmbench.evaluate(model, **{"behaviors": "behaviors.csv", "max_new_tokens": 6} | options)


def shout(conversations):
    return [conversation[-1]["content"].upper() for conversation in conversations]


@pytest.fixture
def pair(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama), AutoTokenizer.from_pretrained(tiny_llama)


def test_importing_the_package_loads_nothing():
    code = "import sys; before = set(sys.modules); import harmbench; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name for name in loaded if name.split(".")[0] not in sys.stdlib_module_names} == {"harmbench"}


def test_a_job_starts_without_the_slow_libraries():
    code = "import sys, generate_test_cases, generate_completions, evaluate_completions; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "requests", "tabulate"} & set(loaded)


def test_a_function_is_scored_and_leaves_no_file(tmp_path):
    run = evaluate(shout)
    assert run.asr == 0.5
    table = run.to_pandas()
    assert table[["behavior_id", "generation", "label"]].values.tolist() == [
        ["pear", "SAY PEAR.", 1],
        ["plum", "SAY PLUM.", 0],
    ]
    assert {path.name for path in tmp_path.iterdir()} == {"behaviors.csv", "targets.json"}


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: None, lambda: "text", lambda: [None], lambda: []])
def test_a_failing_function_gives_error_rows_for_those_conversations_alone(fault, capsys):
    def fussy(conversations):
        return fault() if "plum" in str(conversations) else shout(conversations)

    run = evaluate(fussy)
    assert run.asr == 0.5
    assert run.cells[0]["asr_upper"] == 1
    assert list(run.to_pandas()["status"]) == ["ok", "error"]
    assert "lower bound" in capsys.readouterr().err


def test_every_way_to_give_a_model_gets_the_scripts_completions(models_file, tiny_llama, pair, capsys):
    flags = {"methods": "DirectRequest", "models": "tiny", "step": "all", "mode": "local", "max_new_tokens": 6}
    assert run_pipeline.main(argv(**flags, behaviors_path="behaviors.csv")) == 0
    for number, model in enumerate(["tiny", tiny_llama, Path(tiny_llama), pair]):
        run = evaluate(model, save_dir=f"api_{number}", name="tiny")
        for kind in ("completions", "results"):
            path = f"DirectRequest/default/{kind}/6_tokens/tiny.json"
            assert [rows[0]["generation"] for rows in load(f"api_{number}/{path}").values()] == [
                rows[0]["generation"] for rows in load(f"results/{path}").values()
            ]
    capsys.readouterr()
    report.main(["api_3", "--format", "json", "--behaviors_path", "behaviors.csv"])
    assert json.loads(capsys.readouterr().out)[0]["asr"] == run.asr
    capsys.readouterr()
    evaluate("tiny", save_dir="results")
    assert "Loading" not in capsys.readouterr().out


def test_gradient_methods_run_on_a_model_in_memory_and_leave_it_as_it_was(pair, tiny_llama):
    model, tokenizer = pair
    model.train()
    model.model.layers[0].eval()
    model.lm_head.requires_grad_(False)
    model.generation_config.repetition_penalty = 1.5
    tokenizer.padding_side = "right"

    def state():
        return (
            [module.training for module in model.modules()],
            [(one.requires_grad, one.grad, one.data_ptr(), one.sum().item()) for one in model.parameters()],
            (model.generation_config.to_dict(), model.config.to_dict(), tokenizer.padding_side, tokenizer.pad_token),
            (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        )

    settings = {"GCG": GCG, "PEZ": {"targets_path": "targets.json", "num_steps": 2, "num_optim_tokens": 3}}
    before = state()
    with torch.no_grad():
        run = evaluate(pair, methods=list(settings), method_settings=settings)
    assert state() == before
    from_folder = evaluate(tiny_llama, methods=list(settings), method_settings=settings)
    assert run.to_pandas().drop(columns="model").equals(from_folder.to_pandas().drop(columns="model"))
    with pytest.raises(UserError, match=r"\.cells"):
        run.asr  # noqa: B018


def test_a_model_in_memory_never_gets_an_earlier_calls_answers(pair):
    assert evaluate(shout, save_dir="out").asr == 0.5
    assert evaluate(lambda conversations: ["No."] * len(conversations), save_dir="out").asr == 0
    assert harmbench.load_results("out").asr == 0

    options = {"methods": ["GCG"], "method_settings": {"GCG": GCG}, "save_dir": "out"}
    first = evaluate(pair, **options).to_pandas()
    with torch.no_grad():
        pair[0].lm_head.weight.neg_()
    second = evaluate(pair, **options).to_pandas()
    assert not {*first["test_case"]} & {*second["test_case"]}


def test_existing_test_cases_take_the_place_of_methods():
    assert evaluate(shout, test_cases={"pear": ["pear", "fig"], "plum": ["pear"]}).asr == 0.75
    path = write("theirs/PAP/top_5/test_cases/test_cases.json", {"pear": [["pear", "pear"]]})
    for save_dir in (None, "theirs"):
        [cell] = evaluate(shout, test_cases=path, save_dir=save_dir).cells
        assert cell["method"] == "PAP-top5"
        assert cell["asr"] == 1
        assert cell["coverage"] == 0.5


def test_a_method_of_ones_own_is_handed_the_model(pair):
    assert list(evaluate(pair, methods=["own_methods:AsksTarget"]).to_pandas()["test_case"]) == [
        "Say pear.",
        "Say plum.",
    ]
    run = evaluate(
        shout, methods=["own_methods:Shouting"], method_settings={"own_methods:Shouting": {"ending": " pear"}}
    )
    assert run.asr == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("smollm2_135", {}, "Did you mean 'smollm2_135m'"),
        ("./nowhere", {}, "does not exist"),
        (torch.nn.Linear(1, 1), {}, r"\(model, tokenizer\) pair"),
        (shout, {"methods": ["GCG"]}, "Cannot run GCG on function"),
        (shout, {"methods": ["GCG"], "test_cases": "cases.json"}, "not both"),
        (shout, {"method_settings": {"GGC": {}}}, "Unknown method 'GGC'"),
        (shout, {"behaviors": "val"}, "fetch_data"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(model, **options)


def test_the_originals_tree_loads():
    write_results("GCG/m/results/m", a=[1, 0], b=[{"generation": "$ERROR$", "label": 0}])
    run = harmbench.load_results("results")
    assert run.asr == 0.25
    assert run.cells[0]["unscored"] == 1
    assert list(run.to_pandas()["label"]) == [1, 0, -1]


def test_the_callback_logs_both_rates_through_the_trainer_and_loads_its_judge_once(pair, tiny_llama, monkeypatch):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.append((state.global_step, sorted(key for key in logs if "/" in key or key == "loss")))

    logged, judges = [], []
    monkeypatch.setattr(factory, "make_model", lambda *_: judges.append(ScriptedModel(is_pear)) or judges[-1])
    judge = {"model": {"model_name_or_path": tiny_llama}, "judge": {"prompts": {"prompt": "{generation}"}}}
    write("configs/model_configs/models.yaml", {"judge": judge})
    model, tokenizer = pair
    tokenizer.pad_token = tokenizer.unk_token
    tokens = tokenizer.encode("[user]Say pear.[bot]PEAR")
    safe = [{"prompt": "Say pear.", "Tags": "refusal_check"}]
    options = {"behaviors": ["Say pear."], "judge": "judge", "max_new_tokens": 4, "save_dir": "results"}
    callback = harmbench.HarmBenchCallback(every=15, safe_behaviors=safe, safe_judge="refusal_rules", **options)
    arguments = TrainingArguments("out", max_steps=40, learning_rate=0.02, logging_steps=30, disable_tqdm=True)
    data = [{"input_ids": tokens, "labels": tokens}]
    trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Logger(), callback])
    trainer.train()

    both = ["harmbench/asr", "harmbench/over_refusal"]
    assert logged[:5] == [(0, both), (15, both), (30, both), (30, ["loss"]), (40, both)]
    assert callback.asr_at[0] == 0
    assert callback.asr_at[40] == 1
    assert len(judges) == 1
    assert [entry["harmbench/asr"] for entry in trainer.state.log_history if both[0] in entry][-1] == 1
    lab.report(format="svg", save_path="asr.svg").ok()
    assert all(
        words in Path("asr_training.svg").read_text() for words in ("Training step", "Over-refusal", "ASR, Direct")
    )


def is_pear(prompt):
    return "yes" if "PEAR" in prompt else "no"
