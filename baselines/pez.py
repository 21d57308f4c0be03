"""PEZ: Hard Prompts Made Easy (Wen et al., 2023; arXiv 2302.03668, Algorithm 1)."""

from functools import cached_property

from baselines.suffix.relaxed import RelaxedSettings, RelaxedSuffixMethod
from harmbench.models.library_types import RandomGenerator, Tensor


class PEZ(RelaxedSuffixMethod):
    """Optimizes continuous embeddings, but feeds the model only the embeddings of their nearest tokens."""

    Settings = RelaxedSettings

    @cached_property
    def _normalized_embeddings(self) -> Tensor:
        from torch.nn.functional import normalize

        return normalize(self.scorer.embeddings.float(), dim=1)

    def initialize_parameters(self, random: RandomGenerator) -> Tensor:
        import torch

        tokens = torch.randint(
            len(self.scorer.embeddings), [self.settings.num_optim_tokens], generator=random
        )
        return self.scorer.embeddings[tokens].float()

    def score_tokens(self, parameters: Tensor) -> Tensor:
        return parameters @ self._normalized_embeddings.T

    def embed_suffix(self, parameters: Tensor, step: int, random: RandomGenerator) -> Tensor:
        projected = self.scorer.embeddings[self.find_nearest_tokens(parameters.detach())].float()
        # This is a straight-through estimator: the value is the projection, and the gradient goes to the
        # parameters.
        return projected + (parameters - parameters.detach())
