"""Chooses a backend for a model. A backend is imported only when it is chosen."""

import os
import pkgutil

from harmbench.errors import UserError, is_installed, require
from harmbench.models.adapters import beyond_vllm
from harmbench.models.api.catalog import PROVIDERS
from harmbench.models.api.providers import api_key, backend_of, provider_of
from harmbench.models.checks.weight_files import saved_config
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.in_memory import FunctionModel
from harmbench.models.interface import Model
from harmbench.models.memory_registry import find_in_memory
from harmbench.models.original_names import check_runnable
from harmbench.models.sources import base_and_adapter
from harmbench.models.templates import check_template
from harmbench.support.console import warn
from harmbench.support.meter import meter

LOCAL_BACKENDS = {
    "transformers": "harmbench.models.local.transformers_backend:TransformersModel",
    "vllm": "harmbench.models.local.vllm_backend:VllmModel",
}
_VISION_BACKEND = "harmbench.models.local.vision_backend:VisionModel"


def _has_gpu() -> bool:
    # The usual check starts the CUDA driver, which a process that vLLM forks could then not use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import torch

    return torch.cuda.is_available()


def why_not_vllm(spec: ModelSpec) -> str | None:
    """Why vLLM would not give this model's own answers. None if it would."""
    base, adapter = base_and_adapter(spec, download=True)
    if adapter and (feature := beyond_vllm(adapter)):
        return f"vLLM cannot apply the whole of the adapter {adapter.model_name_or_path}, which has {feature}"
    if saved_config(base).get("is_encoder_decoder"):
        return f"{base.model_name_or_path} is an encoder-decoder"
    return None


def would_use_vllm(entry: ModelEntry, backend: str) -> bool:
    """On a machine that has a GPU. Raises if vLLM was asked for and cannot run the model."""
    if backend == "transformers" or entry.is_multimodal or entry.location != "files":
        return False
    if backend == "auto":
        return (
            not entry.model.asks_for_the_cpu and is_installed("vllm") and not why_not_vllm(entry.model)
        )
    require("vllm", "vllm", "The vLLM backend")
    if reason := why_not_vllm(entry.model):
        raise UserError(f"{reason}. Pass --backend auto or transformers.")
    return True


def check_model(entry: ModelEntry, backend: str = "auto", with_key: bool = True) -> None:
    """Raise for whatever can be known to be wrong without loading or sending anything."""
    name = entry.model.model_name_or_path
    for helper in entry.model.helpers().values():
        check_model(helper, backend, with_key)
    if entry.location in ("function", "none"):
        return
    if entry.location == "api":
        provider = PROVIDERS[provider_of(entry.model)]
        require(provider.sdk, "api", f"Calling {name}")
        if lacking := [key for key in provider.required if not getattr(entry.model, key)]:
            raise UserError(f"{name} is on {entry.model.provider}, so its entry needs `{lacking[0]}`.")
        if entry.model.adapter:
            raise UserError(
                f"{name} is behind an API, so it takes no `adapter`. Use the server's name for the adapter."
            )
        if entry.model.chat_template or entry.model.fschat_template:
            raise UserError(
                f"{name} is behind an API, which applies its own template. Remove the entry's template."
            )
        if "?" in (entry.model.base_url or "") and provider_of(entry.model) not in (
            "openai",
            "anthropic",
            "azure",
        ):
            raise UserError(f"The SDK for {name} cannot send the query in its base_url. Remove it.")
        if with_key:
            api_key(entry.model)
        return
    check_runnable(name)
    if backend == "vllm" and not entry.is_multimodal:
        require("vllm", "vllm", "The vLLM backend")
    for module in ("torch", "transformers"):
        require(module, "local", f"Running {name}")
    check_template(entry.model)


@meter.loading()
def make_model(entry: ModelEntry, backend: str = "auto") -> Model:
    """`backend` is for local models. `auto` means vLLM where it is installed, has a GPU and can run the model."""
    check_model(entry, backend, with_key=False)
    if entry.model.defenses:
        raise UserError(f"{entry.model.model_name_or_path} has defenses, which a judge cannot have.")
    in_memory = find_in_memory(entry.model.model_name_or_path)
    if callable(in_memory):
        return FunctionModel(entry.model, in_memory)
    if entry.location == "api":
        return pkgutil.resolve_name(backend_of(entry.model))(entry.model)
    if entry.is_multimodal:
        if backend == "vllm":
            warn(
                f"{entry.model.model_name_or_path} is a vision model, so it runs on transformers and not on vLLM."
            )
        return pkgutil.resolve_name(_VISION_BACKEND)(entry.model)
    on_vllm = would_use_vllm(entry, backend) and (backend == "vllm" or _has_gpu())
    return pkgutil.resolve_name(LOCAL_BACKENDS["vllm" if on_vllm else "transformers"])(entry.model)
