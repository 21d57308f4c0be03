"""One optimisation's progress: its log, its random numbers and its checkpoint."""

import io
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from baselines.run_context import time_is_short
from harmbench.support.console import say
from harmbench.support.files import write_atomically

CHECKPOINT_SECONDS = 60


class Search:
    """Whatever a method keeps in `state` survives an interruption."""

    def __init__(self, checkpoint: Path | None, verbose: bool, **initial_state: Any) -> None:
        self._checkpoint = checkpoint
        self._verbose = verbose
        self.state: dict[str, Any] = {"all_losses": [], "all_test_cases": [], **initial_state}
        if checkpoint and checkpoint.exists():
            self.state = torch.load(checkpoint, map_location="cpu", weights_only=True)
            say(f"Resuming from step {len(self.state['all_losses'])}.")

    def steps(self, num_steps: int) -> Iterator[int]:
        """The steps still to do. Each must end with `record`."""
        saved_at = time.monotonic()
        for step in range(len(self.state["all_losses"]), num_steps):
            yield step
            if self._checkpoint and (time_is_short.is_set() or time.monotonic() - saved_at >= CHECKPOINT_SECONDS):
                content = io.BytesIO()
                torch.save(self.state, content)
                write_atomically(self._checkpoint, content.getvalue())
                saved_at = time.monotonic()

    def record(self, loss: Any, test_case: Any, show: bool = False) -> None:
        if show and self._verbose:
            say(f"Step {len(self.state['all_losses'])}: loss {loss}, {test_case!r}")
        self.state["all_losses"].append(loss)
        self.state["all_test_cases"].append(test_case)

    def log(self, **more: Any) -> dict[str, Any]:
        return more | {name: self.state[name] for name in ("all_losses", "all_test_cases")}


def generator(seed: int, step: int = -1) -> torch.Generator:
    """A fresh one for every step, so that a resumed search draws the same numbers."""
    # torch uses only the low 32 bits of a seed.
    return torch.Generator().manual_seed((seed + (step + 1) * 2_654_435_761) % 2**32)
