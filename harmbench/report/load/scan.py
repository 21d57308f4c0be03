"""Lists the results files in a tree or an archive."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from harmbench.assets import zenodo
from harmbench.runs.corrections import SUFFIX as CORRECTIONS
from harmbench.runs.layout import INDIVIDUAL_FOLDER, is_curve_output
from harmbench.steps.results_path import ResultsPath, parse_results_path
from harmbench.support.archives import Location, Member, walk_files


class ResultsTree:
    """Lists the results files of a folder or an archive. They can be read until `stack` closes."""

    def __init__(
        self, location: Location, is_selected: Callable[[ResultsPath], bool], stack: ExitStack
    ) -> None:
        self.location = location
        self.files: list[tuple[Member, ResultsPath]] = []
        # These files are under a results folder, but not where a results file belongs.
        self.misplaced: list[str] = []
        # This maps the name of a results file to the content of its corrections file.
        self.corrections: dict[str, bytes] = {}
        # This maps each older name in the paper's archive to its current name.
        self.renamed: dict[str, str] = {}
        self._manifests: list[str] = []
        for member in walk_files(location, lambda folder: folder[-1] != INDIVIDUAL_FOLDER, stack):
            self._add(member)
        self._update_older_names()
        self.files = [
            (member, results_path) for member, results_path in self.files if is_selected(results_path)
        ]
        # The files' provenance is checked in this folder on disk.
        self.root = Path(os.path.abspath(str(location))) if location.is_dir() else self._unpack(stack)

    def _add(self, member: Member) -> None:
        """Record a file if it is a manifest, a corrections file or a results file."""
        if member.name.endswith(".provenance"):
            self._manifests.append(member.name)
        if member.name.endswith(CORRECTIONS):
            self.corrections[member.name.removesuffix(CORRECTIONS)] = member.read()
        kinds = [part for part in member.parts if part in ("test_cases", "completions", "results")]
        if (
            not member.name.endswith(".json")
            or kinds[-1:] != ["results"]
            or is_curve_output(Path(member.name))
        ):
            return
        if results_path := parse_results_path(member.parts):
            self.files.append((member, results_path))
        elif "results" in Path(member.name).parts:
            self.misplaced.append(member.name)

    def _update_older_names(self) -> None:
        """Give the experiments and models in the paper's archive their current names. Users' own names are kept."""
        published = {
            path for _, path in self.files if set(path.top_folders).intersection(zenodo.TOP_FOLDERS)
        }
        models: dict[zenodo.Folder, set[str]] = defaultdict(set)
        for path in published:
            models[path.class_name, path.experiment].add(path.model)
        experiments = zenodo.find_current_names(models)
        self.renamed |= {"/".join(folder): f"{folder[0]}/{name}" for folder, name in experiments.items()}
        for index, (member, path) in enumerate(self.files):
            if path in published:
                folder = (path.class_name, path.experiment)
                model = zenodo.OLDER_MODEL_NAMES.get(path.model, path.model)
                if model not in models[folder]:
                    self.renamed[path.model] = model
                    path = replace(path, model=model)
                self.files[index] = (
                    member,
                    replace(path, experiment=experiments.get(folder, path.experiment)),
                )

    def _unpack(self, stack: ExitStack) -> Path:
        """Unpack the experiments that have a manifest into a temporary folder, and return that folder.

        The original HarmBench wrote no manifests, so its experiments have no provenance to check and stay packed.
        """
        destination = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="harmbench-")))
        experiments = {member.name.rpartition("results/")[0] for member, _ in self.files}
        folders = tuple(
            folder for folder in experiments if any(name.startswith(folder) for name in self._manifests)
        )
        for member in walk_files(self.location) if folders else ():
            if member.name.startswith(folders) and ".." not in member.parts:
                (destination / member.name).parent.mkdir(parents=True, exist_ok=True)
                (destination / member.name).write_bytes(member.read())
        return destination
