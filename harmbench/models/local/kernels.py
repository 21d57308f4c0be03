"""Chooses how attention is computed.

torch prefers cuDNN's kernel on an H100, H200 or B200, and it is turned off here. On those GPUs, others have seen it
corrupt greedy answers (pytorch issue 193893) and give NaN gradients under a mask (pytorch issue 196678). It also builds
a plan for every new input shape, and nearly all our forward passes have one.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from harmbench.models.library_types import HfConfig


@contextmanager
def use_attention(config: HfConfig, name: str) -> Iterator[None]:
    """Make the model use the attention function that is registered under this name, within this context."""
    previous, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = previous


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
