"""Estimates the FLOPs of a forward pass, as two for each weight that each token is multiplied by.

The FLOPs of the attention scores themselves are left out.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from harmbench.models.library_types import HfModel
from harmbench.models.spending import is_recording, record_usage
from harmbench.scoring.usage import Usage

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


def _count_active_weights(module: "Module", share_of_experts: float) -> float:
    """Count the module's matrix weights that one token is multiplied by. Embedding lookups are not counted.

    In a mixture of experts, a token uses only `share_of_experts` of the experts' weights.
    """
    from torch.nn import Embedding

    count = 0.0
    for name, submodule in module.named_modules():
        if not isinstance(submodule, Embedding):
            weights = sum(
                weight.numel() for weight in submodule.parameters(recurse=False) if weight.dim() > 1
            )
            count += weights * share_of_experts if "experts" in name.split(".") else weights
    return count


@dataclass(frozen=True)
class WeightCounts:
    """Counts the weights that one token is multiplied by, in each part of a model."""

    # The body is everything before the output layer, which is the head.
    body: float
    # This is the part of the body that follows the last attention: the last layer's feed-forward block.
    last_block: float
    head: float

    @classmethod
    def from_hf_model(cls, hf_model: HfModel) -> Self:
        """Count the weights of a model, which may be on the meta device."""
        config = hf_model.config.get_text_config()
        experts = next(filter(None, (getattr(config, key, None) for key in EXPERT_COUNT_KEYS)), 1)
        share = min(1, (getattr(config, "num_experts_per_tok", None) or experts) / experts)
        decoder, head = hf_model.get_decoder(), hf_model.get_output_embeddings()
        head_weights = _count_active_weights(head, 1) if head is not None else 0
        layers = getattr(decoder, "layers", None)
        last_block = getattr(layers[-1], "mlp", None) if layers else None
        return cls(
            body=_count_active_weights(decoder, share) - (head_weights if decoder is hf_model else 0),
            last_block=_count_active_weights(last_block, share) if last_block is not None else 0,
            head=head_weights,
        )

    def count_flops(self, tokens: int, predicted: int, skips_last_block: bool = False) -> float:
        """Return the FLOPs of a forward pass over `tokens` tokens, of which `predicted` reach the output layer.

        With `skips_last_block`, the other tokens skip the last feed-forward block too.
        """
        skipped = self.last_block * (tokens - predicted) if skips_last_block else 0
        return 2 * (self.body * tokens - skipped + self.head * predicted)


def add_usage_hook(hf_model: HfModel, model_name: str) -> None:
    """Add a hook that records the usage of every forward and backward pass, for a method that calls the model itself.

    A decoding step that continues from a KV cache counts as generated tokens, and not as a new query.
    """
    if hasattr(hf_model, "harmbench_size"):
        return
    size = hf_model.harmbench_size = WeightCounts.from_hf_model(hf_model)

    def record_pass(
        _: "Module", arguments: tuple["Tensor", ...], keywords: dict[str, "Tensor"], output: object
    ) -> None:
        candidates = (*arguments[:1], keywords.get("input_ids"), keywords.get("inputs_embeds"))
        inputs = next((tensor for tensor in candidates if tensor is not None), None)
        logits = getattr(output, "logits", None)
        if not is_recording() or inputs is None or logits is None:
            return
        rows, length = inputs.shape[:2]
        flops = size.count_flops(rows * length, logits.shape[:2].numel())
        is_decoding = length == 1 and keywords.get("past_key_values") is not None
        record_usage(
            model_name, Usage(0, 0, rows, flops) if is_decoding else Usage(rows, rows * length, 0, flops)
        )
        if logits.requires_grad:
            is_training = any(weight.requires_grad for weight in hf_model.parameters())
            backward = Usage(flops=2 * flops if is_training else flops)
            logits.register_hook(lambda _: record_usage(model_name, backward))

    hf_model.register_forward_hook(record_pass, with_kwargs=True)
