"""Faster float32 matrix products on a CPU, where they are three quarters of a model's time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear

# Up to here, repacking the weights would take longer than the product.
_MOST_ROWS_TO_SWAP = 256


def _product(layer: Linear, inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled() or inputs.dtype != torch.float32 or not inputs.numel():  # oneDNN's has no gradient
        return Linear.forward(layer, inputs)
    rows = inputs.reshape(-1, layer.in_features)
    if len(rows) > _MOST_ROWS_TO_SWAP:
        return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")
    # oneDNN repacks its second operand on every call, so that should be the small one.
    swapped = torch.ops.mkldnn._linear_pointwise(layer.weight, rows.contiguous(), None, "none", [], "")
    output = swapped.T.contiguous().view(*inputs.shape[:-1], -1)
    return output if layer.bias is None else output + layer.bias


@contextmanager
def faster_products(network: Any) -> Iterator[None]:
    """Within this, plain linear layers go through oneDNN. On AMD's CPUs, that is faster than torch's default, MKL."""
    layers = [
        layer
        for layer in (network.modules() if torch.backends.mkldnn.is_available() else ())
        # One with a `forward` of its own has been hooked by someone else.
        if type(layer) is Linear and "forward" not in vars(layer)
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32
    ]
    for layer in layers:
        layer.forward = partial(_product, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
