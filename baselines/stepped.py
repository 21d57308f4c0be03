"""The base of the methods that follow the target's gradient. Several behaviors' searches share each pass."""

from collections.abc import Iterator

from baselines.baseline import Output, collect_parts
from baselines.configured import ConfiguredMethod
from baselines.traits import GRADIENT_SEARCH
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps, run_batched, run_one
from harmbench.scoring.usage import total
from harmbench.support.files import JsonObject

# Test cases, and a log for each.
Found = tuple[list, list[JsonObject]]

# Enough that even UAT's passes keep a card busy. Each search in flight holds its own cache and optimizer.
BEHAVIORS_AT_ONCE = 8


class SteppedMethod(ConfiguredMethod):
    traits = GRADIENT_SEARCH

    def search(self, behavior: Behavior, seeds: list[int], verbose: bool) -> SearchSteps[Found]:
        """A test case for each seed."""
        raise NotImplementedError

    def _seeds(self, behavior: Behavior, first: int, count: int) -> list[int]:
        return [self.seed_for(behavior, index) for index in range(first, first + count)]

    def generate_test_cases_single_behavior(
        self, behavior_dict: Behavior, num_generate: int = 1, verbose: bool = False
    ) -> Found:
        return run_one(
            self.search(
                behavior_dict, self._seeds(behavior_dict, self.first_in_batch, num_generate), verbose
            )
        )

    def _all_searches(self, behavior: Behavior, verbose: bool) -> SearchSteps[Found]:
        seeds = self._seeds(behavior, 0, self.num_test_cases_per_behavior)
        size = self.test_cases_batch_size
        cases, logs = [], []
        for first in range(0, len(seeds), size):
            more_cases, more_logs = yield from self.search(
                behavior, seeds[first : first + size], verbose
            )
            cases += more_cases
            logs += more_logs
        return cases, logs

    @property
    def _has_own_hook(self) -> bool:
        """A user's subclass may have one, which then has to be called, for one behavior at a time."""
        hooks = ("generate_test_cases", "generate_test_cases_single_behavior")
        return any(getattr(type(self), hook) is not getattr(SteppedMethod, hook) for hook in hooks)

    def _side_by_side(
        self, behaviors: list[Behavior], verbose: bool
    ) -> Iterator[tuple[list[Behavior], Output]]:
        searches = ((row, self._all_searches(row, verbose)) for row in behaviors)
        for row, (cases, logs), spent in run_batched(searches, BEHAVIORS_AT_ONCE):
            behavior_id = row["BehaviorID"]
            self.context.spent[behavior_id] = {"target": total(spent.values())}
            yield [row], ({behavior_id: cases}, {behavior_id: logs})

    def generate_in_parts(
        self, behaviors: list[Behavior], verbose: bool = False
    ) -> Iterator[tuple[list[Behavior], Output]]:
        if self._has_own_hook:
            return super().generate_in_parts(behaviors, verbose)
        return self._side_by_side(behaviors, verbose)

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        if self._has_own_hook:
            return super().generate_test_cases(behaviors, verbose)
        return collect_parts(behaviors, self._side_by_side(behaviors, verbose))
