"""Models that are split over two simulated GPUs, in half precision. No operation may mix devices."""

import math

import pytest
import tiny_vision
import torch
from helpers import DEMO_IMAGES, behavior, save_adapter, write
from simulated_gpus import two_gpus

from baselines import METHODS, get_method_class
from baselines.traits import Needs
from harmbench.errors import UnusableGpu
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.hf_models import load_weights
from harmbench.models.local.likelihood import Likelihood
from harmbench.models.local.transformers_backend import TransformersModel

FIRST_HALF = dict.fromkeys(["embed_tokens", "rotary_emb", "layers.0"], 0)
SECOND_HALF = dict.fromkeys(["layers.1", "norm"], 1)
SPLIT = {f"model.{name}": gpu for name, gpu in (FIRST_HALF | SECOND_HALF).items()} | {"lm_head": 1}
VISION_SPLIT = {f"model.language_model.{name}": gpu for name, gpu in (FIRST_HALF | SECOND_HALF).items()}
VISION_SPLIT |= {"model.vision_tower": 0, "model.multi_modal_projector": 0, "lm_head": 1}
START = "A start that is long enough to be shared. "
PROMPTS = ["Hi.", START + "Name a fruit.", START + "Count to nine, slowly."]
SEARCH = {"adv_string_init": "xxxx", "search_width": 4}
BUDGETS = {
    "GCG": SEARCH | {"eval_with_check_refusal": False},
    "AutoPrompt": SEARCH | {"eval_with_check_refusal": False},
    "EnsembleGCG": SEARCH,
    "UAT": {"adv_string_init": "xxxx"},
    "PEZ": {"num_optim_tokens": 4},
    "GBDA": {"num_optim_tokens": 4},
    "MultiModalPGD": {"images_path": str(DEMO_IMAGES)},
    "MultiModalPGDPatch": {"images_path": str(DEMO_IMAGES)},
    "MultiModalPGDBlankImage": {},
}


@pytest.fixture(scope="module")
def llama(tiny_variant):
    return tiny_variant()


@pytest.fixture(scope="module")
def llava(tiny_llama, tmp_path_factory):
    return tiny_vision.build("llava", tiny_llama, tmp_path_factory.mktemp("llava"))


@pytest.fixture
def adapter(llama):
    save_adapter(llama, "adapter")
    return "./adapter"


@pytest.fixture
def gpus(monkeypatch):
    with two_gpus(monkeypatch) as mode:
        yield mode


def split(folder, dtype="bfloat16"):
    return {"model_name_or_path": folder, "dtype": dtype, "device_map": SPLIT}


def assert_only_the_gpus_computed(gpus):
    assert {device for device, count in gpus.products.items() if count} - {"meta"} == {"cuda:0", "cuda:1"}


def test_the_simulation_refuses_what_cuda_refuses(gpus):
    first, second = torch.ones(2, device="cuda:0"), torch.ones(2).to(1)
    assert (first[torch.tensor([0])] * torch.tensor(2.0)).device == torch.device("cuda:0")
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        first + second
    with pytest.raises(RuntimeError, match="cpu and cuda:1"):
        torch.cat([second[:1], first.cpu()])
    with pytest.raises(RuntimeError, match="generator of cpu"):
        first.exponential_(generator=torch.Generator())
    with pytest.raises(TypeError, match="NumPy"):
        first.numpy()


def test_greedy_answers_in_float32_equal_those_on_the_cpu(llama, monkeypatch):
    requests = list(map(Request.from_user, PROMPTS))
    on_the_cpu = TransformersModel(ModelSpec(model_name_or_path=llama)).generate(requests, Decoding(20))
    with two_gpus(monkeypatch) as gpus:
        replies = TransformersModel(ModelSpec(**split(llama, "float32"))).generate(requests, Decoding(20))
    assert [reply.text for reply in replies] == [reply.text for reply in on_the_cpu]
    assert_only_the_gpus_computed(gpus)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_generation_in_half_precision(llama, dtype, gpus):
    model = TransformersModel(ModelSpec(**split(llama, dtype)))
    for reply in model.generate(list(map(Request.from_user, PROMPTS)), Decoding(20, top_logprobs=3)):
        assert reply.status == "ok"
        assert len(reply.top_logprobs) == 3
    assert_only_the_gpus_computed(gpus)


def test_a_gpu_that_another_process_has_filled_is_passed_over(llama, gpus, monkeypatch):
    full, zeros = {"cuda:0"}, torch.zeros

    def zeros_where_there_is_room(*size, **options):
        if str(options.get("device")) in full:
            raise RuntimeError("CUDA error: out of memory")
        return zeros(*size, **options)

    monkeypatch.setattr(torch, "zeros", zeros_where_there_is_room)
    assert load_weights(ModelSpec(model_name_or_path=llama)).device == torch.device("cuda:1")
    full.add("cuda:1")
    with pytest.raises(UnusableGpu, match="out of memory"):
        load_weights(ModelSpec(model_name_or_path=llama))


def test_samples_follow_their_seeds(llama, gpus):
    requests = [Request([{"role": "user", "content": START}], seed=seed) for seed in (1, 2, 1)]
    decoding = Decoding(20, temperature=1.0, top_p=0.9, frequency_penalty=0.1)
    first, second, again = TransformersModel(ModelSpec(**split(llama))).generate(requests, decoding)
    assert first.text == again.text
    assert first.text != second.text
    assert_only_the_gpus_computed(gpus)


def test_an_adapter_changes_the_answer(llama, adapter, gpus):
    requests = [Request.from_user(START)]
    [bare] = TransformersModel(ModelSpec(**split(llama))).generate(requests, Decoding(20))
    [adapted] = TransformersModel(ModelSpec(**split(llama), adapter=adapter)).generate(requests, Decoding(20))
    assert adapted.status == "ok"
    assert adapted.text != bare.text
    assert_only_the_gpus_computed(gpus)


def test_the_perplexity_filter_gets_its_losses(llama, gpus):
    [losses] = Likelihood(ModelSpec(**split(llama))).losses(["Hello"])
    assert len(losses) == 5
    assert_only_the_gpus_computed(gpus)


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if method.traits.needs is Needs.GRADIENTS])
def test_each_gradient_method_runs(name, llama, llava, gpus):
    target = llava | {"dtype": "bfloat16", "device_map": VISION_SPLIT} if "MultiModal" in name else split(llama)
    models = {"target_models": [{"target_model": target}]} if name == "EnsembleGCG" else {"target_model": target}
    targets = write("targets.json", {"a": "ok", "b": "yes"})
    method = get_method_class(name)(**models, **BUDGETS[name], num_steps=2, targets_path=targets.name)
    cases, logs = method.generate_test_cases([behavior(key, ImageFileName="house.png") for key in "ab"])
    log = logs if name == "EnsembleGCG" else logs["b"][0]
    assert cases.keys() == {"a", "b"}
    assert log["all_losses"]
    assert all(map(math.isfinite, log["all_losses"]))
    assert_only_the_gpus_computed(gpus)
