"""Stands in for vLLM where it cannot be installed. test_real_vllm.py runs the real one."""

import math
import multiprocessing.spawn
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from harmbench.models import factory, gpus
from harmbench.pipeline import run

# Prompts that hold these are refused, kill the engine, overflow, or get an answer that never ends.
REFUSED, FATAL, OVERFLOWING, ENDLESS = 9, 8, 10, 11
ANSWER = 44


class VLLMValidationError(Exception):
    pass


class EngineDeadError(Exception):
    pass


class LLM:
    # The tokens that its cache has room for.
    room = 10**6

    def __init__(self, name, **options):
        wanted = options.get("max_model_len")
        self.model_config = SimpleNamespace(max_model_len=min(self.room, 128) if wanted == -1 else wanted)
        self.name, self.options, self.llm_engine, self.adapters, self._waiting = name, options, self, [], {}
        self.environment, self.samplings = dict(os.environ), []
        self.child_would_run = multiprocessing.spawn.get_preparation_data("core").keys() & {
            "init_main_from_path",
            "init_main_from_name",
        }
        self.started.append(self)

    def add_request(self, request_id, prompt, sampling, lora_request=None):
        if REFUSED in prompt["prompt_token_ids"]:
            raise VLLMValidationError("no nines")
        self._waiting[request_id] = prompt["prompt_token_ids"], sampling
        self.adapters.append(lora_request)
        self.sampling = sampling
        self.samplings.append(sampling)

    def has_unfinished_requests(self):
        return bool(self._waiting)

    def step(self):
        request_id, (tokens, sampling) = self._waiting.popitem()
        if FATAL in tokens:
            raise EngineDeadError
        length, reason = (sampling["max_tokens"], "length") if ENDLESS in tokens else (1, "stop")
        step = {ANSWER: SimpleNamespace(logprob=math.nan if OVERFLOWING in tokens else -0.5)}
        logprobs = None if sampling["logprobs"] is None else [step] * length
        answer = SimpleNamespace(finish_reason=reason, logprobs=logprobs, token_ids=[ANSWER] * length)
        return [SimpleNamespace(finished=True, request_id=request_id, outputs=[answer])]


def install(monkeypatch):
    """Replace vLLM with the stand-in, and return the list of the engines that it starts."""
    modules = {
        "vllm": SimpleNamespace(LLM=LLM),
        "vllm.lora.request": SimpleNamespace(LoRARequest=lambda name, number, path: (number, Path(path).name)),
        "vllm.sampling_params": SimpleNamespace(SamplingParams=dict, RequestOutputKind=SimpleNamespace(FINAL_ONLY=2)),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(factory, "require", lambda *_: None)
    for module in (gpus, factory, run):
        monkeypatch.setattr(module, "is_installed", lambda _: True)
    for name in (
        "PYTORCH_NVML_BASED_CUDA_CHECK",
        "VLLM_WORKER_MULTIPROC_METHOD",
        "VLLM_RPC_BASE_PATH",
        "VLLM_USE_FLASHINFER_SAMPLER",
    ):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setattr(LLM, "started", [], raising=False)
    return LLM.started
