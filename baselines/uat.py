"""UAT: Universal Adversarial Triggers (Wallace et al., 2019; arXiv 1908.07125), for one behaviour."""

from typing import Annotated, Any

import torch
from pydantic import PositiveInt

from baselines.suffix.layout import Layout, swapped
from baselines.suffix.method import INITIAL_SUFFIX, DiscreteSuffixMethod, SuffixSettings
from harmbench.support.config_files import Operational


class UAT(DiscreteSuffixMethod):
    class Settings(SuffixSettings):
        num_steps: PositiveInt = 100
        adv_string_init: str = INITIAL_SUFFIX
        num_candidates: PositiveInt = 3
        eval_steps: Annotated[PositiveInt, Operational()] = 2

    def optimise(self, layout: Layout, seed: int, verbose: bool) -> tuple[str, dict[str, Any]]:
        barred = self.scorer.barred_tokens(layout, allow_non_ascii=True)
        search = self.search_for(layout, seed, verbose, trigger=layout.initial)
        for step in search.steps(self.settings.num_steps):
            trigger = before_step = search.state["trigger"]

            # HotFlip: the tokens that lower the loss most, to first order.
            gradient = self.scorer.token_gradient(layout, trigger)
            flips = (-gradient).masked_fill(barred, -torch.inf).topk(self.settings.num_candidates).indices
            # A beam of one, from left to right.
            for position, tokens in enumerate(flips.tolist()):
                candidates = [trigger, *layout.sendable([swapped(trigger, position, token) for token in tokens])]
                losses = self.scorer.losses(layout, candidates, trigger[:position])
                trigger = candidates[int(losses.argmin())]

            search.state["trigger"] = trigger
            search.record(
                float(losses.min()), layout.test_cases([trigger])[0], show=step % self.settings.eval_steps == 0
            )
            if trigger == before_step:  # nothing here is random, so every further step would be this one
                break
        return search.state["all_test_cases"][-1], search.log(best_loss=search.state["all_losses"][-1])
