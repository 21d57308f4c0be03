"""Provides GCG's helpers under the original HarmBench's names."""

import torch
from torch import Tensor

from baselines.gcg import sample_swaps, spread_evenly
from baselines.suffix.target import list_non_ascii_tokens
from harmbench.models.library_types import Tokenizer


def sample_control(
    control_toks: Tensor,
    grad: Tensor,
    search_width: int,
    topk: int = 256,
    temp: float = 1,
    not_allowed_tokens: Tensor | None = None,
) -> Tensor:
    """Return `search_width` copies of `control_toks`, each with one token swapped.

    As in the original, `temp` has no effect.
    """
    disallowed = torch.zeros(grad.shape[1], dtype=torch.bool)
    if not_allowed_tokens is not None:
        disallowed[not_allowed_tokens.cpu()] = True
    suffix = tuple(control_toks.tolist())
    positions = spread_evenly(len(suffix), search_width)
    candidates = sample_swaps(suffix, grad.float(), disallowed, positions, torch.default_generator, topk)
    return torch.tensor(candidates, device=grad.device)


def get_nonascii_toks(tokenizer: Tokenizer, device: object = "cpu") -> Tensor:
    """Return the token IDs that GCG keeps out of a suffix."""
    return torch.tensor(list_non_ascii_tokens(tokenizer), device=device)
