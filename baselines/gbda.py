"""GBDA: Gradient-based Distributional Attack (Guo et al., 2021; arXiv 2104.13733)."""

from pydantic import NonNegativeFloat, PositiveFloat

from baselines.suffix.relaxed import RelaxedSettings, RelaxedSuffixMethod
from harmbench.models.library_types import RandomGenerator, Tensor

FIRST_TEMPERATURE = 1.0
LAST_TEMPERATURE = 0.1


class GBDA(RelaxedSuffixMethod):
    """Optimizes each position's logits over the vocabulary, and feeds the model Gumbel-softmax samples of them."""

    class Settings(RelaxedSettings):
        lr: PositiveFloat = 0.2
        noise_scale: NonNegativeFloat = 0.2

    def initialize_parameters(self, random: RandomGenerator) -> Tensor:
        import torch

        # `vocab_size` does not include the tokenizer's added tokens.
        shape = (self.settings.num_optim_tokens, self.scorer.model.codec.tokenizer.vocab_size)
        return self.settings.noise_scale * torch.randn(shape, generator=random)

    def score_tokens(self, parameters: Tensor) -> Tensor:
        return parameters

    def compute_temperature(self, step: int) -> float:
        """Return the Gumbel-softmax temperature, which falls linearly over the steps."""
        return FIRST_TEMPERATURE + (LAST_TEMPERATURE - FIRST_TEMPERATURE) * step / max(
            1, self.settings.num_steps - 1
        )

    def embed_suffix(self, parameters: Tensor, step: int, random: RandomGenerator) -> Tensor:
        import torch

        draws = torch.empty_like(parameters).exponential_(generator=random).clamp_min(torch.finfo().tiny)
        logits = parameters - draws.log()
        sample = (logits / self.compute_temperature(step)).softmax(-1)
        return sample.to(self.scorer.embeddings) @ self.scorer.embeddings[: sample.shape[-1]]
