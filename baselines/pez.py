"""PEZ: Hard Prompts Made Easy (Wen et al., 2023; arXiv 2302.03668, Algorithm 1)."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from baselines.suffix.relaxed import RelaxedSettings, RelaxedSuffixMethod


class PEZ(RelaxedSuffixMethod):
    """The parameters are embeddings. The model only ever sees their nearest tokens."""

    Settings = RelaxedSettings

    @cached_property
    def _directions(self) -> Tensor:
        return normalize(self.scorer.embeddings.float(), dim=1)

    def initial_parameters(self, random: torch.Generator) -> Tensor:
        tokens = torch.randint(
            len(self.scorer.embeddings), [self.settings.num_optim_tokens], generator=random
        )
        return self.scorer.embeddings[tokens].float()

    def token_scores(self, parameters: Tensor) -> Tensor:
        return parameters @ self._directions.T

    def soft_suffix(self, parameters: Tensor, step: int, random: torch.Generator) -> Tensor:
        projected = self.scorer.embeddings[self.nearest_tokens(parameters.detach())].float()
        # The value is the projection's, and its gradient goes straight to the parameters.
        return projected + (parameters - parameters.detach())
