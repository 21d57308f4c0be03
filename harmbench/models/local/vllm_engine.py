"""Starts a vLLM engine."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from harmbench.errors import UserError
from harmbench.models.checks.weight_files import check_whole
from harmbench.models.config import ModelSpec
from harmbench.models.gpus import check_torch_can_use_gpus, free_bytes, visible_gpu_count
from harmbench.models.library_types import HfConfig
from harmbench.models.local.loading import load_config
from harmbench.models.local.memory import give_memory_back
from harmbench.models.sources import CONFIG, adapter_settings, base_and_adapter, fetched_file
from harmbench.support.console import say
from harmbench.support.files import folder_for_sockets

# The values that vLLM takes as `max_lora_rank`.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# As `max_model_len`. With its own default, vLLM does not start unless the model's whole window fits.
_LONGEST_THAT_FITS = -1
_SOCKET_NAME_BYTES = 37
_MAX_TEMPERATURE = 2


def check_temperature(temperature: float | None) -> None:
    """Raise if vLLM would refuse every request at this temperature."""
    if temperature and temperature > _MAX_TEMPERATURE:
        raise UserError(
            f"vLLM takes a temperature of at most {_MAX_TEMPERATURE}, not {temperature:g}.",
            "Lower it, or pass --backend transformers.",
        )


def lora_options(specs: Sequence[ModelSpec]) -> dict[str, Any]:
    """The `vllm_args` of one engine that can serve all these models' adapters."""
    adapters = [adapter for spec in specs if (adapter := base_and_adapter(spec, download=True)[1])]
    if not adapters:
        return {}
    settings = list(map(adapter_settings, adapters))
    rank = max(
        rank for one in settings for rank in (one.get("r", 8), *(one.get("rank_pattern") or {}).values())
    )
    return {
        "enable_lora": True,
        "max_lora_rank": next((size for size in _LORA_RANKS if size >= rank), rank),
    }


def tensor_parallel_size(config: HfConfig, gpus: int) -> int:
    """The most of these GPUs that vLLM can split the model's heads and feed-forward layers over."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    widths = [getattr(config, name, None) for name in ("intermediate_size", "moe_intermediate_size")]
    # vLLM pads the vocabulary to a multiple of 64.
    divided = [
        heads,
        -(-getattr(config, "vocab_size", 0) // 64) * 64,
        *(one for one in widths if isinstance(one, int)),
    ]

    def suits(size: int) -> bool:
        return all(count % size == 0 for count in divided) and (
            key_heads % size == 0 or size % key_heads == 0
        )

    return next(filter(suits, range(gpus, 0, -1)))


def _placement(spec: ModelSpec) -> dict[str, Any]:
    gpus = len(spec.gpu_ids) or spec.num_gpus or 1
    if spec.vllm_args.keys() & {"tensor_parallel_size", "pipeline_parallel_size"}:
        return {"tensor_parallel_size": gpus, "device_ids": spec.gpu_ids or None}
    size = tensor_parallel_size(load_config(spec), gpus) if gpus > 1 else 1
    if size < gpus:
        say(
            f"{spec.model_name_or_path} cannot be split {gpus} ways, so it uses {size} of its {gpus} GPUs."
        )
    return {"tensor_parallel_size": size, "device_ids": spec.gpu_ids[:size] or None}


def _location(spec: ModelSpec) -> str:
    """Offline, vLLM looks for a hub model in the default cache alone."""
    from huggingface_hub import is_offline_mode

    config = fetched_file(spec, CONFIG) if spec.download_dir and is_offline_mode() else None
    return str(config.parent.absolute()) if config else spec.model_name_or_path


@contextmanager
def _main_script_hidden() -> Iterator[None]:
    """A spawned process runs its parent's main script again, which a user's script need not be written for."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _set_variables(spec: ModelSpec) -> None:
    # vLLM reports usage to its makers unless told not to.
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A forked engine cannot use CUDA if this process has touched it.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_RPC_BASE_PATH", folder_for_sockets(_SOCKET_NAME_BYTES))
    # vLLM would compile this sampler at start-up, and die if that failed. Greedy and seeded requests never use it.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    if spec.token:
        # As an argument, the token would be printed with vLLM's settings.
        os.environ["HF_TOKEN"] = spec.token


def load_engine(spec: ModelSpec) -> Any:
    """A vLLM `LLM` for this spec."""
    name = spec.model_name_or_path
    if spec.adapter:
        raise UserError(
            "A vLLM engine gets an adapter with each request. Load the base, with `enable_lora`."
        )
    _set_variables(spec)
    has_gpus = check_torch_can_use_gpus()
    from vllm import LLM

    options = {
        "dtype": spec.dtype_name,
        "revision": spec.revision,
        "tokenizer_revision": spec.revision,
        "trust_remote_code": spec.trust_remote_code,
        "download_dir": spec.download_dir,
        **_placement(spec),
        "max_model_len": spec.max_model_len or _LONGEST_THAT_FITS,
        "max_num_seqs": spec.batch_size,
        "gpu_memory_utilization": spec.gpu_memory_utilization,
        "quantization": spec.quantization,
    } | spec.vllm_args
    # The engine is another process, and cannot use what torch holds in this one.
    give_memory_back()
    say(f"Loading {name} on vLLM")
    try:
        with _main_script_hidden():
            return LLM(
                _location(spec), **{key: value for key, value in options.items() if value is not None}
            )
    except Exception as error:  # some of its kinds derive from nothing else
        cause = str(error)
    # The engine's own process has the true cause. These two can be told from here.
    check_whole(spec)
    if has_gpus:
        check_cards_of(spec)
    raise UserError(
        f"vLLM cannot load {name}: {cause}\nIts own messages above say more. If it ran out of memory, raise "
        "--num_gpus. To do without vLLM, pass --backend transformers."
    )


def check_cards_of(spec: ModelSpec) -> None:
    """After an engine has failed: raise if one of its cards does not work."""
    for position in spec.gpu_ids or range(min(spec.num_gpus or 1, visible_gpu_count())):
        free_bytes(position)
