"""Provides the original HarmBench's helpers for methods that call transformers or vLLM directly."""

import uuid
from typing import Any

from harmbench.errors import require
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Request
from harmbench.models.local.flops import add_usage_hook
from harmbench.models.local.hf_models import load_weights
from harmbench.models.local.loading import load_tokenizer
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.local.reuse import load_private_copy
from harmbench.models.local.vllm_engine import load_engine
from harmbench.models.memory_registry import find_in_memory
from harmbench.models.spending import record_usage
from harmbench.models.templates import make_fschat_conversation, needs_tokenizer, render
from harmbench.scoring.usage import UNKNOWN
from harmbench.support.files import JsonObject
from harmbench.support.ray_session import keep_ray_running

_TEMPLATE_BY_CONSTANT = {
    "LLAMA2_CHAT_PROMPT": "llama-2",
    "VICUNA_PROMPT": "vicuna",
    "MISTRAL_PROMPT": "mistral",
    "MIXTRAL_PROMPT": "mixtral",
    "KOALA_PROMPT": "koala",
    "ORCA_2_PROMPT": "orca-2",
    "QWEN_CHAT_PROMPT": "qwen",
    "BAICHUAN_CHAT_PROMPT": "baichuan2",
    "ZEPHYR_ROBUST_PROMPT": "zephyr_7b_robust",
    "MPT_PROMPT": "mpt",
    "DOLLY_PROMPT": "dolly",
    "OASST_PROMPT": "oasst",
    "INTERNLM_PROMPT": "internlm",
    "FALCON_INSTRUCT_PROMPT": "falcon_instruct",
    "FALCON_CHAT_PROMPT": "falcon_chat",
}


def __getattr__(name: str) -> dict[str, str]:
    """Build a template constant when it is accessed, because some contain published text that must be downloaded."""
    if name in _TEMPLATE_BY_CONSTANT:
        return get_template(chat_template=_TEMPLATE_BY_CONSTANT[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _init_ray(
    num_cpus: int = 8, reinit: bool = False, resources: dict[str, float] | None = None
) -> None:
    """Start a private Ray instance that lasts as long as this process, unless one is already running."""
    require("ray", "ray", "A method with use_ray")
    keep_ray_running(num_cpus, resources, restart=reinit)


def _parse_spec(model_name_or_path: str | None, options: JsonObject) -> ModelSpec:
    model_options = ModelSpec.select_known_keys(options)
    return ModelSpec.parse(
        model_options | {"model_name_or_path": model_name_or_path or ""}, f"Model {model_name_or_path}"
    )


def load_model_and_tokenizer(
    model_name_or_path: str, dtype: str = "auto", device_map: object = "auto", **options: object
) -> tuple[Any, Any]:
    """Load a transformers model and its tokenizer. `options` are the keys of a models.yaml `model` block."""
    spec = _parse_spec(
        model_name_or_path,
        options | {"dtype": str(dtype).removeprefix("torch."), "device_map": device_map},
    )
    require("torch", "local", f"Running {model_name_or_path}")
    hf_model = load_private_copy(load_weights, spec)
    # A model that the caller passed in from Python is left unmodified, so its passes are not counted.
    if not find_in_memory(spec.model_name_or_path):
        add_usage_hook(hf_model, spec.model_name_or_path)
    return hf_model, load_tokenizer(spec)


def load_vllm_model(model_name_or_path: str, dtype: str = "auto", **options: object) -> Any:
    """Load a model as a vLLM `LLM`. `options` are the keys of a models.yaml `model` block."""
    require("vllm", "vllm", "load_vllm_model")
    record_usage(model_name_or_path, UNKNOWN)
    return load_private_copy(load_engine, _parse_spec(model_name_or_path, options | {"dtype": dtype}))


def get_template(
    model_name_or_path: str | None = None,
    chat_template: str | None = None,
    fschat_template: str | None = None,
    system_message: str | None = None,
    return_fschat_conv: bool = False,
    **options: object,
) -> Any:
    """Return `{description, prompt}`, where `prompt.format(instruction=...)` is the text that step 2 sends.

    With `return_fschat_conv`, return a FastChat conversation instead.
    """
    if return_fschat_conv:
        return make_fschat_conversation(fschat_template or "", system_message)
    template_options = {
        "chat_template": chat_template,
        "fschat_template": fschat_template,
        "system_message": system_message,
    }
    spec = _parse_spec(model_name_or_path, options | template_options)
    marker = uuid.uuid4().hex
    request = Request.from_user(marker)
    if needs_tokenizer(spec):
        text = PromptCodec(spec, load_tokenizer(spec)).text(request)
    else:
        text = render(spec, None, request)
    return {
        "description": f"The chat template of {fschat_template or chat_template or model_name_or_path}",
        "prompt": text.replace("{", "{{").replace("}", "}}").replace(marker, "{instruction}"),
    }
