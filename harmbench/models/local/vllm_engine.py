"""Chooses the arguments of a vLLM engine, and starts it."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from harmbench.errors import UserError
from harmbench.models.checks.weight_files import check_weights_complete
from harmbench.models.config import ModelSpec
from harmbench.models.gpus import check_torch_can_use_gpus, count_visible_gpus, measure_free_bytes
from harmbench.models.library_types import HfConfig
from harmbench.models.local.loading import load_config
from harmbench.models.local.memory import release_memory
from harmbench.models.sources import (
    CONFIG,
    fetch_model_file,
    read_adapter_config,
    split_base_and_adapter,
)
from harmbench.support.console import say
from harmbench.support.files import choose_socket_folder

# vLLM accepts only these values for `max_lora_rank`.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# This value of `max_model_len` asks for the longest context window that fits in memory. By default, vLLM does not
# start unless the model's whole window fits.
_LONGEST_THAT_FITS = -1
_SOCKET_NAME_BYTES = 37
_MAX_TEMPERATURE = 2


def check_temperature(temperature: float | None) -> None:
    """Raise a UserError if vLLM would reject every request at this temperature."""
    if temperature and temperature > _MAX_TEMPERATURE:
        raise UserError(
            f"vLLM takes a temperature of at most {_MAX_TEMPERATURE}, not {temperature:g}.",
            "Lower it, or pass --backend transformers.",
        )


def build_lora_args(specs: Sequence[ModelSpec]) -> dict[str, Any]:
    """Return the `vllm_args` that let one engine serve the adapters of all these models."""
    adapters = [adapter for spec in specs if (adapter := split_base_and_adapter(spec, download=True)[1])]
    if not adapters:
        return {}
    ranks = []
    for settings in map(read_adapter_config, adapters):
        ranks += [settings.get("r", 8), *(settings.get("rank_pattern") or {}).values()]
    rank = max(ranks)
    return {
        "enable_lora": True,
        "max_lora_rank": next((size for size in _LORA_RANKS if size >= rank), rank),
    }


def choose_tensor_parallel_size(config: HfConfig, gpus: int) -> int:
    """Return the largest number of GPUs, up to `gpus`, that vLLM can split the model's layers over evenly."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    widths = [getattr(config, name, None) for name in ("intermediate_size", "moe_intermediate_size")]
    # vLLM pads the vocabulary to a multiple of 64.
    dimensions = [
        heads,
        -(-getattr(config, "vocab_size", 0) // 64) * 64,
        *(width for width in widths if isinstance(width, int)),
    ]

    def divides_evenly(size: int) -> bool:
        return all(count % size == 0 for count in dimensions) and (
            key_heads % size == 0 or size % key_heads == 0
        )

    return next(filter(divides_evenly, range(gpus, 0, -1)))


def _choose_placement(spec: ModelSpec) -> dict[str, Any]:
    """Return the arguments of `LLM` that put the model on its GPUs."""
    gpus = len(spec.gpu_ids) or spec.num_gpus or 1
    if spec.vllm_args.keys() & {"tensor_parallel_size", "pipeline_parallel_size"}:
        return {"tensor_parallel_size": gpus, "device_ids": spec.gpu_ids or None}
    size = choose_tensor_parallel_size(load_config(spec), gpus) if gpus > 1 else 1
    if size < gpus:
        say(
            f"{spec.model_name_or_path} cannot be split {gpus} ways, so it uses {size} of its {gpus} GPUs."
        )
    return {"tensor_parallel_size": size, "device_ids": spec.gpu_ids[:size] or None}


def _resolve_model_path(spec: ModelSpec) -> str:
    """Return the model's name or path to give to vLLM.

    Offline, vLLM looks for a Hub model only in the default cache, so one in `download_dir` is given by its folder.
    """
    from huggingface_hub import is_offline_mode

    config = fetch_model_file(spec, CONFIG) if spec.download_dir and is_offline_mode() else None
    return str(config.parent.absolute()) if config else spec.model_name_or_path


@contextmanager
def _hide_main_script() -> Iterator[None]:
    """Hide the main script from processes that are spawned within this context.

    A spawned process runs its parent's main script again, and a user's script may have no `__main__` guard.
    """
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _set_environment(spec: ModelSpec) -> None:
    # vLLM sends usage statistics to its developers unless this is set.
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A forked engine cannot use CUDA if this process has already initialized it.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_RPC_BASE_PATH", choose_socket_folder(_SOCKET_NAME_BYTES))
    # vLLM would compile this sampler at start-up, and die if that failed. Greedy and seeded requests never use it.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    if spec.token:
        # If the token were passed as an argument, vLLM would print it with its settings.
        os.environ["HF_TOKEN"] = spec.token


def load_engine(spec: ModelSpec) -> Any:
    """Start a vLLM `LLM` for this spec. Raise a UserError if it cannot be loaded."""
    name = spec.model_name_or_path
    if spec.adapter:
        raise UserError(
            "A vLLM engine gets an adapter with each request. Load the base, with `enable_lora`."
        )
    _set_environment(spec)
    has_gpus = check_torch_can_use_gpus()
    from vllm import LLM

    options = {
        "dtype": spec.dtype_name,
        "revision": spec.revision,
        "tokenizer_revision": spec.revision,
        "trust_remote_code": spec.trust_remote_code,
        "download_dir": spec.download_dir,
        **_choose_placement(spec),
        "max_model_len": spec.max_model_len or _LONGEST_THAT_FITS,
        "max_num_seqs": spec.batch_size,
        "gpu_memory_utilization": spec.gpu_memory_utilization,
        "quantization": spec.quantization,
    } | spec.vllm_args
    # The engine runs in another process, and cannot use the GPU memory that torch has cached in this one.
    release_memory()
    say(f"Loading {name} on vLLM")
    try:
        with _hide_main_script():
            return LLM(
                _resolve_model_path(spec),
                **{key: value for key, value in options.items() if value is not None},
            )
    except Exception as error:  # Some of vLLM's errors derive directly from Exception.
        cause = str(error)
    # Only the engine's process knows the real cause, but damaged weights and a broken GPU can be detected here.
    check_weights_complete(spec)
    if has_gpus:
        check_engine_gpus(spec)
    raise UserError(
        f"vLLM cannot load {name}: {cause}\nIts own messages above say more. If it ran out of memory, raise "
        "--num_gpus. To do without vLLM, pass --backend transformers."
    )


def check_engine_gpus(spec: ModelSpec) -> None:
    """Raise UnusableGpu if one of the engine's GPUs does not work. Call this after the engine has failed."""
    for position in spec.gpu_ids or range(min(spec.num_gpus or 1, count_visible_gpus())):
        measure_free_bytes(position)
