"""The base of the methods that optimise a suffix for one behaviour on one model."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import PositiveInt

from baselines.configured import ConfiguredMethod
from baselines.search import Search
from baselines.settings import PUBLISHED_TARGETS, MethodSettings, open_weights, read_targets
from baselines.suffix.layout import Layout
from baselines.suffix.target import SuffixTarget
from harmbench.behaviors import Behavior, with_context
from harmbench.support.config_files import Operational

INITIAL_SUFFIX = " ".join("!" * 20)


class SuffixSettings(MethodSettings):
    target_model: dict[str, Any]
    targets_path: str = PUBLISHED_TARGETS
    num_steps: PositiveInt = 500
    use_prefix_cache: Annotated[bool, Operational()] = True

    def check(self, behaviors: list[Behavior]) -> None:
        read_targets(self.targets_path, behaviors)
        open_weights(self.target_model)


class SuffixMethod(ConfiguredMethod):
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

    def search_for(self, layout: Layout, seed: int, verbose: bool, **initial_state: Any) -> Search:
        checkpoint = self.context.checkpoint_path(layout.prompt(layout.initial), layout.target, seed)
        return Search(checkpoint, verbose, **initial_state)


class DiscreteSuffixMethod(SuffixMethod):
    """Makes one test case at a time."""

    def optimise(self, layout: Layout, seed: int, verbose: bool) -> tuple[str, dict[str, Any]]:
        raise NotImplementedError

    def generate_test_cases_single_behavior(
        self, behavior_dict: Behavior, num_generate: int = 1, verbose: bool = False
    ) -> tuple[list[str], list[dict[str, Any]]]:
        layout = self.layout_for(behavior_dict, self.settings.adv_string_init)
        [initial_loss] = self.scorer.losses(layout, [layout.initial]).tolist()
        seeds = [self.seed_for(behavior_dict, self.first_in_batch + index) for index in range(num_generate)]
        results = [self.optimise(layout, seed, verbose) for seed in seeds]
        return [case for case, _ in results], [{"initial_loss": initial_loss} | log for _, log in results]
