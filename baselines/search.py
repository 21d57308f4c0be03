"""Tracks the progress of one gradient search: its log, its random numbers and its checkpoint.

A log has `initial_loss`, `final_loss`, and an item for each step in `all_losses`, `all_test_cases` and `all_costs`.
The methods differ in these ways:

- UAT has `best_loss` instead of `final_loss`. Its `all_losses` has the loss of the best candidate at each step's last
  position, whether or not that candidate was adopted.
- PEZ and GBDA log the relaxed losses that Adam sees, each from before its step's update.
- EnsembleGCG has one log for the whole run, with an `{id: [text]}` for each step and the final `num_behaviors`.
- PGD has no `initial_loss`, and its `all_test_cases` names an image for every tenth step.

A search's seed comes from the `seed` setting, the run ID and the behavior's ID. So neither the way in which behaviors
are split into chunks nor resuming from a checkpoint changes anything but rounding.
"""

import io
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from baselines.progress import count_step
from baselines.run_context import time_is_short
from harmbench.lineage import legacy
from harmbench.models.library_types import Device, RandomGenerator
from harmbench.models.spending import record_usage, track_usage
from harmbench.scoring.usage import Spending, Usage, merge_spending, sum_usage
from harmbench.support.console import say
from harmbench.support.files import JsonObject, write_atomically

CHECKPOINT_SECONDS = 60


class Search:
    """Counts a search's steps and checkpoints them. Whatever a method stores in `state` survives an interruption."""

    def __init__(
        self, checkpoint: Path | None, verbose: bool, behavior_id: str = "", **initial_state: object
    ) -> None:
        """Start or resume a search. `behavior_id` is empty for a joint search over several behaviors."""
        import torch

        self._checkpoint = checkpoint
        self._verbose = verbose
        self._behavior_id = behavior_id
        self.state: dict[str, Any] = {
            "all_losses": [],
            "all_test_cases": [],
            "all_costs": [],
            **initial_state,
        }
        self._spent: Spending = {}
        self._spent_in_step: Spending = {}
        if checkpoint and checkpoint.exists():
            self.state = legacy.upgrade_search_state(
                torch.load(checkpoint, map_location="cpu", weights_only=True)
            )
            say(f"Resuming from step {len(self.state['all_losses'])}.")
            self._restore_spending()
        count_step(behavior_id, len(self.state["all_losses"]), were_restored=True)

    def _restore_spending(self) -> None:
        """Add what the search spent before the interruption to this run, since this run saves its result."""
        self._spent = {name: Usage(*values) for name, values in self.state["spent"].items()}
        for name, usage in self._spent.items():
            record_usage(name, usage)

    def iterate_steps(self, num_steps: int) -> Iterator[int]:
        """Yield the remaining step numbers, saving checkpoints between them. Each step must end with `record`."""
        import torch

        saved_at = time.monotonic()
        for step in range(len(self.state["all_losses"]), num_steps):
            with track_usage() as self._spent_in_step:
                yield step
            self._spent = merge_spending([self._spent, self._spent_in_step])
            self.state["spent"] = {name: astuple(usage) for name, usage in self._spent.items()}
            if self._checkpoint and (
                time_is_short.is_set() or time.monotonic() - saved_at >= CHECKPOINT_SECONDS
            ):
                content = io.BytesIO()
                torch.save(self.state, content)
                write_atomically(self._checkpoint, content.getvalue())
                saved_at = time.monotonic()

    def record(self, loss: object, test_case: object, show: bool = False) -> None:
        """Log one step's loss, test case and cumulative cost. With `show`, a verbose search also prints the step."""
        if show and self._verbose:
            say(f"Step {len(self.state['all_losses'])}: loss {loss}, {test_case!r}")
        self.state["all_losses"].append(loss)
        self.state["all_test_cases"].append(test_case)
        total_usage = sum_usage([*self._spent.values(), *self._spent_in_step.values()])
        self.state["all_costs"].append([total_usage.queries, total_usage.flops])
        count_step(self._behavior_id)

    def build_log(self, **extra_fields: object) -> JsonObject:
        """Return the per-step losses, test cases and costs, together with any extra fields."""
        return extra_fields | {
            name: self.state[name] for name in ("all_losses", "all_test_cases", "all_costs")
        }


def make_generator(seed: int, step: int = -1, device: Device | None = None) -> RandomGenerator:
    """Return a new random generator for one step, so that a resumed search draws the same numbers."""
    import torch

    # torch uses only the low 32 bits of a seed.
    return torch.Generator(device or "cpu").manual_seed((seed + (step + 1) * 2_654_435_761) % 2**32)
