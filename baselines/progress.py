"""Shows how many steps the searches of step 1 have taken, and how long the remaining steps should take.

A search calls `count_step` after each of its steps. That does nothing outside `show_steps`, and a method that never
calls it gets no bar.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

from tqdm import tqdm

from baselines.baseline import RedTeamingMethod
from baselines.settings import MethodSettings
from harmbench.support.console import make_progress_bar


class StepProgress:
    """Counts steps against the most that the searches can still take, so the time left assumes no early stop."""

    def __init__(self, method: RedTeamingMethod, num_behaviors: int, stack: ExitStack) -> None:
        self._settings = getattr(method, "settings", None)
        self._num_unfinished = num_behaviors
        self._is_joint_search = method.traits.is_joint_search
        self._stack = stack
        self._steps_by_behavior: Counter[str] = Counter()

    @cached_property
    def _max_steps(self) -> int:
        """The most steps that one behavior can take, or 0 if that is unknown."""
        return self._settings.count_max_steps() if isinstance(self._settings, MethodSettings) else 0

    @cached_property
    def _bar(self) -> tqdm:
        """The bar is created once a search reports, so that its speed leaves out the time to load the models."""
        total = self._max_steps * (1 if self._is_joint_search else self._num_unfinished)
        return self._stack.enter_context(make_progress_bar(total, "Search steps", "step"))

    def add_steps(self, behavior_id: str, count: int, were_restored: bool) -> None:
        """Count steps of a behavior's search. Those that were restored from a checkpoint do not count as speed."""
        self._steps_by_behavior[behavior_id] += count
        if were_restored:
            self._bar.last_print_n += count
            self._bar.initial += count
        self._bar.update(count)

    def finish(self, behavior_ids: Iterable[str]) -> None:
        """Remove the steps that these behaviors did not need from the total."""
        for behavior_id in () if self._is_joint_search else behavior_ids:
            self._num_unfinished -= 1
            if self._steps_by_behavior:
                unused_steps = self._max_steps - self._steps_by_behavior[behavior_id]
                self._bar.total = (self._bar.total or 0) - unused_steps


# This holds the progress that is being shown, if any.
_shown: list[StepProgress] = []


@contextmanager
def show_steps(method: RedTeamingMethod, num_behaviors: int) -> Iterator[StepProgress]:
    """Show the steps that the method takes within this context, in which it works on this many behaviors."""
    with ExitStack() as stack:
        _shown.append(StepProgress(method, num_behaviors, stack))
        stack.callback(_shown.pop)
        yield _shown[-1]


def count_step(behavior_id: str, count: int = 1, were_restored: bool = False) -> None:
    """Add a finished step of this behavior's search to the bar, if one is being shown."""
    if _shown:
        _shown[-1].add_steps(behavior_id, count, were_restored)
