"""Whether a model that is there would also load: its quantization, its adapter, and its size beside the GPUs'."""

from harmbench.errors import NotInstalled, UserError, is_installed
from harmbench.models.checks.weight_files import loaded_bytes, quantization_of
from harmbench.models.checks.weight_shapes import check_weight_shapes
from harmbench.models.config import ModelEntry
from harmbench.models.factory import would_use_vllm
from harmbench.models.gpus import Gpu
from harmbench.models.local.checkpoint import check_quantization
from harmbench.models.sources import base_and_adapter

_CHANGE_THE_ROOM = {
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "cpu_offload_gb",
    "quantization",
    "dtype",
}


def check_would_load(
    entry: ModelEntry, backend: str, auto_class: str | None, with_rehearsal: bool
) -> None:
    """The rehearsal compares every weight's name and shape with the config's, and takes seconds."""
    if not (is_installed("torch") and is_installed("transformers")):
        return
    base, _ = base_and_adapter(entry.model, download=True)
    if not would_use_vllm(entry, backend):
        check_quantization(base)
    elif quantization_of(base).get("quant_method") == "bitsandbytes" and not is_installed(
        "bitsandbytes"
    ):
        raise NotInstalled(
            f"{base.model_name_or_path} is quantized with bitsandbytes. Run: pip install bitsandbytes"
        )
    if with_rehearsal:
        check_weight_shapes(entry.model, auto_class)


def check_fits_cards(entry: ModelEntry, backend: str, cards: list[Gpu], gets_them_all: bool) -> None:
    """Raise if the weights alone are larger than the GPUs. With `gets_them_all`, transformers may use every card."""
    spec = entry.model
    sizes = sorted(filter(None, (card.gibibytes for card in cards)), reverse=True)
    is_placed_by_hand = (
        spec.device_map != "auto" or spec.quantization or spec.vllm_args.keys() & _CHANGE_THE_ROOM
    )
    if not sizes or len(sizes) < len(cards) or spec.asks_for_the_cpu or is_placed_by_hand:
        return
    on_vllm = would_use_vllm(entry, backend)
    # Left to itself, vLLM halves float32.
    dtype = "float16" if on_vllm and spec.dtype == "auto" else spec.dtype_name
    needed = loaded_bytes(base_and_adapter(spec)[0], dtype) / 2**30
    used = sizes if gets_them_all and not on_vllm else sizes[: entry.gpus]
    if needed > sum(used):
        raise UserError(
            f"{spec.model_name_or_path} does not fit: its weights take {needed:.1f} GiB, and its {len(used)} GPU(s) "
            f"have {sum(used):.1f} GiB of memory. Give it more with --num_gpus, or a smaller dtype."
        )
