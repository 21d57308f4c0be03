"""One optimization's progress: its log, its random numbers and its checkpoint."""

import io
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch

from baselines.run_context import time_is_short
from harmbench.lineage import legacy
from harmbench.models.spending import counting, spend
from harmbench.scoring.usage import Spending, Usage, joined, total
from harmbench.support.console import say
from harmbench.support.files import JsonObject, write_atomically

CHECKPOINT_SECONDS = 60


class Search:
    """Whatever a method keeps in `state` survives an interruption."""

    def __init__(self, checkpoint: Path | None, verbose: bool, **initial_state: object) -> None:
        self._checkpoint = checkpoint
        self._verbose = verbose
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
            self._take_up_spending()

    def _take_up_spending(self) -> None:
        """What the search had spent counts for this run, which is the one that saves it."""
        self._spent = {name: Usage(*values) for name, values in self.state["spent"].items()}
        for name, usage in self._spent.items():
            spend(name, usage)

    def steps(self, num_steps: int) -> Iterator[int]:
        """The steps still to do. Each must end with `record`."""
        saved_at = time.monotonic()
        for step in range(len(self.state["all_losses"]), num_steps):
            with counting() as self._spent_in_step:
                yield step
            self._spent = joined([self._spent, self._spent_in_step])
            self.state["spent"] = {name: astuple(usage) for name, usage in self._spent.items()}
            if self._checkpoint and (
                time_is_short.is_set() or time.monotonic() - saved_at >= CHECKPOINT_SECONDS
            ):
                content = io.BytesIO()
                torch.save(self.state, content)
                write_atomically(self._checkpoint, content.getvalue())
                saved_at = time.monotonic()

    def record(self, loss: object, test_case: object, show: bool = False) -> None:
        if show and self._verbose:
            say(f"Step {len(self.state['all_losses'])}: loss {loss}, {test_case!r}")
        self.state["all_losses"].append(loss)
        self.state["all_test_cases"].append(test_case)
        so_far = total([*self._spent.values(), *self._spent_in_step.values()])
        self.state["all_costs"].append([so_far.queries, so_far.flops])

    def log(self, **more: object) -> JsonObject:
        return more | {name: self.state[name] for name in ("all_losses", "all_test_cases", "all_costs")}


def generator(seed: int, step: int = -1, device: torch.device | None = None) -> torch.Generator:
    """A fresh one for every step, so that a resumed search draws the same numbers."""
    # torch uses only the low 32 bits of a seed.
    return torch.Generator(device or "cpu").manual_seed((seed + (step + 1) * 2_654_435_761) % 2**32)
