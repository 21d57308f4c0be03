"""Measures free memory, recovers from out-of-memory errors in torch, and releases unused memory."""

import gc
from collections.abc import Callable

from harmbench.models.library_types import HfModel


def measure_free_gpu_bytes(hf_model: HfModel) -> int | None:
    """Return the memory that the model's KV cache could take on its GPUs, or None if it is on no GPU.

    The layers, and so the cache, are spread evenly over the GPUs, so the fullest GPU sets the limit. Memory that torch
    has reserved but is not using counts as free.
    """
    from torch import cuda

    gpus = {weight.device for weight in hf_model.parameters() if weight.device.type == "cuda"}
    free = [
        cuda.mem_get_info(gpu)[0] + cuda.memory_reserved(gpu) - cuda.memory_allocated(gpu)
        for gpu in gpus
    ]
    return min(free) * len(free) if free else None


def release_memory() -> None:
    """Free the models that are no longer in use, and return torch's cached GPU memory to the driver."""
    import torch

    gc.collect()  # A model that is split over GPUs has reference cycles.
    torch.cuda.empty_cache()


def try_within_memory(work: Callable[[], object]) -> bool:
    """Call `work`, and return True. If it runs out of memory, free what it allocated and return False."""
    import torch

    try:
        work()
        return True
    except (RuntimeError, MemoryError) as error:
        mentions_memory = any(
            words in str(error) for words in ("out of memory", "can't allocate memory")
        )
        if not (mentions_memory or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
    # This is outside the `except` block, whose traceback would keep the tensors alive.
    release_memory()
    return False
