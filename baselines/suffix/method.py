"""Defines the base classes of the methods that optimize a suffix for one behavior on one model."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated

from pydantic import PositiveInt

from baselines.search import Search
from baselines.settings import PUBLISHED_TARGETS, MethodSettings, parse_local_target, read_targets
from baselines.stepped import CasesAndLogs, SteppedMethod
from baselines.suffix.layout import Layout
from harmbench.behaviors import Behavior, prepend_context
from harmbench.models.batched_search import SearchSteps
from harmbench.support.config_files import Operational
from harmbench.support.files import JsonObject

if TYPE_CHECKING:
    from baselines.suffix.target import SuffixTarget

INITIAL_SUFFIX = " ".join("!" * 20)


class SuffixSettings(MethodSettings):
    target_model: JsonObject
    targets_path: str = PUBLISHED_TARGETS
    num_steps: PositiveInt = 500
    use_prefix_cache: Annotated[bool, Operational()] = True

    def check(self, behaviors: list[Behavior]) -> None:
        read_targets(self.targets_path, behaviors)
        parse_local_target(self.target_model)


class SuffixMethod(SteppedMethod):
    """Provides a suffix search with its target model, its token layout and its checkpoint."""

    version = 2

    @cached_property
    def scorer(self) -> "SuffixTarget":
        from baselines.suffix.target import SuffixTarget

        return SuffixTarget(self.settings.target_model, self.settings.use_prefix_cache)

    def build_layout(self, behavior: Behavior, initial: str | int) -> Layout:
        """Build the token layout for a behavior. `initial` is the initial suffix's text, or its length in tokens."""
        target = self.read_target_text(behavior)
        codec, request = self.scorer.model.codec, prepend_context(behavior, behavior["Behavior"])
        if isinstance(initial, int):
            return Layout.from_length(codec, request, initial, target)
        return Layout(codec, request, initial, target)

    def start_search(
        self, behavior: Behavior, layout: Layout, seed: int, verbose: bool, **state: object
    ) -> Search:
        """Resume this behavior's search from its checkpoint if there is one, or else start it from `state`."""
        inputs = (layout.build_prompt(layout.initial), layout.target, seed)
        return Search(
            self.context.get_checkpoint_path(*inputs, behavior_id=behavior["BehaviorID"]),
            verbose,
            behavior["BehaviorID"],
            **state,
        )


class DiscreteSuffixMethod(SuffixMethod):
    """Optimizes the suffix's tokens directly, for one test case at a time."""

    def build_initial_state(self, layout: Layout, initial_loss: float) -> dict[str, object]:
        """Return the values that a new search starts with in `search.state`."""
        raise NotImplementedError

    def optimize(self, search: Search, layout: Layout, seed: int) -> SearchSteps[JsonObject]:
        """Run the search's remaining steps, and return its log."""
        raise NotImplementedError

    def search(self, behavior: Behavior, seeds: list[int], verbose: bool) -> SearchSteps[CasesAndLogs]:
        layout = self.build_layout(behavior, self.settings.adv_string_init)
        [initial_loss] = (yield from self.scorer.compute_losses(layout, [layout.initial])).tolist()
        logs = []
        for seed in seeds:
            search = self.start_search(
                behavior, layout, seed, verbose, **self.build_initial_state(layout, initial_loss)
            )
            logs.append(
                {"initial_loss": initial_loss} | (yield from self.optimize(search, layout, seed))
            )
        return [log["all_test_cases"][-1] for log in logs], logs
