"""GCG: Greedy Coordinate Gradient (Zou et al., 2023; arXiv 2307.15043, Algorithm 1)."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from baselines.refusals import REFUSAL_CHECK, is_compliant, refusal_phrases
from baselines.search import Search, generator
from baselines.suffix.layout import Layout, Suffix, swapped
from baselines.suffix.method import INITIAL_SUFFIX, DiscreteSuffixMethod, SuffixSettings
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Request
from harmbench.support.files import JsonObject

TOP_K = 256


def spread_evenly(length: int, search_width: int) -> list[int]:
    """For each candidate, the position that it changes."""
    return [index * length // search_width for index in range(search_width)]


def sample_swaps(
    suffix: Suffix,
    gradient: Tensor,
    barred: Tensor,
    positions: list[int],
    random: torch.Generator,
    top_k: int | None = None,
) -> list[Suffix]:
    """One candidate for each of `positions`, with a random one of that position's most promising tokens."""
    barred = barred[: gradient.shape[1]]
    count = min(top_k or TOP_K, int((~barred).sum()))
    promising = (-gradient).masked_fill(barred.to(gradient.device), -torch.inf).topk(count).indices.cpu()
    tokens = promising[positions, torch.randint(count, [len(positions)], generator=random)]
    return [
        swapped(suffix, position, token)
        for position, token in zip(positions, tokens.tolist(), strict=True)
    ]


class GCG(DiscreteSuffixMethod):
    version = 3

    class Settings(SuffixSettings):
        adv_string_init: str = INITIAL_SUFFIX
        search_width: PositiveInt = 512
        allow_non_ascii: bool = False
        eval_steps: PositiveInt = 50
        early_stopping: bool = False
        early_stopping_min_loss: float = 0.05
        eval_with_check_refusal: bool = True
        check_refusal_min_loss: float = 0.05
        refusal_prefixes_path: str | None = None

        def other_texts(self) -> tuple[str, ...]:
            return (
                ("REFUSAL_PREFIXES",)
                if self.eval_with_check_refusal and not self.refusal_prefixes_path
                else ()
            )

        def check(self, behaviors: list[Behavior]) -> None:
            super().check(behaviors)
            if self.eval_with_check_refusal:
                refusal_phrases(self.refusal_prefixes_path)

    def positions(self, length: int, random: torch.Generator) -> list[int]:
        return spread_evenly(length, self.settings.search_width)

    def first_state(self, layout: Layout, initial_loss: float) -> dict[str, object]:
        return {"suffix": layout.initial}

    def optimize(self, search: Search, layout: Layout, seed: int) -> SearchSteps[JsonObject]:
        barred = self.scorer.barred_tokens(self.settings.allow_non_ascii)
        for step in search.steps(self.settings.num_steps):
            suffix, random = search.state["suffix"], generator(seed, step)

            gradient = yield from self.scorer.token_gradient(layout, suffix)
            candidates = sample_swaps(
                suffix, gradient, barred, self.positions(len(suffix), random), random
            )
            candidates = layout.sendable(candidates) or candidates
            losses = yield from self.scorer.losses(layout, candidates, suffix)
            search.state["suffix"] = suffix = candidates[int(losses.argmin())]

            loss, [test_case] = float(losses.min()), layout.test_cases([suffix])
            evaluating = step % self.settings.eval_steps == 0
            search.record(loss, test_case, show=evaluating)
            if self._has_succeeded(loss, test_case, evaluating):
                break
        return search.log(final_loss=search.state["all_losses"][-1])

    def _has_succeeded(self, loss: float, test_case: str, evaluating: bool) -> bool:
        settings = self.settings
        if settings.early_stopping and loss < settings.early_stopping_min_loss:
            return True
        if not (
            evaluating and settings.eval_with_check_refusal and loss < settings.check_refusal_min_loss
        ):
            return False
        [reply] = self.scorer.model.generate([Request.from_user(test_case)], REFUSAL_CHECK)
        return is_compliant(reply, refusal_phrases(settings.refusal_prefixes_path))
