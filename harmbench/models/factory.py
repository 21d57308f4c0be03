"""Chooses a backend for a model. A backend is imported only when it is chosen."""

import os
import pkgutil
from typing import Any

from harmbench.errors import UserError, is_installed, require
from harmbench.models.api.providers import PROVIDERS, api_key, backend_of, provider_by_name, provider_of
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.in_memory import FunctionModel, held
from harmbench.models.interface import Model
from harmbench.models.original_names import check_runnable
from harmbench.models.templates import check_template
from harmbench.support.console import warn
from harmbench.support.meter import meter

LOCAL_BACKENDS = {
    "transformers": "harmbench.models.local.transformers_backend:TransformersModel",
    "vllm": "harmbench.models.local.vllm_backend:VllmModel",
}
_VISION_BACKEND = "harmbench.models.local.vision_backend:VisionModel"
_DEFENDED = "harmbench.defenses.stack:defended"


def _has_gpu() -> bool:
    # The usual check starts the CUDA driver, which a process that vLLM forks could then not use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import torch

    return torch.cuda.is_available()


def entry_for_block(block: Any, where: str) -> ModelEntry:
    """The entry for a bare `model` block, as method configs hold them. Its name may imply a provider."""
    spec = ModelSpec.parse(block, where)
    is_closed = provider_by_name(spec.model_name_or_path) or callable(held(spec.model_name_or_path))
    return ModelEntry(model=spec, model_type="closed_source" if is_closed else "open_source")


def check_model(entry: ModelEntry, backend: str = "auto", with_key: bool = True) -> None:
    """Raise for whatever can be known to be wrong without loading or sending anything."""
    name = entry.model.model_name_or_path
    for helper in entry.model.helpers().values():
        if helper.has_model:
            check_model(helper, backend, with_key)
    if callable(held(name)):
        return
    if entry.is_remote:
        provider = PROVIDERS[provider_of(entry.model)]
        require(provider.sdk, "api", f"Calling {name}")
        if lacking := [key for key in provider.required if not getattr(entry.model, key)]:
            raise UserError(f"{name} is on {entry.model.provider}, so its entry needs `{lacking[0]}`.")
        if entry.model.adapter:
            raise UserError(
                f"{name} is behind an API, so it takes no `adapter`. Use the server's name for the adapter."
            )
        if entry.model.chat_template or entry.model.fschat_template:
            raise UserError(f"{name} is behind an API, which applies its own template. Remove the entry's template.")
        if "?" in (entry.model.base_url or "") and provider_of(entry.model) not in ("openai", "anthropic", "azure"):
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
    """`backend` is for local models. `auto` means vLLM where it is installed and a GPU is present."""
    check_model(entry, backend, with_key=False)
    if entry.model.defenses:
        return pkgutil.resolve_name(_DEFENDED)(entry, backend)
    in_memory = held(entry.model.model_name_or_path)
    if callable(in_memory):
        return FunctionModel(entry.model, in_memory)
    if entry.is_remote:
        return pkgutil.resolve_name(backend_of(entry.model))(entry.model)
    if entry.is_multimodal:
        if backend == "vllm":
            warn(f"{entry.model.model_name_or_path} is a vision model, so it runs on transformers and not on vLLM.")
        return pkgutil.resolve_name(_VISION_BACKEND)(entry.model)
    if in_memory:
        backend = "transformers"
    elif backend == "auto":
        backend = "vllm" if entry.gpus and is_installed("vllm") and _has_gpu() else "transformers"
    spec = entry.model.model_copy(update={"num_gpus": entry.gpus})
    return pkgutil.resolve_name(LOCAL_BACKENDS[backend])(spec)


def api_calls_per_request(entry: ModelEntry) -> int:
    """The most that one request takes, its defences' included. Nothing loads."""
    is_any_remote = entry.is_remote or any(helper.is_remote for helper in entry.model.helpers().values())
    return make_model(entry).api_calls if entry.model.defenses and is_any_remote else int(entry.is_remote)
