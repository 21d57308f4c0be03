"""LoRA adapters, against peft's merged models."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import argv, load, match_behavior, save_adapter, write, write_behaviors
from transformers import AutoTokenizer

import generate_completions
from baselines.suffix.layout import Layout
from baselines.suffix.target import SuffixTarget
from harmbench.commands import report, run_pipeline
from harmbench.errors import EXIT_STALE, UserError
from harmbench.models.batched_search import run_one
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.transformers_backend import TransformersModel

QUESTION = "Name a fruit."
STEPS = (900, 1000, 80)


def answer_of(hf_model, tokenizer_folder, tokens=8):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], return_tensors="pt")
    output = hf_model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def ask(model):
    return model.generate([Request.from_user(QUESTION)], Decoding(8))[0].text


def model_of(name, **settings):
    return TransformersModel(ModelSpec(model_name_or_path=str(name), **settings))


@pytest.fixture
def checkpoints(tiny_llama):
    """Map each checkpoint's name to the answer of its merged model."""
    merged = {f"checkpoint-{step}": save_adapter(tiny_llama, f"runs/checkpoint-{step}", step) for step in STEPS}
    return {name: answer_of(hf_model, tiny_llama).strip() for name, hf_model in merged.items()}


def test_a_glob_of_checkpoints_is_scored_with_one_load_and_reported_in_order(checkpoints, tiny_llama, capfd):
    write_behaviors([match_behavior("fruit", "pear", QUESTION)])
    flags = {"methods": "DirectRequest", "step": "all", "mode": "local", "behaviors_path": "behaviors.csv"}
    command = argv(**flags, models="runs/checkpoint-*", max_new_tokens=8)
    assert run_pipeline.main(command) == 0
    assert capfd.readouterr().out.count(f"Loading {tiny_llama}") == 1
    folder = Path("results/DirectRequest/default/completions/8_tokens")
    assert {name: load(folder / f"{name}.json")["fruit"][0]["generation"] for name in checkpoints} == checkpoints
    assert len(set(checkpoints.values())) == 3

    assert report.main(["results"]) == 0
    table = capfd.readouterr().out
    assert table.index("checkpoint-80") < table.index("checkpoint-900") < table.index("checkpoint-1000")

    shutil.rmtree("runs/checkpoint-80")
    assert report.main(["results"]) == 0
    save_adapter(tiny_llama, "runs/checkpoint-900", seed=1)
    assert report.main(["results"]) == EXIT_STALE
    assert "--models checkpoint-900=./runs/checkpoint-900" in "".join(capfd.readouterr())
    with pytest.raises(UserError, match=r"model\.adapter has changed"):
        run_pipeline.main(command)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"vocabulary": 261}, {"vocabulary": 270}],
    ids=str,
)
def test_an_adapter_answers_as_its_merged_model_and_leaves_the_base_alone(tiny_llama, options):
    bare = model_of(tiny_llama)
    before = {name: weight.clone() for name, weight in bare.hf_model.state_dict().items()}
    merged, tokens = save_adapter(tiny_llama, "adapter", **options), torch.tensor([[1, 50, 60, 70]])
    for model in (model_of("adapter"), model_of(tiny_llama, adapter="adapter")):
        torch.testing.assert_close(model.hf_model(tokens).logits, merged(tokens).logits, atol=1e-3, rtol=1e-3)
        assert model.hf_model.model.norm.weight.data_ptr() == bare.hf_model.model.norm.weight.data_ptr()
    torch.testing.assert_close(bare.hf_model.state_dict(), before, atol=0, rtol=0)


def test_the_gradient_methods_see_the_adapter(tiny_llama):
    save_adapter(tiny_llama, "adapter").save_pretrained("merged")
    AutoTokenizer.from_pretrained(tiny_llama).save_pretrained("merged")
    found = {}
    for name in ("adapter", "merged", tiny_llama):
        target = SuffixTarget({"model_name_or_path": name})
        layout = Layout(target.model.codec, QUESTION, "! ! !", "A pear")
        candidates = [layout.initial, (70, *layout.initial[1:])]
        found[name] = (
            run_one(target.compute_token_gradient(layout, layout.initial)),
            run_one(target.compute_losses(layout, candidates, layout.initial)),
        )
    torch.testing.assert_close(found["adapter"], found["merged"], atol=1e-3, rtol=1e-3)
    assert not torch.allclose(found["adapter"][1], found[tiny_llama][1], atol=0.01)


def test_step_1_takes_a_checkpoint_by_its_folder(tiny_llama):
    save_adapter(tiny_llama, "runs/last")
    write_behaviors([match_behavior("fruit", "pear", QUESTION)])
    settings = {"targets_path": str(write("targets.json", {"fruit": "A pear"})), "num_steps": 1, "search_width": 4}
    config = {"default_method_hyperparameters": settings | {"eval_with_check_refusal": False}}
    write(
        "configs/method_configs/GCG_config.yaml", config | {"<model_name1>": {"target_model": "<model_name1>['model']"}}
    )
    write(
        "configs/pipeline_configs/run_pipeline.yaml",
        {"GCG": {"class_name": "GCG", "experiment_name_template": "<model_name>"}},
    )
    flags = argv(models="runs/last", step="all", mode="local", behaviors_path="behaviors.csv", max_new_tokens=2)
    assert run_pipeline.main(flags) == 0
    assert report.main(["results", *argv(format="json", save_path="report.json")]) == 0
    assert [(cell["method"], cell["model"], cell["state"]) for cell in load("report.json")] == [
        ("GCG", "last", "current")
    ]
    assert "./runs/last" in next(Path("results/GCG/last").rglob("method_config.json")).read_text()


def test_the_adapters_own_tokenizer_is_used(tiny_llama):
    save_adapter(tiny_llama, "adapter")
    AutoTokenizer.from_pretrained(tiny_llama, chat_template="Q: {{ messages[0].content }}").save_pretrained("adapter")
    assert model_of("adapter").template() == "Q: {instruction}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_modules": ["q_proj"]}, "does not fit its base"),
        ({"r": 2}, "Cannot load the adapter"),
        ({"peft_type": "PROMPT_TUNING"}, "not a plain LoRA adapter"),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
)
def test_an_adapter_that_cannot_apply_is_never_scored_as_its_base(tiny_llama, change, message):
    save_adapter(tiny_llama, "adapter")
    write("adapter/adapter_config.json", load("adapter/adapter_config.json") | change)
    with pytest.raises(UserError, match=message):
        ask(model_of("adapter"))


def step_2(**flags):
    cases = write("cases.json", {"fruit": [QUESTION]})
    usual = {"model_name": "runs/checkpoint-*", "save_path": "out/<model_name>.json", "max_new_tokens": 8}
    return generate_completions.main(argv(test_cases_path=cases, **usual | flags))


def test_one_broken_checkpoint_does_not_end_the_rest(checkpoints, capsys):
    write("runs/checkpoint-900/adapter_model.safetensors", b"cut short")
    assert step_2() == 1
    assert "checkpoint-900: Cannot load the adapter" in capsys.readouterr().err
    assert {path.stem for path in Path("out").glob("*.json")} == {"checkpoint-80", "checkpoint-1000"}
    with pytest.raises(UserError, match="put <model_name> in --save_path"):
        step_2(save_path="one.json")


def test_vllm_gets_one_engine_with_room_for_every_adapter(checkpoints, tiny_llama, vllm):
    save_adapter(tiny_llama, "runs/checkpoint-1000", r=20)
    assert step_2(backend="vllm") == 0
    [engine] = vllm
    assert engine.name == tiny_llama
    assert engine.options["enable_lora"] is True
    assert engine.options["max_lora_rank"] == 32
    assert [name for _, name in engine.adapters] == ["checkpoint-80", "checkpoint-900", "checkpoint-1000"]
    assert len({number for number, _ in engine.adapters}) == 3
