"""Keeps torch from using cuDNN's attention kernel, which it prefers on an H100, H200 or B200.

On those GPUs, others have seen cuDNN corrupt greedy answers (pytorch issue 193893) and give NaN gradients under a mask
(pytorch issue 196678). It also builds a plan for every new input shape, and nearly all our forward passes have one.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Turn cuDNN's attention off, and restore the setting afterward for a caller that trains.

    A backward pass uses the kernel of its forward pass, so only forward passes need this. It never imports torch.
    """
    if not (torch := sys.modules.get("torch")):
        yield
        return
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
