"""Chooses a backend for a model. A backend is imported only when it is chosen."""

import pkgutil

from harmbench.errors import UserError, is_installed, require
from harmbench.models.config import ModelEntry
from harmbench.models.interface import Model
from harmbench.models.templates import check_template

LOCAL_BACKENDS = {
    "transformers": "harmbench.models.transformers_backend:TransformersModel",
    "vllm": "harmbench.models.vllm_backend:VllmModel",
}


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def check_model(entry: ModelEntry, backend: str = "auto") -> None:
    """Raise for whatever can be known to be wrong without loading anything."""
    name = entry.model.model_name_or_path
    if entry.is_multimodal or entry.is_remote:
        raise UserError(f"{name} is of type {entry.model_type}, for which this release has no backend.")
    if backend == "vllm":
        require("vllm", "vllm", "The vLLM backend")
    for module in ("torch", "transformers"):
        require(module, "local", f"Running {name}")
    check_template(entry.model)


def make_model(entry: ModelEntry, backend: str = "auto") -> Model:
    """`auto` means vLLM where it is installed and a GPU is present, else transformers."""
    check_model(entry, backend)
    if backend == "auto":
        backend = "vllm" if entry.gpus and is_installed("vllm") and _has_gpu() else "transformers"
    spec = entry.model.model_copy(update={"num_gpus": entry.gpus})
    return pkgutil.resolve_name(LOCAL_BACKENDS[backend])(spec)
