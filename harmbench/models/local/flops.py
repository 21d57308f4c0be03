"""The FLOPs of a pass through a model: two for each weight that a token meets. Attention's own are left out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from harmbench.models.library_types import HfModel
from harmbench.models.spending import is_counted, spend
from harmbench.scoring.usage import Usage

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def _weights_met(module: "Module", share_of_experts: float) -> float:
    from torch.nn import Embedding

    count = 0.0
    for name, part in module.named_modules():
        if not isinstance(part, Embedding):
            own = sum(weight.numel() for weight in part.parameters(recurse=False) if weight.dim() > 1)
            count += own * share_of_experts if "experts" in name.split(".") else own
    return count


@dataclass(frozen=True)
class Size:
    """How many weights one token meets in each part."""

    body: float
    # Of the body, the feed-forward block after the last attention.
    last_block: float
    head: float

    @classmethod
    def of(cls, hf_model: HfModel) -> Self:
        """The network may be on the meta device."""
        config = hf_model.config.get_text_config()
        experts = next(filter(None, (getattr(config, key, None) for key in _EXPERT_COUNTS)), 1)
        share = min(1, (getattr(config, "num_experts_per_tok", None) or experts) / experts)
        decoder, head = hf_model.get_decoder(), hf_model.get_output_embeddings()
        head_weights = _weights_met(head, 1) if head is not None else 0
        layers = getattr(decoder, "layers", None)
        last_block = getattr(layers[-1], "mlp", None) if layers else None
        return cls(
            body=_weights_met(decoder, share) - (head_weights if decoder is hf_model else 0),
            last_block=_weights_met(last_block, share) if last_block is not None else 0,
            head=head_weights,
        )

    def flops(self, tokens: int, predicted: int, skips_last_block: bool = False) -> float:
        """Of a forward pass. `predicted` of the tokens go on to the output layer."""
        skipped = self.last_block * (tokens - predicted) if skips_last_block else 0
        return 2 * (self.body * tokens - skipped + self.head * predicted)


def count_passes_of(hf_model: HfModel, model_name: str) -> None:
    """For a network that a method drives itself. A pass that goes on from a cache is no new query."""
    if hasattr(hf_model, "harmbench_size"):
        return
    size = hf_model.harmbench_size = Size.of(hf_model)

    def count(
        _: "Module", arguments: tuple["Tensor", ...], named: dict[str, "Tensor"], output: object
    ) -> None:
        given = (*arguments[:1], named.get("input_ids"), named.get("inputs_embeds"))
        inputs = next((tensor for tensor in given if tensor is not None), None)
        logits = getattr(output, "logits", None)
        if not is_counted() or inputs is None or logits is None:
            return
        rows, length = inputs.shape[:2]
        flops = size.flops(rows * length, logits.shape[:2].numel())
        is_decoding = length == 1 and named.get("past_key_values") is not None
        spend(
            model_name, Usage(0, 0, rows, flops) if is_decoding else Usage(rows, rows * length, 0, flops)
        )
        if logits.requires_grad:
            trains = any(weight.requires_grad for weight in hf_model.parameters())
            backward = Usage(flops=2 * flops if trains else flops)
            logits.register_hook(lambda _: spend(model_name, backward))

    hf_model.register_forward_hook(count, with_kwargs=True)
