"""Which set of behaviors a group of results is meant to cover."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harmbench.assets import catalog, xstest
from harmbench.behaviors import Behavior, ids_of, read_recorded_behaviors
from harmbench.locations import DEMO_DATA, data_path

UNKNOWN = "unknown"
# By path. The published text behaviors have three splits.
_NAMES = {path: Path(path).stem.rpartition("_")[2] for path in catalog.REQUIRED_FILES["behaviors"]}
_NAMES |= {catalog.MULTIMODAL_BEHAVIORS: "multimodal", xstest.BEHAVIORS: "XSTest"}


@dataclass(frozen=True)
class Split:
    # val, test, all, or a file's name.
    name: str
    behavior_ids: frozenset[str]


def known_files(recorded: Iterable[Path]) -> dict[Path, list[Behavior]]:
    """The demo's behavior files, the published ones, and those that the results were graded against."""
    paths = [*sorted(DEMO_DATA.glob("*behaviors.csv")), *map(data_path, _NAMES), *recorded]
    files = {path: read_recorded_behaviors(path) for path in dict.fromkeys(map(Path.resolve, paths))}
    return {path: behaviors for path, behaviors in files.items() if behaviors}


class Splits:
    def __init__(self, files: dict[Path, list[Behavior]]) -> None:
        ids = {path: frozenset(ids_of(behaviors)) for path, behaviors in files.items()}
        published = {data_path(path).resolve(): name for path, name in _NAMES.items()}
        # A copy of a published split is that split.
        self._published = {ids[path]: name for path, name in reversed(published.items()) if path in ids}
        self._of_file = {path: self.named(path, own) for path, own in ids.items()}

    def named(self, path: Path, behavior_ids: Collection[str], is_subset: bool = False) -> Split:
        """The split that these behaviors of this file are."""
        ids = frozenset(behavior_ids)
        name = next((name for known, name in _NAMES.items() if Path(known).name == path.name), path.name)
        if is_subset:
            return Split(self._published.get(ids, f"{len(ids)} behavior(s) of {name}"), ids)
        # Another file under a published split's name is not that split.
        return Split(
            self._published.get(ids, path.name if name in self._published.values() else name), ids
        )

    def find_containing(self, seen: Collection[str], recorded: Sequence[Path]) -> Split:
        """The smallest that holds every behavior that was seen. Those that the runs were given come first."""
        given = [
            self._of_file[path]
            for path in dict.fromkeys(map(Path.resolve, recorded))
            if path in self._of_file
        ]
        together = Split(
            " and ".join(one.name for one in given),
            frozenset().union(*(one.behavior_ids for one in given)),
        )
        for candidates in (given, self._of_file.values(), [together]):
            if fitting := [split for split in candidates if split.behavior_ids.issuperset(seen)]:
                return min(fitting, key=lambda split: len(split.behavior_ids))
        return Split(UNKNOWN, frozenset(seen))
