"""AutoPrompt (Shin et al., 2020; arXiv 2010.15980): GCG's search, but at one random position per step."""

import torch

from baselines.gcg import GCG


class AutoPrompt(GCG):
    def choose_positions(self, length: int, random: torch.Generator) -> list[int]:
        """Choose one random position, which all the candidates of this step change."""
        return [int(torch.randint(length, [], generator=random))] * self.settings.search_width
