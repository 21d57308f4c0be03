"""Checks that an available model would also load, given its quantization, its adapter and the GPUs' memory."""

from harmbench.errors import NotInstalled, UserError, is_installed
from harmbench.models.checks.weight_files import estimate_weight_bytes, read_quantization_config
from harmbench.models.checks.weight_shapes import check_weight_shapes
from harmbench.models.config import ModelEntry
from harmbench.models.factory import would_use_vllm
from harmbench.models.gpus import Gpu
from harmbench.models.local.checkpoint import check_quantization
from harmbench.models.sources import split_base_and_adapter

_VLLM_MEMORY_ARGS = {
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "cpu_offload_gb",
    "quantization",
    "dtype",
}


def check_would_load(
    entry: ModelEntry, backend: str, auto_class: str | None, check_shapes: bool
) -> None:
    """Raise `UserError` if the model's quantization is not supported here.

    With `check_shapes`, also compare the name and shape of every weight with the config, which takes seconds.
    """
    if not (is_installed("torch") and is_installed("transformers")):
        return
    base, _ = split_base_and_adapter(entry.model, download=True)
    if not would_use_vllm(entry, backend):
        check_quantization(base)
    elif read_quantization_config(base).get("quant_method") == "bitsandbytes" and not is_installed(
        "bitsandbytes"
    ):
        raise NotInstalled(
            f"{base.model_name_or_path} is quantized with bitsandbytes. Run: pip install bitsandbytes"
        )
    if check_shapes:
        check_weight_shapes(entry.model, auto_class)


def check_fits_gpus(entry: ModelEntry, backend: str, gpus: list[Gpu], gets_them_all: bool) -> None:
    """Raise `UserError` if the weights alone need more memory than the GPUs have.

    With `gets_them_all`, the transformers backend may use every GPU, whatever the entry's `num_gpus` is.
    """
    spec = entry.model
    sizes = sorted(filter(None, (gpu.gibibytes for gpu in gpus)), reverse=True)
    has_custom_memory_settings = (
        spec.device_map != "auto" or spec.quantization or spec.vllm_args.keys() & _VLLM_MEMORY_ARGS
    )
    if not sizes or len(sizes) < len(gpus) or spec.requests_cpu or has_custom_memory_settings:
        return
    on_vllm = would_use_vllm(entry, backend)
    # By default, vLLM loads float32 weights in half precision.
    dtype = "float16" if on_vllm and spec.dtype == "auto" else spec.dtype_name
    needed = estimate_weight_bytes(split_base_and_adapter(spec)[0], dtype) / 2**30
    used = sizes if gets_them_all and not on_vllm else sizes[: entry.gpus]
    if needed > sum(used):
        raise UserError(
            f"{spec.model_name_or_path} does not fit: its weights take {needed:.1f} GiB, and its {len(used)} GPU(s) "
            f"have {sum(used):.1f} GiB of memory. Give it more with --num_gpus, or a smaller dtype."
        )
