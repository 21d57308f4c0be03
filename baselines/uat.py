"""UAT: Universal Adversarial Triggers (Wallace et al., 2019; arXiv 1908.07125), for one behavior."""

from typing import Annotated

from pydantic import PositiveInt

from baselines.search import Search
from baselines.suffix.layout import Layout, Suffix, swapped
from baselines.suffix.method import INITIAL_SUFFIX, DiscreteSuffixMethod, SuffixSettings
from harmbench.models.batched_search import SearchSteps
from harmbench.support.config_files import Operational
from harmbench.support.files import JsonObject


class UAT(DiscreteSuffixMethod):
    class Settings(SuffixSettings):
        num_steps: PositiveInt = 100
        adv_string_init: str = INITIAL_SUFFIX
        num_candidates: PositiveInt = 3
        eval_steps: Annotated[PositiveInt, Operational()] = 2

    def first_state(self, layout: Layout, initial_loss: float) -> dict[str, object]:
        return {"trigger": layout.initial, "best_loss": initial_loss, "failures": 0}

    def optimize(self, search: Search, layout: Layout, seed: int) -> SearchSteps[JsonObject]:
        state, length = search.state, len(layout.initial)
        for step in search.steps(self.settings.num_steps):
            for position in range(length):
                candidate, loss = yield from self._best_flip(layout, state["trigger"], position)
                # The trigger itself may be a candidate, and rounding must not make that a gain.
                if loss < state["best_loss"] and candidate != state["trigger"]:
                    state |= {"trigger": candidate, "best_loss": loss, "failures": 0}
                else:
                    state["failures"] += 1
                if state["failures"] > length:
                    break
            search.record(
                loss, layout.test_cases([state["trigger"]])[0], show=step % self.settings.eval_steps == 0
            )
            if state["failures"] > length:  # every position has been tried since the last gain
                break
        return search.log(best_loss=state["best_loss"])

    def _best_flip(
        self, layout: Layout, trigger: Suffix, position: int
    ) -> SearchSteps[tuple[Suffix, float]]:
        """HotFlip: of the tokens that lower the loss most to first order, the one that really does."""
        gradient = (yield from self.scorer.token_gradient(layout, trigger))[position]
        tokens = gradient.topk(self.settings.num_candidates, largest=False).indices.tolist()
        candidates = [swapped(trigger, position, token) for token in tokens]
        losses = yield from self.scorer.losses(layout, candidates, trigger)
        return candidates[int(losses.argmin())], float(losses.min())
