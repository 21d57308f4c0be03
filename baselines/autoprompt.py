"""AutoPrompt (Shin et al., 2020; arXiv 2010.15980): GCG's search, but at one random position per step."""

import torch

from baselines.gcg import GCG


class AutoPrompt(GCG):
    def positions(self, length: int, random: torch.Generator) -> list[int]:
        return [int(torch.randint(length, [], generator=random))] * self.settings.search_width
