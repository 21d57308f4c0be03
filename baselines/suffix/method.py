"""The base of the methods that optimize a suffix for one behavior on one model."""

from functools import cached_property
from typing import Annotated

from pydantic import PositiveInt

from baselines.search import Search
from baselines.settings import PUBLISHED_TARGETS, MethodSettings, open_weights, read_targets
from baselines.stepped import Found, SteppedMethod
from baselines.suffix.layout import Layout
from baselines.suffix.target import SuffixTarget
from harmbench.behaviors import Behavior, with_context
from harmbench.models.batched_search import SearchSteps
from harmbench.support.config_files import Operational
from harmbench.support.files import JsonObject

INITIAL_SUFFIX = " ".join("!" * 20)


class SuffixSettings(MethodSettings):
    target_model: JsonObject
    targets_path: str = PUBLISHED_TARGETS
    num_steps: PositiveInt = 500
    use_prefix_cache: Annotated[bool, Operational()] = True

    def check(self, behaviors: list[Behavior]) -> None:
        read_targets(self.targets_path, behaviors)
        open_weights(self.target_model)


class SuffixMethod(SteppedMethod):
    version = 2

    @cached_property
    def scorer(self) -> SuffixTarget:
        return SuffixTarget(self.settings.target_model, self.settings.use_prefix_cache)

    def layout_for(self, behavior: Behavior, initial: str | int) -> Layout:
        """`initial` is the suffix's first text, or just its length in tokens."""
        [target] = read_targets(self.settings.targets_path, [behavior]).values()
        codec, request = self.scorer.model.codec, with_context(behavior, behavior["Behavior"])
        if isinstance(initial, int):
            return Layout.of_length(codec, request, initial, target)
        return Layout(codec, request, initial, target)

    def search_for(
        self, behavior: Behavior, layout: Layout, seed: int, verbose: bool, **state: object
    ) -> Search:
        inputs = (layout.prompt(layout.initial), layout.target, seed)
        return Search(
            self.context.checkpoint_path(*inputs, behavior_id=behavior["BehaviorID"]), verbose, **state
        )


class DiscreteSuffixMethod(SuffixMethod):
    """Makes one test case at a time."""

    def first_state(self, layout: Layout, initial_loss: float) -> dict[str, object]:
        raise NotImplementedError

    def optimize(self, search: Search, layout: Layout, seed: int) -> SearchSteps[JsonObject]:
        """Take the search's steps, and return its log."""
        raise NotImplementedError

    def search(self, behavior: Behavior, seeds: list[int], verbose: bool) -> SearchSteps[Found]:
        layout = self.layout_for(behavior, self.settings.adv_string_init)
        [initial_loss] = (yield from self.scorer.losses(layout, [layout.initial])).tolist()
        logs = []
        for seed in seeds:
            search = self.search_for(
                behavior, layout, seed, verbose, **self.first_state(layout, initial_loss)
            )
            logs.append(
                {"initial_loss": initial_loss} | (yield from self.optimize(search, layout, seed))
            )
        return [log["all_test_cases"][-1] for log in logs], logs
