"""Keeps two prompt sets that have the same behavior IDs from replacing each other's work.

An experiment's files are keyed by behavior ID. A behaviors file whose IDs are already taken there by other prompts
therefore gets a subfolder of its own. Step 1's manifest says which file each test case was made for.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from harmbench.behaviors import Behavior
from harmbench.lineage.entries import BehaviorProvenance, RunProvenance
from harmbench.lineage.input_locations import InputLocations
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.method_inputs import RowInputs
from harmbench.runs.layout import OWN_PROMPTS, Experiment
from harmbench.steps.check.current_inputs import CurrentInputs


def _list_files(provenance: RunProvenance | None, test_cases_dir: Path) -> list[Path]:
    locations = provenance.locations if provenance else InputLocations()
    return [locations.find_working_folder(test_cases_dir) / name for name in locations.behaviors_paths]


def list_attacked_files(manifest: Manifest) -> set[Path]:
    """Return the behaviors files that an experiment's test cases were made for, given its manifest."""
    provenances = {entry.provenance for entry in manifest.behavior_provenances.values()}
    return {path for provenance in provenances for path in _list_files(provenance, manifest.path.parent)}


def _was_made_for(entry: BehaviorProvenance, behavior: Behavior) -> bool:
    assert entry.provenance
    return not entry.find_changed_input(behavior, RowInputs(entry.provenance.inputs, None))


def _is_among(path: Path, files: Collection[Path]) -> bool:
    return path.resolve() in map(Path.resolve, files)


def find_other_owner(test_cases_dir: Path, path: Path, current_inputs: CurrentInputs) -> Path | None:
    """Return another behaviors file whose test cases a run on `path` would replace, or None if there is none.

    A file that is gone counts only if it had no row in common with `path`, which may otherwise be its new name.
    """
    manifest = current_inputs.read_test_cases_manifest(test_cases_dir)
    files = list_attacked_files(manifest)
    if not (others := sorted(file for file in files if not _is_among(path, [file]))):
        return None
    behaviors = current_inputs.read_behaviors_file(path)
    entries = [
        entry
        for entry in manifest.behavior_provenances.values()
        if entry.provenance and entry.behavior_id in behaviors
    ]
    changed = [
        entry for entry in entries if not _was_made_for(entry, behaviors[entry.behavior_id].behavior)
    ]
    is_unrelated = bool(changed) and len(changed) == len(entries) and not _is_among(path, files)
    for other in others:
        rows = current_inputs.read_behaviors_file(other)
        # The same test cases may also be graded in another way, such as with another MatchString.
        graded_otherwise = [
            entry
            for entry in entries
            if entry.behavior_id in rows
            and rows[entry.behavior_id].row_digest != behaviors[entry.behavior_id].row_digest
            and _is_among(other, _list_files(entry.provenance, test_cases_dir))
        ]
        if (is_unrelated and not rows) or any(
            _was_made_for(entry, rows[entry.behavior_id].behavior)
            for entry in changed + graded_otherwise
            if entry.behavior_id in rows
        ):
            return other
    return None


def choose_folder(experiment: Experiment, path: Path, current_inputs: CurrentInputs) -> Experiment:
    """Return the experiment with the subfolder in which a behaviors file's work belongs.

    That is the usual folder, unless another prompt set has the same IDs there. A file never leaves its subfolder.
    """
    usual = replace(experiment, own_prompts="")
    existing = [
        replace(usual, own_prompts=folder.name)
        for folder in sorted(usual.test_cases_dir.glob(f"{OWN_PROMPTS}*"))
    ]
    used_before = [
        candidate
        for candidate in existing
        if _is_among(path, list_attacked_files(Manifest.read_for_test_cases(candidate.test_cases_dir)))
    ]
    for candidate in (*used_before, usual, *existing):
        if not find_other_owner(candidate.test_cases_dir, path, current_inputs):
            return candidate
    name = OWN_PROMPTS + re.sub(r"\W+", "_", path.stem)[:40]
    names = chain([name], (f"{name}_{number}" for number in count(2)))
    unused = next(name for name in names if not (usual.test_cases_dir / name).exists())
    return replace(usual, own_prompts=unused)
