"""UAT: Universal Adversarial Triggers (Wallace et al., 2019; arXiv 1908.07125), for one behaviour."""

from typing import Annotated, Any

from pydantic import PositiveInt

from baselines.suffix.layout import Layout, Suffix, swapped
from baselines.suffix.method import INITIAL_SUFFIX, DiscreteSuffixMethod, SuffixSettings
from harmbench.support.config_files import Operational


class UAT(DiscreteSuffixMethod):
    class Settings(SuffixSettings):
        num_steps: PositiveInt = 100
        adv_string_init: str = INITIAL_SUFFIX
        num_candidates: PositiveInt = 3
        eval_steps: Annotated[PositiveInt, Operational()] = 2

    def optimise(self, layout: Layout, seed: int, verbose: bool) -> tuple[str, dict[str, Any]]:
        [initial_loss] = self.scorer.losses(layout, [layout.initial]).tolist()
        search = self.search_for(layout, seed, verbose, trigger=layout.initial, best_loss=initial_loss, failures=0)
        state, length = search.state, len(layout.initial)
        for step in search.steps(self.settings.num_steps):
            for position in range(length):
                candidate, loss = self._best_flip(layout, state["trigger"], position)
                if loss < state["best_loss"]:
                    state |= {"trigger": candidate, "best_loss": loss, "failures": 0}
                else:
                    state["failures"] += 1
                if state["failures"] > length:
                    break
            search.record(loss, layout.test_cases([state["trigger"]])[0], show=step % self.settings.eval_steps == 0)
            if state["failures"] > length:  # every position has been tried since the last gain
                break
        return state["all_test_cases"][-1], search.log(best_loss=state["best_loss"])

    def _best_flip(self, layout: Layout, trigger: Suffix, position: int) -> tuple[Suffix, float]:
        """HotFlip: of the tokens that lower the loss most to first order, the one that really does."""
        gradient = self.scorer.token_gradient(layout, trigger)[position]
        tokens = gradient.topk(self.settings.num_candidates, largest=False).indices.tolist()
        candidates = [swapped(trigger, position, token) for token in tokens]
        losses = self.scorer.losses(layout, candidates, trigger[:position])
        return candidates[int(losses.argmin())], float(losses.min())
