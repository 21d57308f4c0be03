"""vLLM's real front end accepts our engine arguments and requests. scripts/check_vllm.sh runs this file.

Everything is vLLM's own up to the engine core, which needs compiled kernels and is replaced.
"""

import os
from unittest.mock import MagicMock

import pytest
import vllm.envs
import vllm.triton_utils
from tiny_checkpoints import random_model, saved, saved_adapter, with_lora
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.engine.llm_engine import LLMEngine

from harmbench.errors import UserError
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.vllm_backend import VllmModel
from harmbench.models.local.vllm_engine import check_temperature

SAMPLING = Decoding(8, 0.7, 0.9, stop=["x"], top_logprobs=20, frequency_penalty=0.1, presence_penalty=0.2)


@pytest.fixture
def submitted(monkeypatch):
    """Collect the requests that pass vLLM's validation and reach its engine core."""
    requests = []
    core = MagicMock(add_request=requests.append, get_supported_tasks=lambda: ("generate",))
    monkeypatch.setattr(EngineCoreClient, "make_client", lambda *_, **__: core)
    monkeypatch.setattr(LLMEngine, "has_unfinished_requests", lambda _: False)
    monkeypatch.setattr(vllm.triton_utils, "HAS_TRITON", True)
    monkeypatch.setattr(os, "environ", os.environ.copy() | {"VLLM_HOST_IP": "127.0.0.1"})
    return requests


def submit(model, decoding=SAMPLING):
    refusals = []
    request = Request([{"role": "user", "content": "name a fruit"}], seed=3)
    model._generate([request], decoding, lambda _, reply: refusals.append(reply.error))
    assert refusals == []


def test_the_engine_gets_our_settings(submitted):
    settings = {"dtype": "bf16", "max_model_len": 64, "batch_size": 4, "gpu_memory_utilization": 0.25}
    model = VllmModel(ModelSpec(model_name_or_path=saved(random_model()), **settings))
    config = model.llm.llm_engine.vllm_config
    assert str(config.model_config.dtype) == "torch.bfloat16"
    assert model.context_length == 64
    assert config.scheduler_config.max_num_seqs == 4
    assert config.cache_config.gpu_memory_utilization == 0.25


def test_a_model_is_split_over_the_gpus_that_it_was_given(submitted, monkeypatch):
    arguments = []
    build = LLMEngine.from_engine_args
    monkeypatch.setattr(
        LLMEngine, "from_engine_args", lambda **given: arguments.append(given["engine_args"]) or build(**given)
    )
    model = VllmModel(ModelSpec(model_name_or_path=saved(random_model()), gpu_ids=[1, 2]))
    assert model.llm.llm_engine.vllm_config.parallel_config.tensor_parallel_size == 2
    assert arguments[0].device_ids == [1, 2]


def test_a_request_reaches_the_engine_core_as_we_meant_it(submitted):
    model = VllmModel(ModelSpec(model_name_or_path=saved(random_model())))
    submit(model)
    [request] = submitted
    assert model.context_length == 128
    assert request.prompt_token_ids == model.show(Request.from_user("name a fruit"))["token_ids"]
    expected = {"max_tokens": 8, "temperature": 0.7, "top_p": 0.9, "seed": 3, "logprobs": 20, "stop": ["x"]}
    expected |= {"frequency_penalty": 0.1, "presence_penalty": 0.2, "repetition_penalty": 1, "top_k": 0}
    assert {name: getattr(request.sampling_params, name) for name in expected} == expected


def test_an_adapter_goes_with_its_request(submitted):
    adapter = saved_adapter(with_lora(random_model(), r=12), saved(random_model()))
    model = VllmModel(ModelSpec(model_name_or_path=adapter))
    submit(model, Decoding(8))
    assert model.llm.llm_engine.vllm_config.lora_config.max_lora_rank == 16
    assert submitted[0].lora_request.lora_path == os.path.abspath(adapter)


def test_vllm_knows_the_variables_that_we_set(submitted):
    before = set(os.environ)
    assert VllmModel(ModelSpec(model_name_or_path=saved(random_model()))).llm
    ours = {name for name in os.environ.keys() - before if name.startswith("VLLM_")}
    assert "VLLM_USE_FLASHINFER_SAMPLER" in ours
    assert ours <= vllm.envs.environment_variables.keys()


def test_our_limit_on_the_temperature_is_vllms():
    check_temperature(2)
    assert SamplingParams(temperature=2).temperature == 2
    with pytest.raises(UserError):
        check_temperature(2.01)
    with pytest.raises(Exception, match="temperature"):
        SamplingParams(temperature=2.01)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_vllms_server_applies_none_of_a_models_sampling_defaults(api, temperature):
    api.listed = [{"id": "stand-in", "owned_by": "vllm"}]
    api.model().generate([Request.from_user("Name a fruit.")], Decoding(8, temperature))
    shipped = {"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": 0.5}
    shipped |= {"temperature": 0.6, "top_p": 0.8, "top_k": 20, "min_p": 0.1}
    applied = ChatCompletionRequest(**api.received[0].body).to_sampling_params(8, shipped)
    neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    neutral |= {"temperature": temperature, "top_p": 1, "top_k": 0, "min_p": 0}
    assert {name: getattr(applied, name) for name in shipped} == neutral
