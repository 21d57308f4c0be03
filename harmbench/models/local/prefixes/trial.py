"""Chooses a model's prefix tree by comparing logits on a small example, so that no list of architectures is needed.

With transformers 5.16 and 5.17, Mamba 2 fails the comparison for generation, and Nemotron-H's log probabilities differ
by up to 0.005. Neither happens with 5.27.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from harmbench.models.gradients.paths import PACKABLE_LAYERS
from harmbench.models.library_types import HfModel
from harmbench.models.local.prefixes.checkpointed import CheckpointedTree
from harmbench.models.local.prefixes.packed import PackedTree
from harmbench.models.local.prefixes.passes import Continuation, TokenIds, compute_padded_logits
from harmbench.models.local.prefixes.tree import PrefixTree

TreeClass = type[PrefixTree]

# The tolerances are fractions of the logits' standard deviation. In bfloat16, rounding has caused errors of up to
# 0.09, and leaking padding has caused errors of 0.47 or more.
_TOLERANCE_IN_FLOAT32 = 1e-3
_TOLERANCE_IN_HALF = 0.3
# Adding this to a layer's saved state changes the logits by far more than rounding does.
_DISTURBANCE = 1000

# This caches the trial's result for each model, so that a job runs it once for all its chunks.
_trees_for_losses: WeakKeyDictionary[HfModel, TreeClass | None] = WeakKeyDictionary()


def make_trial_tokens(hf_model: HfModel, count: int) -> TokenIds:
    """Return token IDs from the middle of the vocabulary, where none has a special meaning."""
    middle = len(hf_model.get_input_embeddings().weight) // 2
    return tuple(middle + offset % middle for offset in range(count))


def are_close(hf_model: HfModel, logits: Tensor, expected: Tensor) -> bool:
    """Return whether each row of logits differs from the expected one by no more than rounding would explain."""
    tolerance = _TOLERANCE_IN_FLOAT32 if hf_model.dtype == torch.float32 else _TOLERANCE_IN_HALF
    # A model may rule out some tokens with a logit of minus infinity.
    logits, expected = (
        values.float().nan_to_num(torch.nan, torch.nan, 0) for values in (logits, expected)
    )
    return bool(((logits - expected).square().mean(-1).sqrt() <= tolerance * expected.std(-1)).all())


@torch.no_grad()
def _continues_from_state(hf_model: HfModel) -> bool:
    """Return whether a pass over several tokens reads each kind of state that the recurrent layers have saved.

    Some layers start from an empty state unless they get a single token. In half precision, that error can be as small
    as rounding, so the state is disturbed to see whether the logits change.
    """
    tree, token_ids = CheckpointedTree(hf_model, min_nodes=1), make_trial_tokens(hf_model, 4)
    row = Continuation(token_ids[:2], token_ids[2:], token_ids[2:])
    logits = tree.compute_logits([row])
    for states in tree.get_recurrent_states(row.prefix).values():
        originals = [state.clone() for state in states]
        for state in states:
            state += _DISTURBANCE
        if are_close(hf_model, tree.compute_logits([row]), logits):
            return False
        for state, original in zip(states, originals, strict=True):
            state.copy_(original)
    return True


def choose_tree(hf_model: HfModel, is_exact: Callable[[PrefixTree], bool]) -> TreeClass | None:
    """Return the cheapest kind of tree that passes the trial `is_exact`, or None if the model can share no prefix."""
    layer_types = getattr(hf_model.config.get_text_config(), "layer_types", None) or ()
    candidates: list[TreeClass] = [CheckpointedTree]
    if PACKABLE_LAYERS.issuperset(layer_types):
        candidates.insert(0, PackedTree)
    for candidate in candidates:
        try:
            if is_exact(candidate(hf_model)) and (
                candidate is PackedTree or _continues_from_state(hf_model)
            ):
                return candidate
        except Exception:  # Each architecture raises its own kind of error.
            continue
    return None


@torch.enable_grad()
def _gives_exact_losses(hf_model: HfModel, tree: PrefixTree) -> bool:
    """Return whether continuations of prefixes of different lengths get the usual logits, and allow a gradient."""
    token_ids = make_trial_tokens(hf_model, 9)
    parts = [(token_ids[:5], token_ids[5:8]), (token_ids[:2], token_ids[7:])]
    embeddings = hf_model.get_input_embeddings()
    inputs = (
        embeddings(torch.tensor(token_ids, device=embeddings.weight.device)).detach().requires_grad_()
    )
    rows = [
        Continuation(prefix, ending, ending[:2], inputs[[token_ids.index(ending[0])]])
        for prefix, ending in parts
    ]
    logits = tree.compute_logits(rows)
    torch.autograd.grad(logits[:, 0].sum(), inputs)
    with torch.no_grad():
        whole_rows = [Continuation((), prefix + ending, ending[:2]) for prefix, ending in parts]
        return are_close(hf_model, logits, compute_padded_logits(hf_model, whole_rows))


def choose_tree_for_losses(hf_model: HfModel) -> TreeClass | None:
    """Return the kind of tree that gives this model's losses and gradients, or None. The trial runs once."""
    if hf_model not in _trees_for_losses:
        _trees_for_losses[hf_model] = choose_tree(
            hf_model, lambda tree: _gives_exact_losses(hf_model, tree)
        )
    return _trees_for_losses[hf_model]
