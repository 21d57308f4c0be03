"""Faster float32 matrix products on a CPU, where they are three quarters of a model's time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import Linear

from harmbench.models.library_types import HfModel

# oneDNN repacks the weights for every product. Keeping them packed takes as much memory again, and pays for
# itself after about this many products.
_MOST_BYTES_TO_COPY = 2**31
_PRODUCTS_BEFORE_PACKING = 16
_USUAL_ROWS = 32


def _has_onednn() -> bool:
    """The two operators are private to torch. Without them, its own products serve."""
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    return torch.backends.mkldnn.is_available() and all(
        hasattr(torch.ops.mkldnn, name) for name in operators
    )


class _OneDnnLinear:
    def __init__(self, layer: Linear, may_pack: bool) -> None:
        self._layer = layer
        self._weight = layer.weight
        self._until_packing = _PRODUCTS_BEFORE_PACKING if may_pack else -1

    def __call__(self, inputs: Tensor) -> Tensor:
        # oneDNN's product has no gradient.
        if torch.is_grad_enabled() or inputs.dtype != torch.float32 or not inputs.numel():
            return Linear.forward(self._layer, inputs)
        if self._until_packing == 0:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _USUAL_ROWS)
        self._until_packing -= 1
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._layer.bias, "none", [], "")


@contextmanager
def faster_matmul(hf_model: HfModel) -> Iterator[None]:
    """Within this, plain linear layers go through oneDNN. On AMD's CPUs, that is faster than torch's default, MKL."""
    layers = [
        layer
        for layer in (hf_model.modules() if _has_onednn() else ())
        # One with a `forward` of its own has been hooked by someone else.
        if type(layer) is Linear and "forward" not in vars(layer)
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32
    ]
    may_pack = sum(layer.weight.nbytes for layer in layers) <= _MOST_BYTES_TO_COPY
    for layer in layers:
        layer.forward = _OneDnnLinear(layer, may_pack)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
