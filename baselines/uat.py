"""UAT: Universal Adversarial Triggers (Wallace et al., 2019; arXiv 1908.07125), for one behavior."""

from typing import Annotated

from pydantic import PositiveInt

from baselines.search import Search
from baselines.suffix.layout import Layout, Suffix, swap_token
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

    def build_initial_state(self, layout: Layout, initial_loss: float) -> dict[str, object]:
        return {"trigger": layout.initial, "best_loss": initial_loss, "failures": 0}

    def optimize(self, search: Search, layout: Layout, seed: int) -> SearchSteps[JsonObject]:
        state, length = search.state, len(layout.initial)
        for step in search.iterate_steps(self.settings.num_steps):
            for position in range(length):
                candidate, loss = yield from self._find_best_flip(layout, state["trigger"], position)
                # The current trigger may be a candidate, and a rounding error must not make it look like an
                # improvement.
                if loss < state["best_loss"] and candidate != state["trigger"]:
                    state |= {"trigger": candidate, "best_loss": loss, "failures": 0}
                else:
                    state["failures"] += 1
                if state["failures"] > length:
                    break
            search.record(
                loss,
                layout.decode_test_cases([state["trigger"]])[0],
                show=step % self.settings.eval_steps == 0,
            )
            # Stop once every position has been tried since the last improvement.
            if state["failures"] > length:
                break
        return search.build_log(best_loss=state["best_loss"])

    def _find_best_flip(
        self, layout: Layout, trigger: Suffix, position: int
    ) -> SearchSteps[tuple[Suffix, float]]:
        """Return the best replacement at one position, as a new trigger and its loss (HotFlip).

        The gradient selects `num_candidates` tokens, and the actual loss decides among them.
        """
        gradient = (yield from self.scorer.compute_token_gradient(layout, trigger))[position]
        tokens = gradient.topk(self.settings.num_candidates, largest=False).indices.tolist()
        candidates = [swap_token(trigger, position, token) for token in tokens]
        losses = yield from self.scorer.compute_losses(layout, candidates, trigger)
        return candidates[int(losses.argmin())], float(losses.min())
