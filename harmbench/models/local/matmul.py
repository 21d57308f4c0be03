"""Speeds up float32 matmuls on a CPU, where they take three quarters of a model's time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import Linear

from harmbench.models.library_types import HfModel

# oneDNN repacks the weights for every matmul. Keeping a packed copy doubles their memory, so it is done only for
# models up to this size.
_MAX_BYTES_TO_COPY = 2**31
# A packed copy pays for itself after about this many matmuls.
_MATMULS_BEFORE_PACKING = 16
# The packed layout is tuned for inputs with this many rows.
_TYPICAL_ROWS = 32


def _has_onednn() -> bool:
    """Return whether torch has the two private oneDNN operators. Without them, its default matmul is used."""
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    return torch.backends.mkldnn.is_available() and all(
        hasattr(torch.ops.mkldnn, name) for name in operators
    )


class _OneDnnLinear:
    """Replaces the `forward` of a linear layer with oneDNN's matmul."""

    def __init__(self, layer: Linear, may_pack: bool) -> None:
        self._layer = layer
        self._weight = layer.weight
        self._calls_until_packing = _MATMULS_BEFORE_PACKING if may_pack else -1

    def __call__(self, inputs: Tensor) -> Tensor:
        # oneDNN's matmul has no backward pass.
        if torch.is_grad_enabled() or inputs.dtype != torch.float32 or not inputs.numel():
            return Linear.forward(self._layer, inputs)
        if self._calls_until_packing == 0:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)
        self._calls_until_packing -= 1
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._layer.bias, "none", [], "")


@contextmanager
def use_onednn_matmul(hf_model: HfModel) -> Iterator[None]:
    """Run plain linear layers through oneDNN within this context. On AMD CPUs, it beats torch's default, MKL."""
    layers = [
        layer
        for layer in (hf_model.modules() if _has_onednn() else ())
        # A layer whose instance has its own `forward` has already been patched by other code.
        if type(layer) is Linear and "forward" not in vars(layer)
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32
    ]
    may_pack = sum(layer.weight.nbytes for layer in layers) <= _MAX_BYTES_TO_COPY
    for layer in layers:
        layer.forward = _OneDnnLinear(layer, may_pack)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
