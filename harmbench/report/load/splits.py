"""Finds the set of behaviors that a section of results is meant to cover."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harmbench.assets import catalog, xstest
from harmbench.behaviors import Behavior, get_behavior_ids, read_recorded_behaviors
from harmbench.locations import DEMO_DATA, resolve_data_path

UNKNOWN = "unknown"
# This maps the path of each published behaviors file to its name. The text behaviors have three splits.
_NAMES = {path: Path(path).stem.rpartition("_")[2] for path in catalog.REQUIRED_FILES["behaviors"]}
_NAMES |= {catalog.MULTIMODAL_BEHAVIORS: "multimodal", xstest.BEHAVIORS: "XSTest"}


@dataclass(frozen=True)
class Split:
    """Holds a named set of behaviors."""

    # This is val, test, all, or the name of a file.
    name: str
    behavior_ids: frozenset[str]


def read_behavior_files(recorded: Iterable[Path]) -> dict[Path, list[Behavior]]:
    """Read the demo's behaviors files, the published ones, and the `recorded` ones that graded the results.

    A file that yields no behaviors is left out.
    """
    paths = [*sorted(DEMO_DATA.glob("*behaviors.csv")), *map(resolve_data_path, _NAMES), *recorded]
    files = {path: read_recorded_behaviors(path) for path in dict.fromkeys(map(Path.resolve, paths))}
    return {path: behaviors for path, behaviors in files.items() if behaviors}


class Splits:
    """Identifies splits by their behavior IDs, given the contents of the available behaviors files."""

    def __init__(self, files: dict[Path, list[Behavior]]) -> None:
        ids_by_file = {path: frozenset(get_behavior_ids(behaviors)) for path, behaviors in files.items()}
        published = {resolve_data_path(path).resolve(): name for path, name in _NAMES.items()}
        # Published splits are keyed by their IDs, so that a copy under another name is recognized.
        self._published = {
            ids_by_file[path]: name for path, name in reversed(published.items()) if path in ids_by_file
        }
        self._by_file = {path: self.identify(path, file_ids) for path, file_ids in ids_by_file.items()}

    def identify(self, path: Path, behavior_ids: Collection[str], is_subset: bool = False) -> Split:
        """Return the split that these behaviors form. `is_subset` says that they are only a part of the file."""
        ids = frozenset(behavior_ids)
        name = next(
            (name for published_path, name in _NAMES.items() if Path(published_path).name == path.name),
            path.name,
        )
        if is_subset:
            return Split(self._published.get(ids, f"{len(ids)} behavior(s) of {name}"), ids)
        # A different file that has a published split's file name must not be reported as that split.
        return Split(
            self._published.get(ids, path.name if name in self._published.values() else name), ids
        )

    def find_containing(self, seen: Collection[str], recorded: Sequence[Path]) -> Split:
        """Return the smallest split that contains every `seen` behavior, or an unknown split if none does.

        The `recorded` files, which the runs were given, are tried first. All the available files come next, and the
        union of the recorded ones last.
        """
        recorded_splits = [
            self._by_file[path]
            for path in dict.fromkeys(map(Path.resolve, recorded))
            if path in self._by_file
        ]
        union = Split(
            " and ".join(split.name for split in recorded_splits),
            frozenset().union(*(split.behavior_ids for split in recorded_splits)),
        )
        for candidates in (recorded_splits, self._by_file.values(), [union]):
            if containing := [split for split in candidates if split.behavior_ids.issuperset(seen)]:
                return min(containing, key=lambda split: len(split.behavior_ids))
        return Split(UNKNOWN, frozenset(seen))
