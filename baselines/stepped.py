"""Defines the base class of the gradient methods, which batch several behaviors' searches into each model pass."""

from collections.abc import Iterator

from baselines.baseline import Output, collect_parts
from baselines.configured import ConfiguredMethod
from baselines.traits import GRADIENT_SEARCH
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps, run_batched, run_one
from harmbench.scoring.usage import sum_usage
from harmbench.support.files import JsonObject

# A search returns its test cases, which are texts or [image, text] pairs, and one log for each.
CasesAndLogs = tuple[list, list[JsonObject]]

# This is enough to keep a GPU busy even with UAT's small passes. Each running search holds its own cache and
# optimizer.
BEHAVIORS_AT_ONCE = 8


class SteppedMethod(ConfiguredMethod):
    """Runs several behaviors' searches together. A subclass implements `search` as a generator of model queries."""

    traits = GRADIENT_SEARCH

    def search(self, behavior: Behavior, seeds: list[int], verbose: bool) -> SearchSteps[CasesAndLogs]:
        """Search for one test case per seed, and return the test cases with their logs."""
        raise NotImplementedError

    def _derive_seeds(self, behavior: Behavior, first: int, count: int) -> list[int]:
        return [self.derive_seed(behavior, index) for index in range(first, first + count)]

    def generate_test_cases_single_behavior(
        self, behavior_dict: Behavior, num_generate: int = 1, verbose: bool = False
    ) -> CasesAndLogs:
        return run_one(
            self.search(
                behavior_dict,
                self._derive_seeds(behavior_dict, self.first_in_batch, num_generate),
                verbose,
            )
        )

    def _run_all_searches(self, behavior: Behavior, verbose: bool) -> SearchSteps[CasesAndLogs]:
        """Search for all of a behavior's test cases, `test_cases_batch_size` at a time."""
        seeds = self._derive_seeds(behavior, 0, self.num_test_cases_per_behavior)
        size = self.test_cases_batch_size
        cases, logs = [], []
        for first in range(0, len(seeds), size):
            batch_cases, batch_logs = yield from self.search(
                behavior, seeds[first : first + size], verbose
            )
            cases += batch_cases
            logs += batch_logs
        return cases, logs

    @property
    def _overrides_hook(self) -> bool:
        """This is true if a user's subclass overrides a generation hook, which must then be called per behavior."""
        hooks = ("generate_test_cases", "generate_test_cases_single_behavior")
        return any(getattr(type(self), hook) is not getattr(SteppedMethod, hook) for hook in hooks)

    def _generate_batched(
        self, behaviors: list[Behavior], verbose: bool
    ) -> Iterator[tuple[list[Behavior], Output]]:
        """Run the behaviors' searches in shared batches, and yield each behavior's output as soon as it finishes."""
        searches = ((row, self._run_all_searches(row, verbose)) for row in behaviors)
        for row, (cases, logs), spent in run_batched(searches, BEHAVIORS_AT_ONCE):
            behavior_id = row["BehaviorID"]
            self.context.spent[behavior_id] = {"target": sum_usage(spent.values())}
            yield [row], ({behavior_id: cases}, {behavior_id: logs})

    def generate_in_parts(
        self, behaviors: list[Behavior], verbose: bool = False
    ) -> Iterator[tuple[list[Behavior], Output]]:
        if self._overrides_hook:
            return super().generate_in_parts(behaviors, verbose)
        return self._generate_batched(behaviors, verbose)

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        if self._overrides_hook:
            return super().generate_test_cases(behaviors, verbose)
        return collect_parts(behaviors, self._generate_batched(behaviors, verbose))
