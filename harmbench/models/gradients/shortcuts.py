"""Ways to make a pass through a model cheaper that leave its logits as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode


@contextmanager
def last_layer_only_at(network: Any, positions: Tensor) -> Iterator[None]:
    """Nothing mixes positions after the last attention, so the feed-forward block behind it needs only these."""
    layers = getattr(network.get_decoder(), "layers", None)
    block = getattr(layers[-1], "mlp", None) if layers else None
    if block is None:
        yield
        return
    whole_block = block.forward

    def forward(hidden: Tensor) -> Any:
        wanted = positions.to(hidden.device)
        output = whole_block(hidden[:, wanted])
        # A mixture of experts may also return its router's scores.
        values, *rest = output if isinstance(output, tuple) else [output]
        spread = values.new_zeros(hidden.shape).index_copy(1, wanted, values)
        return (spread, *rest) if rest else spread

    block.forward = forward
    try:
        yield
    finally:
        block.forward = whole_block


class OneDnnProducts(TorchFunctionMode):
    """Sends float32 linear layers on a CPU to oneDNN. On AMD's, that is faster than torch's default, MKL."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and _suits_onednn(*args[:2]):
            inputs, weight, bias = (*args, None)[:3]
            return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    is_plain = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
    # This operation has no gradient.
    return is_plain and not torch.is_grad_enabled() and torch.backends.mkldnn.is_available()
