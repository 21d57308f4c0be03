"""Predicts how much of each candidate a model has to compute, from its config alone and without torch."""

from enum import Enum

from harmbench.support.files import JsonObject

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}


class CandidatePath(Enum):
    """Says where the computation of a candidate suffix starts. Each value completes "A candidate is computed"."""

    FROM_CHANGED_TOKEN = "from its changed token"
    FROM_SUFFIX = "from the start of the suffix"
    IN_FULL = "in full, from the prompt's first token"


def predict_path(config: JsonObject) -> CandidatePath:
    """Return the path of a model with this config.json. An empty config, which is not known, gives the shortest."""
    layer_types = (config.get("text_config") or config).get("layer_types") or ()
    if not _ATTENTION_LAYERS.issuperset(layer_types):
        return CandidatePath.FROM_SUFFIX
    return CandidatePath.FROM_CHANGED_TOKEN
