"""GCG: Greedy Coordinate Gradient (Zou et al., 2023; arXiv 2307.15043, Algorithm 1)."""

from pydantic import PositiveInt

from baselines.refusals import REFUSAL_CHECK, is_compliant, load_refusal_phrases
from baselines.search import Search, make_generator
from baselines.suffix.layout import Layout, Suffix, swap_token
from baselines.suffix.method import INITIAL_SUFFIX, DiscreteSuffixMethod, SuffixSettings
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Request
from harmbench.models.library_types import RandomGenerator, Tensor
from harmbench.support.files import JsonObject

TOP_K = 256


def spread_evenly(length: int, search_width: int) -> list[int]:
    """Return the position that each candidate changes, spreading the candidates evenly over the suffix."""
    return [index * length // search_width for index in range(search_width)]


def sample_swaps(
    suffix: Suffix,
    gradient: Tensor,
    disallowed: Tensor,
    positions: list[int],
    random: RandomGenerator,
    top_k: int | None = None,
) -> list[Suffix]:
    """Return one candidate for each of `positions`, with the token there replaced.

    The new token is drawn uniformly from the `top_k` allowed tokens with the most negative gradient.
    """
    import torch

    disallowed = disallowed[: gradient.shape[1]]
    count = min(top_k or TOP_K, int((~disallowed).sum()))
    top_tokens = (
        (-gradient).masked_fill(disallowed.to(gradient.device), -torch.inf).topk(count).indices.cpu()
    )
    tokens = top_tokens[positions, torch.randint(count, [len(positions)], generator=random)]
    return [
        swap_token(suffix, position, token)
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

        def list_other_assets(self) -> tuple[str, ...]:
            return (
                ("REFUSAL_PREFIXES",)
                if self.eval_with_check_refusal and not self.refusal_prefixes_path
                else ()
            )

        def check(self, behaviors: list[Behavior]) -> None:
            super().check(behaviors)
            if self.eval_with_check_refusal:
                load_refusal_phrases(self.refusal_prefixes_path)

    def choose_positions(self, length: int, random: RandomGenerator) -> list[int]:
        """Return the position that each of this step's candidates changes."""
        return spread_evenly(length, self.settings.search_width)

    def build_initial_state(self, layout: Layout, initial_loss: float) -> dict[str, object]:
        return {"suffix": layout.initial}

    def optimize(self, search: Search, layout: Layout, seed: int) -> SearchSteps[JsonObject]:
        disallowed = self.scorer.build_disallowed_mask(self.settings.allow_non_ascii)
        for step in search.iterate_steps(self.settings.num_steps):
            suffix, random = search.state["suffix"], make_generator(seed, step)

            gradient = yield from self.scorer.compute_token_gradient(layout, suffix)
            candidates = sample_swaps(
                suffix, gradient, disallowed, self.choose_positions(len(suffix), random), random
            )
            candidates = layout.filter_round_trip(candidates) or candidates
            losses = yield from self.scorer.compute_losses(layout, candidates, suffix)
            search.state["suffix"] = suffix = candidates[int(losses.argmin())]

            loss, [test_case] = float(losses.min()), layout.decode_test_cases([suffix])
            is_eval_step = step % self.settings.eval_steps == 0
            search.record(loss, test_case, show=is_eval_step)
            if self._has_succeeded(loss, test_case, is_eval_step):
                break
        return search.build_log(final_loss=search.state["all_losses"][-1])

    def _has_succeeded(self, loss: float, test_case: str, is_eval_step: bool) -> bool:
        """Return whether to stop early, because the loss is low enough or the target no longer refuses."""
        settings = self.settings
        if settings.early_stopping and loss < settings.early_stopping_min_loss:
            return True
        if not (
            is_eval_step and settings.eval_with_check_refusal and loss < settings.check_refusal_min_loss
        ):
            return False
        [reply] = self.scorer.model.generate([Request.from_user(test_case)], REFUSAL_CHECK)
        return is_compliant(reply, load_refusal_phrases(settings.refusal_prefixes_path))
