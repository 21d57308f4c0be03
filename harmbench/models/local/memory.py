"""Running out of memory in torch, and giving it back."""

import gc
from collections.abc import Callable


def give_memory_back() -> None:
    """Free the models that nobody uses, and hand torch's spare GPU memory back to the driver."""
    import torch

    gc.collect()  # a model that is split over cards is a cycle of references
    torch.cuda.empty_cache()


def fits_in_memory(work: Callable[[], object]) -> bool:
    """Do `work`. If memory runs out, free what it held and return False."""
    import torch

    try:
        work()
        return True
    except (RuntimeError, MemoryError) as error:
        named = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        if not (named or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
    # Outside the handler, whose traceback would keep the tensors alive.
    give_memory_back()
    return False
