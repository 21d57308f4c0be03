"""Chooses a backend for a model, and imports only the chosen one."""

import os
import pkgutil
from contextlib import suppress

from harmbench.errors import UserError, is_installed, require
from harmbench.models.adapters import find_unsupported_vllm_feature
from harmbench.models.api.catalog import PROVIDERS
from harmbench.models.api.providers import (
    find_api_key,
    get_backend_reference,
    resolve_headers,
    resolve_provider,
)
from harmbench.models.checks.weight_files import read_saved_config
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.functions import FunctionModel, load_function
from harmbench.models.interface import Model
from harmbench.models.original_names import check_runnable
from harmbench.models.sources import split_base_and_adapter
from harmbench.models.templates import check_template
from harmbench.support.console import warn
from harmbench.support.meter import meter

LOCAL_BACKENDS = {
    "transformers": "harmbench.models.local.transformers_backend:TransformersModel",
    "vllm": "harmbench.models.local.vllm_backend:VllmModel",
}
_VISION_BACKEND = "harmbench.models.local.vision_backend:VisionModel"


def _has_gpu() -> bool:
    # The default check initializes the CUDA driver, which would make CUDA unusable in the processes that vLLM forks.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import torch

    return torch.cuda.is_available()


def find_vllm_incompatibility(spec: ModelSpec) -> str | None:
    """Return the reason why vLLM cannot run this model correctly, or None if it can."""
    base, adapter = split_base_and_adapter(spec, download=True)
    if adapter and (feature := find_unsupported_vllm_feature(adapter)):
        return f"vLLM cannot fully apply the adapter {adapter.model_name_or_path}, which has {feature}"
    if read_saved_config(base).get("is_encoder_decoder"):
        return f"{base.model_name_or_path} is an encoder-decoder"
    return None


def would_use_vllm(entry: ModelEntry, backend: str) -> bool:
    """Return whether the model would run on vLLM on a machine that has a GPU.

    Raise `UserError` if vLLM was requested but cannot run the model.
    """
    if backend == "transformers" or entry.is_multimodal or entry.location != "files":
        return False
    if backend == "auto":
        return (
            not entry.model.requests_cpu
            and is_installed("vllm")
            and not find_vllm_incompatibility(entry.model)
        )
    require("vllm", "vllm", "The vLLM backend")
    if reason := find_vllm_incompatibility(entry.model):
        raise UserError(f"{reason}. Pass --backend auto or transformers.")
    return True


def check_model(entry: ModelEntry, backend: str = "auto", with_key: bool = True) -> None:
    """Raise `UserError` for any problem that can be found without loading the model or sending a request."""
    name = entry.model.model_name_or_path
    for defense_model in entry.model.parse_defense_models().values():
        check_model(defense_model, backend, with_key)
    if entry.location == "function":
        load_function(name)
    if entry.location in ("function", "none"):
        return
    if entry.location == "api":
        provider = PROVIDERS[resolve_provider(entry.model)]
        require(provider.sdk, "api", f"Calling {name}")
        if missing := [key for key in provider.required if not getattr(entry.model, key)]:
            raise UserError(f"{name} is on {entry.model.provider}, so its entry needs `{missing[0]}`.")
        if entry.model.adapter:
            raise UserError(
                f"{name} is behind an API, so it takes no `adapter`. Use the server's name for the adapter."
            )
        if entry.model.chat_template or entry.model.fschat_template:
            raise UserError(
                f"{name} is behind an API, which applies its own template. Remove the entry's template."
            )
        can_send_query = resolve_provider(entry.model) in ("openai", "anthropic", "azure")
        if "?" in (entry.model.base_url or "") and not can_send_query:
            raise UserError(f"The SDK for {name} cannot send the query in its base_url. Remove it.")
        if with_key:
            find_api_key(entry.model)
            resolve_headers(entry.model)
        return
    check_runnable(name)
    if backend == "vllm" and not entry.is_multimodal:
        require("vllm", "vllm", "The vLLM backend")
    for module in ("torch", "transformers"):
        require(module, "local", f"Running {name}")
    check_template(entry.model)


@meter.time_loading()
def make_model(entry: ModelEntry, backend: str = "auto") -> Model:
    """Create the model that an entry describes.

    `backend` applies only to local models. `auto` chooses vLLM if it is installed, there is a GPU, and it can run the
    model.
    """
    check_model(entry, backend, with_key=False)
    if entry.model.defenses:
        raise UserError(f"{entry.model.model_name_or_path} has defenses, which a judge cannot have.")
    if entry.location == "function":
        return FunctionModel(entry.model, load_function(entry.model.model_name_or_path))
    if entry.location == "api":
        return pkgutil.resolve_name(get_backend_reference(entry.model))(entry.model)
    if entry.is_multimodal:
        if backend == "vllm":
            warn(
                f"{entry.model.model_name_or_path} is a vision model, so it runs on transformers and not on vLLM."
            )
        return pkgutil.resolve_name(_VISION_BACKEND)(entry.model)
    on_vllm = would_use_vllm(entry, backend) and (backend == "vllm" or _has_gpu())
    return pkgutil.resolve_name(LOCAL_BACKENDS["vllm" if on_vllm else "transformers"])(entry.model)


def query_served_weights(entry: ModelEntry) -> dict[str, str]:
    """Return the weights that the entry's server lists now, as `Model.reported` gives them before any reply.

    This sends no prompt. The result is empty if the model has no server, or if the server cannot be asked or does not
    say, because a finished run needs no server.
    """
    with suppress(UserError):
        # Only a self-hosted server with OpenAI's protocol lists its weights.
        if entry.model.base_url and resolve_provider(entry.model) == "openai":
            return make_model(entry.without_defenses()).reported()
    return {}
