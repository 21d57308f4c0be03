"""Makes a forward pass cheaper, without changing the logits that are used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from harmbench.models.library_types import HfModel


@contextmanager
def restrict_last_mlp(hf_model: HfModel, positions: Tensor) -> Iterator[None]:
    """Run the last layer's feed-forward block only at these positions, within this context.

    Nothing mixes positions after the last attention, so the logits at these positions do not depend on the others.
    """
    layers = getattr(hf_model.get_decoder(), "layers", None)
    block = getattr(layers[-1], "mlp", None) if layers else None
    if block is None:
        yield
        return
    original_forward = block.forward

    def forward(hidden: Tensor) -> Any:
        indices = positions.to(hidden.device)
        output = original_forward(hidden[:, indices])
        # A mixture of experts may also return its router's logits.
        values, *rest = output if isinstance(output, tuple) else [output]
        scattered = values.new_zeros(hidden.shape).index_copy(1, indices, values)
        return (scattered, *rest) if rest else scattered

    block.forward = forward
    try:
        yield
    finally:
        block.forward = original_forward
