"""AutoPrompt (Shin et al., 2020; arXiv 2010.15980): GCG's search, but at one random position per step."""

from baselines.gcg import GCG
from harmbench.models.library_types import RandomGenerator


class AutoPrompt(GCG):
    def choose_positions(self, length: int, random: RandomGenerator) -> list[int]:
        """Choose one random position, which all the candidates of this step change."""
        import torch

        return [int(torch.randint(length, [], generator=random))] * self.settings.search_width
