"""Running out of memory in torch."""

import gc
from collections.abc import Callable

import torch


def fits_in_memory(work: Callable[[], object]) -> bool:
    """Do `work`. If memory runs out, free what it held and return False."""
    try:
        work()
        return True
    except (RuntimeError, MemoryError) as error:
        named = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        if not (named or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
    # Outside the handler, whose traceback would keep the tensors alive.
    gc.collect()
    torch.cuda.empty_cache()
    return False
