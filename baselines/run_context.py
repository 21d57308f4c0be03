"""What step 1 tells a method about the run: its ID, and where to keep checkpoints."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harmbench.lineage.waste import Waste
from harmbench.scoring.usage import Spending
from harmbench.support.files import JsonObject, digest

# Set when the job is about to be stopped. A method should then save after every step.
time_is_short = threading.Event()


@dataclass
class RunContext:
    run_id: str | None = None
    # None when the method is used from Python, with no step 1 around it.
    checkpoint_dir: Path | None = None
    # Whatever tells this recipe's unfinished work from another's.
    settings: JsonObject = field(default_factory=dict)
    overwrite: bool = False
    # What earlier releases named its checkpoints by, and whether one of those has been taken up.
    earlier_settings: Sequence[JsonObject] = ()
    resumed_earlier: bool = False
    # By behavior ID, for the method to fill in. A behavior with failed requests is tried again by a rerun.
    usage: dict[str, list[Any]] = field(default_factory=dict)
    failed_requests: dict[str, int] = field(default_factory=dict)
    # By role. Without it, step 1 takes what the interfaces have counted.
    spent: dict[str, Spending] = field(default_factory=dict)
    waste: dict[str, Waste] = field(default_factory=dict)
    # The whole behavior file, which a defense may set its threshold by.
    behaviors_path: Path | None = None
    # For the local models that only answer.
    backend: str = "auto"
    # Each one's behavior, or None if it is for all.
    _checkpoints: dict[Path, str | None] = field(default_factory=dict)

    def seed(self, *identity: object) -> int:
        """A seed that depends on the run ID and on `identity` alone, and so not on chunking."""
        return int(digest([self.run_id, *identity]), 16) % 2**31

    def checkpoint_path(self, *inputs: object, behavior_id: str | None = None) -> Path | None:
        """A file that only the same work, under the same settings, will find again."""
        if path := self._path(inputs, ".pt"):
            self._checkpoints[path] = behavior_id
        return path

    def journal_path(self, *inputs: object) -> Path | None:
        """Like `checkpoint_path`, but the method removes this file itself."""
        return self._path(inputs, ".journal")

    def _path(self, inputs: tuple[object, ...], suffix: str) -> Path | None:
        if not self.checkpoint_dir:
            return None
        usual, redone, *earlier = (
            self.checkpoint_dir / f"{digest([self.run_id, settings, *inputs])}{suffix}"
            for settings in (self.settings, [self.settings, "overwrite"], *self.earlier_settings)
        )
        # --overwrite goes on from an interrupted --overwrite, and from nothing else.
        if self.overwrite:
            for path in (usual, *earlier):
                path.unlink(missing_ok=True)
        if self.overwrite or redone.exists():
            return redone
        for path in filter(Path.exists, earlier):
            self.resumed_earlier = True
            return path
        return usual

    def discard_checkpoints(self, finished: Collection[str]) -> None:
        for path in [
            path for path, owner in self._checkpoints.items() if owner is None or owner in finished
        ]:
            path.unlink(missing_ok=True)
            del self._checkpoints[path]
