"""What the vLLM backend asks of its engine, and makes of its answers."""

import gc
import socket
import tempfile
import uuid
import weakref
from pathlib import Path

import fake_vllm
import lab
import pytest
import torch
from helpers import load, write, write_behaviors
from tiny_checkpoints import TOKENS, answers_of, edit_weights, random_model, saved, saved_adapter, with_lora

from harmbench.errors import NeedsFreshProcess, UserError
from harmbench.judges.factory import make_judge, use_judge_cache
from harmbench.judges.selection import make_judge_choice
from harmbench.models import factory
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.interface import NOT_FINITE, Decoding, Request
from harmbench.models.local.vllm_backend import VllmModel
from harmbench.models.local.vllm_engine import load_engine

ANSWER = TOKENS[fake_vllm.ANSWER]


@pytest.fixture
def base(vllm):
    return saved(random_model())


def on_vllm(name, *tokens, **settings):
    prompts = [TOKENS[token] for token in tokens or [fake_vllm.ANSWER]]
    return answers_of(name, prompts=prompts, backend=VllmModel, **settings)


def test_a_refusal_or_an_overflow_is_one_error_and_a_dead_engine_ends_the_process(base):
    answers = on_vllm(base, fake_vllm.REFUSED, fake_vllm.OVERFLOWING, fake_vllm.ANSWER)
    assert answers == ["vLLM refused the request: no nines", NOT_FINITE, ANSWER]
    with pytest.raises(NeedsFreshProcess, match="died"):
        on_vllm(base, fake_vllm.FATAL)


def test_the_engine_stops_where_the_template_closes_the_turn(base, vllm):
    on_vllm(base, chat_template="{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    assert vllm[0].sampling["stop_token_ids"] == [TOKENS.index("</s>"), TOKENS.index("<|im_end|>")]


@pytest.mark.parametrize(
    ("settings", "engines"),
    [
        ({"vllm_args": {"kv_cache_dtype": "fp8"}}, 2),
        ({"max_model_len": 16}, 2),
        ({"trust_remote_code": True}, 2),
        ({"system_message": "z", "eos_token": "<|im_end|>", "batch_size": 2, "vllm_args": {"enforce_eager": True}}, 1),
    ],
)
def test_whatever_can_change_an_answer_decides_what_loads(base, vllm, settings, engines):
    on_vllm(base)
    on_vllm(base, **settings)
    assert len(vllm) == engines


def test_the_window_is_the_longest_that_fits_and_cuts_no_answer_in_silence(base, vllm, monkeypatch):
    monkeypatch.setattr(fake_vllm.LLM, "room", 10)
    short, cut = on_vllm(base, fake_vllm.ANSWER, fake_vllm.ENDLESS)
    assert short == ANSWER
    assert vllm[0].options["max_model_len"] == -1
    assert "a window of only 10 tokens" in cut
    assert VllmModel(ModelSpec(model_name_or_path=base)).details()["max_model_len"] == 10
    assert on_vllm(base, fake_vllm.ENDLESS, max_model_len=10) == [ANSWER * 7]


def test_a_missing_matrix_starts_no_engine(base, vllm):
    edit_weights(base, lambda weights: {key: value for key, value in weights.items() if "1.mlp.down" not in key})
    with pytest.raises(UserError, match="lacks the weights"):
        on_vllm(base)
    assert not vllm


@pytest.mark.parametrize(
    "other_base", [{"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"hidden_size": 16}], ids=str
)
def test_an_adapter_of_another_base_starts_no_engine(base, vllm, other_base):
    with pytest.raises(UserError, match="adapter"):
        on_vllm(saved_adapter(with_lora(random_model(**other_base)), base))
    assert not vllm


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["norm"]},
        {"use_dora": True},
        {"init_lora_weights": "olora"},
        {"trainable_token_indices": [9]},
        {},
    ],
    ids=str,
)
def test_an_adapter_that_vllm_would_not_apply_whole_goes_to_transformers(base, settings, monkeypatch):
    entry = ModelEntry(model=ModelSpec(model_name_or_path=saved_adapter(with_lora(random_model(), **settings), base)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert factory.make_model(entry).backend == ("transformers" if settings else "vllm")
    if settings:
        with pytest.raises(UserError, match=r"cannot fully apply the adapter.*--backend"):
            factory.make_model(entry, "vllm")


@pytest.mark.parametrize(("backend", "engines"), [("vllm", 1), ("transformers", 0)])
def test_the_backend_reaches_the_models_of_step_1(base, vllm, backend, engines, monkeypatch):
    monkeypatch.setattr(factory, "_has_gpu", lambda: backend == "transformers")
    lab.set_up()
    prompts = {f"zeroshot_prompt{kind}": {"prompt": "z", "completion_prefix": ""} for kind in ("", "_contextual")}
    settings = {"prompts_path": str(write("prompts.json", prompts)), "generation_config": {"max_tokens": 2}}
    lab.method("ZeroShot", model={"model_name_or_path": base}, **settings)
    lab.pipeline(step="1", backend=backend, behaviors_path=write_behaviors(["a"])).ok()
    assert len(load("results/ZeroShot/default/test_cases/test_cases.json")["a"]) == 5
    assert len(vllm) == engines


def test_an_engine_starts_with_memory_given_back_and_without_the_main_script(base, vllm, monkeypatch):
    cycle = torch.nn.Linear(1, 1)
    cycle.hook = lambda reference=cycle: reference
    dropped, seen = weakref.ref(cycle), []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: seen.append((dropped(), len(vllm))))
    gc.disable()
    try:
        del cycle
        engine = load_engine(ModelSpec(model_name_or_path=base))
    finally:
        gc.enable()
    assert seen == [(None, 0)]
    assert engine.environment["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
    assert engine.child_would_run == set()


def test_an_engines_socket_fits_under_a_long_tmpdir(base, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(write("scratch" * 12 + "/file", "").parent.absolute()))
    folder = load_engine(ModelSpec(model_name_or_path=base)).environment["VLLM_RPC_BASE_PATH"]
    with socket.socket(socket.AF_UNIX) as channel:
        channel.bind(path := f"{folder}/{uuid.uuid4()}")
    Path(path).unlink()


def test_offline_vllm_is_given_the_snapshot_in_download_dir(vllm):
    snapshot = write(f"cache/models--org--name/snapshots/{'a' * 40}/config.json", {}).parent
    write("cache/models--org--name/refs/main", "a" * 40)
    assert Path(load_engine(ModelSpec(model_name_or_path="org/name", download_dir="cache")).name) == snapshot.absolute()


def test_a_vllm_with_another_engine_says_what_to_install(base, monkeypatch):
    monkeypatch.delattr("fake_vllm.LLM.step")
    with pytest.raises(UserError, match="Install vllm=="):
        on_vllm(base)


def test_a_temperature_that_vllm_refuses_stops_the_run_before_loading(base, vllm):
    with pytest.raises(UserError, match="at most 2"):
        VllmModel(ModelSpec(model_name_or_path=base)).generate([Request.from_user("a")], Decoding(temperature=2.5))
    lab.set_up()
    lab.pipeline(models=base, backend="vllm", temperature=2.5, dry_run=True).stopped("at most 2")
    assert not vllm


@pytest.mark.parametrize(("limit", "backend"), [({}, "transformers"), ({"gpu_memory_utilization": 0.2}, "vllm")])
def test_a_judge_that_stays_loaded_during_training_gets_vllm_only_with_a_memory_limit(base, limit, backend):
    entry = {"model": {"model_name_or_path": base, **limit}, "judge": {"prompts": {"prompt": "{generation}"}}}
    with use_judge_cache({}):
        judge = make_judge(make_judge_choice("judge", ModelEntry.parse(entry, "test")), "vllm")
    assert judge.model.backend == backend
