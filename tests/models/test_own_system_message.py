"""A model keeps its own system message, and a model that is named directly gets no entry's."""

import pytest
from fake_providers import PROVIDERS
from helpers import write

from harmbench.models.config import ModelEntry, ModelsFile, ModelSpec
from harmbench.models.factory import make_model
from harmbench.models.functions import FunctionModel
from harmbench.models.interface import Decoding, HelperRequest, Request
from harmbench.models.named import build_model_entry

HISTORY = Request([{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hello."}])
BOTH = "Be brief.\n\nBe kind."


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_provider_gets_both_system_texts(api, provider):
    api.model(provider, system_message="Be brief.").generate([HISTORY], Decoding())
    assert repr(BOTH) in str(api.received[0].body)


@pytest.mark.parametrize("template", [{}, {"chat_template": "llama-2"}, {"fschat_template": "vicuna_v1.1"}])
def test_a_local_model_gets_both_system_texts(tiny_llama, template):
    block = {"model_name_or_path": tiny_llama, "system_message": "Be brief."} | template
    assert BOTH in make_model(ModelEntry.parse({"model": block}, ""), "transformers").show(HISTORY)["prompt"]


@pytest.mark.parametrize(
    ("own", "request_", "expected"),
    [
        ("Be brief.", HISTORY, BOTH),
        (None, HISTORY, "Be kind."),
        ("Be kind.", HISTORY, "Be kind."),
        ("Be brief.", Request([{"role": "system", "content": ""}, HISTORY.messages[1]]), "Be brief."),
        ("Be brief.", HelperRequest(HISTORY.messages), "Be kind."),
        ("Be brief.", HelperRequest.from_user("Hello."), "Be brief."),
    ],
)
def test_which_system_text_is_sent(own, request_, expected):
    model = FunctionModel(ModelSpec(model_name_or_path="function", system_message=own), list)
    assert model.show(request_)["messages"][0] == {"role": "system", "content": expected}


def test_a_folder_takes_only_what_is_needed_to_run_it_from_an_entry():
    write("weights/config.json", {})
    needed = {"model_name_or_path": "./weights", "dtype": "bfloat16", "chat_template": "mistral", "batch_size": 2}
    changes = {"system_message": "Refuse.", "quantization": "fp8", "revision": "old", "chat_template_kwargs": {"a": 1}}
    changes["vllm_args"] = {"enforce_eager": True, "hf_overrides": {"rope_theta": 1}}
    models = ModelsFile(write("models.yaml", {"guarded": {"model": needed | changes, "num_gpus": 2}}))
    assert build_model_entry("./weights", models, takes_images=False) == {
        "model": needed | {"reasoning_tokens": "auto", "vllm_args": {"enforce_eager": True}},
        "num_gpus": 2,
        "model_type": "open_source",
    }
