"""Makes a pass through a model cheaper, and leaves the logits that are read as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from harmbench.models.library_types import HfModel


@contextmanager
def last_layer_only_at(hf_model: HfModel, positions: Tensor) -> Iterator[None]:
    """Nothing mixes positions after the last attention, so the feed-forward block behind it needs only these."""
    layers = getattr(hf_model.get_decoder(), "layers", None)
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
