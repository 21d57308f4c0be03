"""Recovers from out-of-memory errors in torch, and releases unused memory."""

import gc
from collections.abc import Callable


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
