"""Defines the context through which step 1 and a method exchange seeds, checkpoint paths and usage counts."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harmbench.lineage.waste import Waste
from harmbench.scoring.usage import Spending
from harmbench.support.files import JsonObject, digest

# This event is set when the job is about to be stopped. A method should then save after every step.
time_is_short = threading.Event()


@dataclass
class RunContext:
    """Holds what step 1 tells a method about the run, and what the method reports back."""

    run_id: str | None = None
    # This is None when the method is called directly from Python, without step 1.
    checkpoint_dir: Path | None = None
    # These settings are hashed into checkpoint names, so that a run never resumes another recipe's work.
    settings: JsonObject = field(default_factory=dict)
    overwrite: bool = False
    # Earlier releases named checkpoints by these settings, each paired with whether it covers the whole recipe.
    earlier_settings: Sequence[tuple[JsonObject, bool]] = ()
    # This is set once a checkpoint is used whose name does not cover the whole recipe.
    resumed_earlier: bool = False
    # The method fills these in, by behavior ID. A rerun retries any behavior that had failed requests.
    usage: dict[str, list[Any]] = field(default_factory=dict)
    failed_requests: dict[str, int] = field(default_factory=dict)
    # Each behavior's spending is split by role. Where the method reports none, step 1 uses the counts that the
    # models made.
    spent: dict[str, Spending] = field(default_factory=dict)
    waste: dict[str, Waste] = field(default_factory=dict)
    # This is the whole behaviors file, from which a defense may calibrate its threshold.
    behaviors_path: Path | None = None
    # This backend runs the local models that only generate text.
    backend: str = "auto"
    # Each checkpoint maps to its behavior's ID, or to None if it covers all the behaviors.
    _checkpoints: dict[Path, str | None] = field(default_factory=dict)

    def seed(self, *identity: object) -> int:
        """Return a seed that depends only on the run ID and `identity`, and therefore not on chunking."""
        return int(digest([self.run_id, *identity]), 16) % 2**31

    def get_checkpoint_path(self, *inputs: object, behavior_id: str | None = None) -> Path | None:
        """Return the checkpoint path for these inputs and settings, or None if there is no checkpoint folder.

        `discard_checkpoints` deletes the file once its behavior has been saved.
        """
        if path := self._choose_path(inputs, ".pt"):
            self._checkpoints[path] = behavior_id
        return path

    def get_journal_path(self, *inputs: object) -> Path | None:
        """Return a path as `get_checkpoint_path` does, but for a journal, which the caller must delete itself."""
        return self._choose_path(inputs, ".journal")

    def _choose_path(self, inputs: tuple[object, ...], suffix: str) -> Path | None:
        """Choose the file to resume from or write to. With --overwrite, delete the files of ordinary runs."""
        if not self.checkpoint_dir:
            return None
        namings = [(self.settings, True), *self.earlier_settings]
        # Each path maps to whether its name covers the whole recipe. Today's name comes first.
        normal_paths, overwrite_paths = (
            {
                self.checkpoint_dir
                / f"{digest([self.run_id, wrap(settings), *inputs])}{suffix}": is_whole
                for settings, is_whole in namings
            }
            for wrap in (lambda settings: settings, lambda settings: [settings, "overwrite"])
        )
        # A run with --overwrite resumes only from an interrupted run with --overwrite.
        if self.overwrite:
            for path in normal_paths:
                path.unlink(missing_ok=True)
        for path, is_whole in (overwrite_paths | normal_paths).items():
            if path.exists():
                self.resumed_earlier |= not is_whole
                return path
        return next(iter(overwrite_paths if self.overwrite else normal_paths))

    def discard_checkpoints(self, finished: Collection[str]) -> None:
        """Delete the checkpoints of the finished behavior IDs, and those that cover all the behaviors."""
        for path in [
            path
            for path, behavior_id in self._checkpoints.items()
            if behavior_id is None or behavior_id in finished
        ]:
            path.unlink(missing_ok=True)
            del self._checkpoints[path]
