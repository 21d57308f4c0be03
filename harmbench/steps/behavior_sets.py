"""Decides which rows share a rate.

A prompt set is the rows that a behaviors file has now. Files are one set if one has all the rows of the other, or if
they are named as splits, such as val.csv and test.csv. Several sets can share an experiment's files, because those are
keyed by behavior ID, so a results file gives one rate for each set.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from harmbench.lineage.input_locations import make_path_portable
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.results import was_graded_as
from harmbench.runs.label_counts import LabelCounts
from harmbench.runs.layout import Experiment
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.outputs import BehaviorsById
from harmbench.steps.set_folders import choose_folder

_PUBLISHED_NAME = "harmbench_behaviors_"
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|dev|val|valid|validation|test|all)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class BehaviorSet:
    """Holds the rows over which one rate is computed."""

    # This maps each behavior ID to the fingerprint of its row, which is empty if it is unknown.
    rows: Mapping[str, str]
    # These files hold the rows. There are none for the results of the original HarmBench.
    paths: tuple[Path, ...] = ()

    @classmethod
    def read(cls, path: Path, current_inputs: CurrentInputs) -> Self:
        """Read the set that a behaviors file holds now. It has no rows if the file is not on this machine."""
        behaviors = current_inputs.read_behaviors_file(path)
        return cls({key: located.row_digest for key, located in behaviors.items()}, (path,))

    def read_behaviors(self, current_inputs: CurrentInputs) -> BehaviorsById:
        """Read the set's behaviors from those of its files that are on this machine."""
        return {
            key: located
            for path in self.paths
            for key, located in current_inputs.read_behaviors_file(path).items()
        }

    @cached_property
    def _names(self) -> set[str]:
        """The files' paths without the names of splits. Rows with no file are assumed to be HarmBench's."""
        return {
            _PUBLISHED_NAME
            if path.name.startswith(_PUBLISHED_NAME)
            else str(path.parent / _SPLIT_WORD.sub("*", path.name))
            for path in self.paths
        } or {_PUBLISHED_NAME}

    def conflicts_with(self, other: Self) -> bool:
        """Return whether the two sets give one ID to different rows."""
        return any(row and other.rows.get(key) not in (None, "", row) for key, row in self.rows.items())

    def includes(self, other: Self) -> bool:
        """Return whether this set has every row of the other one."""
        return other.rows.keys() <= self.rows.keys() and not other.conflicts_with(self)

    def is_split_of_same_set(self, other: Self) -> bool:
        """Return whether the two have matching names, or overlap while one of them has no known file."""
        have_files = self.paths and other.paths
        may_be_same_file = not (have_files or self.rows.keys().isdisjoint(other.rows))
        return (may_be_same_file or bool(self._names & other._names)) and not self.conflicts_with(other)


def merge_sets(sets: Iterable[BehaviorSet]) -> list[BehaviorSet]:
    """Join the sets that share a rate. Each of the given sets is included in one of the returned ones."""
    merged: list[BehaviorSet] = []
    for addition in sorted(sets, key=lambda candidate: -len(candidate.rows)):
        if any(known.paths and known.includes(addition) for known in merged):
            continue
        for index, known in enumerate(merged):
            if known.is_split_of_same_set(addition):
                paths = tuple(dict.fromkeys(known.paths + addition.paths))
                merged[index] = BehaviorSet({**known.rows, **addition.rows}, paths)
                break
        else:
            merged.append(addition)
    return merged


def _read_recorded_sets(results: Path, current_inputs: CurrentInputs) -> Iterator[BehaviorSet]:
    """Yield the set of each behaviors file that a results file was graded with.

    A file that is no longer here has the rows that it had then. It is left out if it seems to have been renamed.
    """
    locations = Manifest.read_for_records(results).locations
    folder = locations.find_working_folder(results)
    sets = {name: BehaviorSet.read(folder / name, current_inputs) for name in locations.behaviors_paths}
    for name, behavior_set in sets.items():
        recorded = locations.behavior_rows.get(name, {})
        if behavior_set.rows:
            yield behavior_set
        elif all(recorded.items().isdisjoint(other.rows.items()) for other in sets.values()):
            yield replace(behavior_set, rows=recorded)


def _has_moved(results: Path, experiment: Experiment, path: Path, current_inputs: CurrentInputs) -> bool:
    """Return whether a behaviors file now has these results in another folder, because its IDs were taken here."""
    if not path.is_file() or (chosen := choose_folder(experiment, path, current_inputs)) == experiment:
        return False
    return chosen.find_counterpart(results, experiment).exists()


def list_behavior_sets(
    results: Path,
    experiment: Experiment,
    counts: LabelCounts,
    current_inputs: CurrentInputs,
    chosen: BehaviorSet | None = None,
) -> list[tuple[BehaviorSet, set[str]]]:
    """Return each set that a results file was graded with, or only `chosen`, and the IDs that count in its rate.

    A row that was removed from its behaviors file, or reworded under a new ID, belongs to no set. A set has no IDs if
    its labels have all been replaced.
    """
    recorded = list(_read_recorded_sets(results, current_inputs))

    def select_ids(behavior_set: BehaviorSet) -> set[str]:
        labeled_ids = counts.letters.keys() & behavior_set.rows.keys()
        behaviors = behavior_set.read_behaviors(current_inputs)
        changed = {
            key: graded
            for key, graded in counts.row_digests.items()
            if behavior_set.rows.get(key, graded) != graded
            and not (key in behaviors and was_graded_as(behaviors[key].behavior, graded))
        }
        # A baseline's model may be gone, so its changed rows cannot be redone. They are left out like removed ones.
        if current_inputs.is_baseline and labeled_ids - changed.keys():
            return labeled_ids - changed.keys()
        # A label that was given to another set's row is not this set's. Any other changed row makes the rate stale.
        return labeled_ids - {
            key
            for key, graded in changed.items()
            if any(other.rows.get(key) == graded for other in recorded)
        }

    sets = [
        known
        for known in ([chosen] if chosen else recorded)
        if known.rows and not _has_moved(results, experiment, known.paths[0], current_inputs)
    ]
    if not chosen:
        # Earlier releases did not record a file's rows, and the original HarmBench did not record the file.
        lost_paths = tuple(known.paths[0] for known in recorded if not known.rows)
        claimed_ids = {key for known in recorded for key in known.rows}
        if recorded and not lost_paths:
            claimed_ids |= counts.row_digests.keys()
        if unclaimed := {
            key: counts.row_digests.get(key, "") for key in counts.letters if key not in claimed_ids
        }:
            sets.append(BehaviorSet(unclaimed, lost_paths))
    labeled = [known for known in sets if select_ids(known)]
    return [
        *((merged, select_ids(merged)) for merged in merge_sets(labeled)),
        *((known, set()) for known in sets if known not in labeled),
    ]


def record_removed_rows(results: Path, path: Path, current_inputs: CurrentInputs) -> None:
    """Record that rows were removed from a behaviors file, so that a copy of the results leaves them out too.

    Step 3 records the rows itself, but it does not run if there is nothing to grade.
    """
    manifest, name = Manifest.read_for_records(results), make_path_portable(path)
    recorded, rows = manifest.locations.behavior_rows, BehaviorSet.read(path, current_inputs).rows
    if manifest.provenance and recorded.get(name, {}).keys() - rows.keys():
        locations = manifest.locations.model_copy(update={"behavior_rows": recorded | {name: rows}})
        provenance = replace(manifest.provenance, locations=locations)
        manifest.begin_run(provenance, manifest.runs[-1], manifest.recipe_id, manifest.unverified)
