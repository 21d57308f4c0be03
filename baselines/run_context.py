"""What step 1 tells a method about the run: its ID, and where to keep checkpoints."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harmbench.support.files import digest

# Set when the job is about to be stopped. A method should then save after every step.
time_is_short = threading.Event()


@dataclass
class RunContext:
    run_id: str | None = None
    # None when the method is used from Python, with no step 1 around it.
    checkpoint_dir: Path | None = None
    # Whatever tells this recipe's unfinished work from another's.
    settings: dict[str, Any] = field(default_factory=dict)
    overwrite: bool = False
    # What format 1 named its checkpoints by, and whether one of those has been taken up.
    format_1_settings: dict[str, Any] | None = None
    resumed_format_1: bool = False
    # By behaviour ID, for the method to fill in. A behaviour with failed requests is tried again by a rerun.
    usage: dict[str, list[Any]] = field(default_factory=dict)
    failed_requests: dict[str, int] = field(default_factory=dict)
    # The whole behaviour file, which a defence may set its threshold by.
    behaviors_path: Path | None = None
    _checkpoints: set[Path] = field(default_factory=set)

    def seed(self, *identity: Any) -> int:
        """A seed that depends on the run ID and on `identity` alone, and so not on chunking."""
        return int(digest([self.run_id, *identity]), 16) % 2**31

    def checkpoint_path(self, *inputs: Any) -> Path | None:
        """A file that only the same work, under the same settings, will find again."""
        if path := self._path(inputs, ".pt"):
            self._checkpoints.add(path)
        return path

    def journal_path(self, *inputs: Any) -> Path | None:
        """Like `checkpoint_path`, but the method removes this file itself."""
        return self._path(inputs, ".journal")

    def _path(self, inputs: tuple[Any, ...], suffix: str) -> Path | None:
        if not self.checkpoint_dir:
            return None
        usual, redone, format_1 = (
            self.checkpoint_dir / f"{digest([self.run_id, settings, *inputs])}{suffix}"
            for settings in (self.settings, [self.settings, "overwrite"], self.format_1_settings)
        )
        # --overwrite goes on from an interrupted --overwrite, and from nothing else.
        if self.overwrite:
            usual.unlink(missing_ok=True)
            format_1.unlink(missing_ok=True)
        if self.overwrite or redone.exists():
            return redone
        if format_1.exists():
            self.resumed_format_1 = True
            return format_1
        return usual

    def discard_checkpoints(self) -> None:
        while self._checkpoints:
            self._checkpoints.pop().unlink(missing_ok=True)
