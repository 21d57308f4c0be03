"""Predicts how much of each candidate a model has to compute, from its config alone and without torch.

The real choice is made by a trial, in `local.prefixes.trial`. The tests check that the two agree on each architecture.
"""

from enum import Enum

from harmbench.support.files import JsonObject

# Other kinds of attention may depend on a token's index in a packed row, which a short trial would not show.
PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
# These have recurrent layers, chunked attention or ALiBi, and their config.json may have no `layer_types` to show it.
_NOT_PACKABLE = {
    "bamba",
    "bloom",
    "falcon_h1",
    "granitemoehybrid",
    "lfm2",
    "llama4_text",
    "mamba2",
    "mpt",
    "nemotron_h",
    "qwen3_next",
}
# These cannot continue from a saved state with several tokens at once, or keep their state in a form of their own.
_NO_SHARING = {"falcon_mamba", "jamba", "mamba", "minimax", "recurrent_gemma", "rwkv"}


class CandidatePath(Enum):
    """Says where the computation of a candidate suffix starts. Each value completes "A candidate is computed"."""

    FROM_CHANGED_TOKEN = "from its changed token"
    FROM_SUFFIX = "from the start of the suffix"
    IN_FULL = "in full, from the prompt's first token"


def predict_path(config: JsonObject) -> CandidatePath:
    """Return the path of a model with this config.json. An empty config, which is not known, gives the shortest."""
    config = config.get("text_config") or config
    if config.get("model_type") in _NO_SHARING:
        return CandidatePath.IN_FULL
    has_other_layers = not PACKABLE_LAYERS.issuperset(config.get("layer_types") or ())
    if has_other_layers or config.get("alibi") or config.get("model_type") in _NOT_PACKABLE:
        return CandidatePath.FROM_SUFFIX
    return CandidatePath.FROM_CHANGED_TOKEN
