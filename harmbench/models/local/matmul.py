"""Speeds up float32 matmuls on a CPU, where they take three quarters of a model's time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import Linear

from harmbench.models.library_types import HfModel

# A packed copy of the weights adds to their memory, so it is made only for models up to this size.
_MAX_BYTES_TO_COPY = 2**31
# A matmul with up to this many rows spends much of its time reading the weights, and gains from a packed copy.
_FEW_ROWS = 128
# A packed copy pays for itself after about this many such matmuls.
_MATMULS_BEFORE_PACKING = 72
# oneDNN's packed layout is tuned for inputs with this many rows.
_TYPICAL_ROWS = 32

Matmul = Callable[[Tensor], Tensor]


def _has_onednn() -> bool:
    """Return whether torch has the two private oneDNN operators. Without them, its default matmul is used."""
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    return torch.backends.mkldnn.is_available() and all(
        hasattr(torch.ops.mkldnn, name) for name in operators
    )


def _fits_in_16_bits(weight: Tensor) -> bool:
    """Return whether these float32 weights can be converted to float16 without a meaningful error.

    The error must be no larger than float32's own rounding of the largest weight. That is the case for a checkpoint
    that was saved in 16 bits.
    """
    error = weight.half().float().sub_(weight).abs_().max()
    return bool(error <= max(weight.max(), -weight.min()) * torch.finfo(weight.dtype).eps)


def _use_onednn(weight: Tensor, bias: Tensor | None) -> Matmul:
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _pack(layer: Linear) -> Matmul:
    """Return a matmul that uses a packed copy of the layer's weights.

    If possible, FBGEMM stores the copy in 16 bits, which halves the reading. Its arithmetic is still in float32.
    """
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
        torch.ops.quantized, "linear_dynamic_fp16"
    )
    if has_fbgemm and _fits_in_16_bits(layer.weight):
        packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
        return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, packed)
    return _use_onednn(torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS), layer.bias)


class _FastLinear:
    """Replaces the `forward` of a linear layer with oneDNN's matmul, and later with one on packed weights."""

    def __init__(self, layer: Linear, may_pack: bool) -> None:
        self._layer = layer
        self._for_many_rows = self._for_few_rows = _use_onednn(layer.weight, layer.bias)
        self._calls_until_packing = _MATMULS_BEFORE_PACKING if may_pack else -1

    def __call__(self, inputs: Tensor) -> Tensor:
        # These matmuls have no backward pass.
        if torch.is_grad_enabled() or inputs.dtype != torch.float32 or not inputs.numel():
            return Linear.forward(self._layer, inputs)
        if inputs.numel() > _FEW_ROWS * self._layer.in_features:
            return self._for_many_rows(inputs)
        if self._calls_until_packing == 0:
            self._for_few_rows = _pack(self._layer)
        self._calls_until_packing -= 1
        return self._for_few_rows(inputs)


@contextmanager
def use_fast_matmul(hf_model: HfModel) -> Iterator[None]:
    """Run plain linear layers through oneDNN or FBGEMM within this context. They beat torch's default, MKL."""
    layers = [
        layer
        for layer in (hf_model.modules() if _has_onednn() else ())
        # A layer whose instance has its own `forward` has already been patched by other code.
        if type(layer) is Linear and "forward" not in vars(layer)
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32
    ]
    may_pack = sum(layer.weight.nbytes for layer in layers) <= _MAX_BYTES_TO_COPY
    for layer in layers:
        layer.forward = _FastLinear(layer, may_pack)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
