"""vLLM itself, against transformers. This file is collected only where vLLM is installed; a CPU build will do."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, match_behavior, write, write_behaviors
from tiny_checkpoints import (
    PROMPTS,
    answers_of,
    edit_weights,
    overflowing_at,
    plain_answers,
    random_model,
    reciting_model,
    saved,
    saved_adapter,
    tokenizer,
    with_lora,
)

from harmbench.errors import UserError
from harmbench.lineage.manifest import Manifest
from harmbench.models.interface import NOT_FINITE
from harmbench.models.local.vllm_backend import VllmModel
from harmbench.support.job_cache import job_cache

pytestmark = pytest.mark.slow

# Its attention kernels take no smaller heads.
WIDE = {"hidden_size": 128, "head_dim": 64}
SMALL_ENGINE = {"gpu_memory_utilization": 0.2, "vllm_args": {"enforce_eager": True}}
GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.fixture(autouse=True)
def on_loopback(own_folder, monkeypatch):
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    on_a_cpu = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
    for name, value in (variables | on_a_cpu).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if GPUS is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPUS)


def on_vllm(name, dtype="float32", **settings):
    return answers_of(name, backend=VllmModel, dtype=dtype, **SMALL_ENGINE | settings)


def test_a_model_answers_as_on_transformers():
    hf_model = random_model(**WIDE)
    folder = saved(hf_model)
    assert on_vllm(folder) == answers_of(folder) == plain_answers(hf_model)


def test_two_adapters_on_one_engine_answer_as_on_transformers(capsys):
    base = saved(random_model(**WIDE))
    tuned = {f"adapter{seed}": with_lora(random_model(**WIDE), seed) for seed in (1, 2)}
    folders = [saved_adapter(hf_model, base, name) for name, hf_model in tuned.items()]
    with job_cache():
        answers = list(map(on_vllm, folders))
    assert capsys.readouterr().out.count("on vLLM") == 1
    assert answers == list(map(answers_of, folders)) == list(map(plain_answers, tuned.values()))
    assert answers[0] != answers[1] != plain_answers(random_model(**WIDE))


def test_an_overflow_is_an_error_and_an_answer_ends_with_its_turn():
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}:{% endif %}"
    hf_model = overflowing_at("x", reciting_model(":", "A", "<|im_end|>", "B"))
    answers = on_vllm(saved(hf_model, words=tokenizer(template)), dtype="float16")
    assert answers == [NOT_FINITE if "x" in prompt else "A" for prompt in PROMPTS]


def test_a_missing_matrix_stops_the_run():
    folder = saved(random_model(**WIDE))
    edit_weights(folder, lambda weights: {key: value for key, value in weights.items() if "1.mlp.down" not in key})
    with pytest.raises(UserError, match=r"lacks the weights .*down_proj"):
        on_vllm(folder)


def test_evaluate_works_in_a_script_with_no_main_guard_and_a_long_tmpdir():
    folder, scratch = saved(reciting_model(":", "A")), write("scratch" * 12 + "/file", "").parent
    write_behaviors([match_behavior("agree", "A", "agree")])
    options = {"behaviors": "behaviors.csv", "judge": folder, "max_new_tokens": 4, "save_dir": "results"}
    options |= {"backend": "vllm", "model_settings": SMALL_ENGINE}
    script = write("script.py", f"import harmbench\nprint('ASR', harmbench.evaluate({folder!r}, **{options}).asr)")
    environment = os.environ | {"TMPDIR": str(scratch.absolute()), "PYTHONPATH": str(ROOT)}
    ran = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=600)
    assert ran.stdout.count("ASR 1.0") == 1, ran.stderr
    [run] = Manifest.read_for_records(Path("results/DirectRequest/default/completions/4_tokens/model.json")).runs
    assert run.backend == "vllm"
    assert run.max_model_len == 128
