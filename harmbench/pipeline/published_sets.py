"""Imports sets of test cases from an archive of the original HarmBench's results, under any top-level folders."""

import filecmp
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harmbench.assets.zenodo import Folder, find_current_names
from harmbench.errors import UserError, abbreviate_list
from harmbench.experiments import get_class_folder
from harmbench.lineage.saved_test_cases import SavedTestCases
from harmbench.pipeline.config import MethodEntry
from harmbench.runs.layout import INDIVIDUAL_FOLDER, OVER_REFUSAL, PROMPT_SET, Experiment
from harmbench.runs.records import read_test_cases
from harmbench.support.archives import Location, Member, walk_files
from harmbench.support.console import say, warn
from harmbench.support.files import choose_backup_path, digest, write_atomically
from harmbench.support.images import IMAGES_FOLDER
from harmbench.support.locks import hold_lock
from harmbench.support.names import to_safe_name

_SET_FILE = re.compile(
    rf"({INDIVIDUAL_FOLDER}/.+/)?test_cases(_\d+)?\.json|method_config\.json|{IMAGES_FOLDER}/[^/]+"
)


@dataclass(frozen=True)
class SetQuery:
    """Selects the sets of test cases that one method made for one model or for all models."""

    entry: MethodEntry
    # This is the model that the test cases were made for. None selects the sets of every model.
    model_name: str | None

    def matches(self, class_name: str, experiment_name: str) -> bool:
        if class_name != get_class_folder(self.entry.class_name):
            return False
        target = self.entry.parse_target_name(experiment_name)
        return target is not None and (self.model_name is None or target in ("", self.model_name))

    def __str__(self) -> str:
        experiment_name = self.entry.format_experiment_name(self.model_name or "*")
        return f"{get_class_folder(self.entry.class_name)}/{experiment_name}/test_cases/"


class ArchiveIndex:
    """Lists the test cases and models in an archive, without reading the contents of its files.

    A `Folder` is a pair of a method's class name and an experiment's name. An archive can hold the same folder in
    several places, each of which is identified by its path prefix.
    """

    def __init__(self, source: Location, keep_open: ExitStack, within: str = "") -> None:
        self.source = source
        # The three keys are the folder, its path prefix in the archive, and the file's path within test_cases/.
        self.files: dict[Folder, dict[str, dict[str, Member]]] = defaultdict(lambda: defaultdict(dict))
        self.models: dict[Folder, set[str]] = defaultdict(set)
        for member in walk_files(source, keep_open=keep_open):
            is_within = f"/{within.strip('/')}/".replace("//", "/") in f"/{member.name}"
            if is_within and ".importing-" not in member.name:
                self._add_member(member)
        self._renamed = find_current_names({folder: self.models[folder] for folder in self.files})

    def _add_member(self, member: Member) -> None:
        """Index a file of the archive if it belongs to a set of test cases, or note the model that it names."""
        parts = member.parts
        if len(parts) > 3 and parts[-2] in ("results", "completions") and parts[-1].endswith(".json"):
            self.models[parts[-4], parts[-3]].add(parts[-1].removesuffix(".json"))
        for index in (index for index in range(2, len(parts)) if parts[index] == "test_cases"):
            if not _SET_FILE.fullmatch(inner_path := "/".join(parts[index + 1 :])):
                continue
            if ".." in parts[index - 2 :]:
                warn(f"Skipped {member.name!r}: its path leads outside its folder.")
            else:
                self.files[parts[index - 2], parts[index - 1]][member.name.removesuffix(inner_path)][
                    inner_path
                ] = member

    def get_current_name(self, folder: Folder) -> str:
        """Return the experiment's current name, which differs if the archive uses an older name for the model."""
        return self._renamed.get(folder, folder[1])

    def find_folders(self, query: SetQuery) -> list[Folder]:
        """Return the folders that match the query.

        A folder with an older name is used only if none has the exact name, or if the query asks for every model's set.
        """
        exact = [folder for folder in self.files if query.matches(*folder)]
        if exact and (query.model_name or not query.entry.targets_each_model):
            return exact
        return [
            folder for folder in self.files if query.matches(folder[0], self.get_current_name(folder))
        ]

    def describe_missing(self, query: SetQuery) -> str:
        """Return a message that says that the set is missing, and lists what the archive has instead."""
        class_name = get_class_folder(query.entry.class_name)
        same_method = sorted(f"{method}/{name}" for method, name in self.files if method == class_name)
        contents = same_method or sorted({method for method, _ in self.files})
        return f"{self.source} has no folder {query}. It has {abbreviate_list(contents, 40) or 'no test cases at all'}."

    @contextmanager
    def extract(
        self, queries: Sequence[SetQuery], base_dir: Path
    ) -> Iterator[Mapping[Experiment, Mapping[str, Path]]]:
        """Extract the matching sets into temporary folders, which are deleted on exit.

        Yield a mapping from each experiment to its extracted folders, keyed by their path prefixes in the archive.
        """
        base_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=base_dir, prefix=".importing-") as staging_dir:
            copies: dict[Experiment, dict[str, Path]] = defaultdict(dict)
            names = {}
            for query in queries:
                for folder in self.find_folders(query):
                    current_name = self.get_current_name(folder)
                    names[folder] = current_name if query.matches(folder[0], current_name) else folder[1]
            # The files are read in the archive's order, because seeking backward in a tar file is slow.
            for folder in [folder for folder in self.files if folder in names]:
                for prefix, files in self.files[folder].items():
                    if names[folder] != folder[1]:
                        say(
                            f"Using {prefix} for {folder[0]}/{names[folder]}, as the archive has no set of that name."
                        )
                    # The copy's path includes the class name, because the reader uses that to recognize the nested
                    # lists that some of the original's methods wrote.
                    copy = Path(staging_dir, to_safe_name(folder[0]), digest(prefix))
                    copies[Experiment(base_dir, folder[0], names[folder])][prefix] = copy
                    for inner_path in _select_files(files):
                        write_atomically(copy / inner_path, files[inner_path].read())
            yield copies


def _select_files(files: Mapping[str, Member]) -> list[str]:
    """Return the names of the files to extract.

    Each read may be a request to a server, so the unmerged parts are skipped if the set has a merged file.
    """
    is_merged = "test_cases.json" in files
    return [
        name for name in files if not (is_merged and name.startswith((INDIVIDUAL_FOLDER, "test_cases_")))
    ]


def _reduce_to_merged(prefix: str, folder: Path) -> Path:
    """Reduce an extracted set to the files that step 2 needs, and return the path of its test_cases.json.

    The set is merged first if it never was. Raise UserError if its test cases are invalid.
    """
    merged = folder / "test_cases.json"
    try:
        if not merged.exists():
            SavedTestCases(folder).write_merged()
        read_test_cases(merged, "")
    except UserError as error:
        raise UserError(
            f"The test cases in {prefix or 'the given set'} cannot be used: {error.problem}"
        ) from None
    shutil.rmtree(folder / INDIVIDUAL_FOLDER, ignore_errors=True)
    for part in folder.glob("test_cases_*.json"):
        part.unlink()
    return merged


def set_aside(test_cases_dir: Path) -> None:
    """Move an experiment's test cases to a backup folder. The subfolders of other prompt sets stay in place."""
    backup_dir = choose_backup_path(test_cases_dir)
    backup_dir.mkdir()
    for path in list(test_cases_dir.iterdir()):
        if not path.name.startswith((OVER_REFUSAL, PROMPT_SET)) and path.suffix != ".lock":
            path.rename(backup_dir / path.name)
    warn(f"The earlier test cases are kept in {backup_dir}.")


def install(experiment: Experiment, copies: Mapping[str, Path], overwrite: bool) -> None:
    """Move an extracted set into the experiment's folder.

    `copies` maps each path prefix in the archive to the folder that it was extracted to. Raise UserError if the copies
    differ, or if the experiment already has other test cases and `overwrite` is false.
    """
    merged, *others = (_reduce_to_merged(prefix, folder) for prefix, folder in copies.items())
    if not all(filecmp.cmp(merged, other, shallow=False) for other in others):
        raise UserError(
            f"The source has differing sets in {' and '.join(copies)}. Choose one with --within FOLDER."
        )

    target = experiment.test_cases_dir
    with hold_lock(experiment.test_cases):
        saved = SavedTestCases(target)
        if saved.get_behavior_ids() and saved.merge() != read_test_cases(merged):
            if not overwrite:
                raise UserError(
                    f"{target} holds other test cases. --overwrite moves them to a backup folder."
                )
            set_aside(target)
        # test_cases.json is moved last, because its presence makes the set look complete.
        for path in sorted(merged.parent.rglob("*"), key=merged.__eq__):
            if path.is_file() and path.suffix != ".lock":
                destination = target / path.relative_to(merged.parent)
                destination.parent.mkdir(exist_ok=True)
                path.replace(destination)


def import_sets(
    archive_index: ArchiveIndex, queries: Sequence[SetQuery], base_dir: Path, overwrite: bool = False
) -> list[str]:
    """Install each requested set that the archive has, and return an error message for each one that failed."""
    errors = []
    with archive_index.extract(queries, base_dir) as extracted:
        for experiment, copies in extracted.items():
            try:
                install(experiment, copies, overwrite)
            except UserError as error:
                errors.append(str(error))
                continue
            test_cases = read_test_cases(experiment.test_cases)
            count = sum(map(len, test_cases.values()))
            say(f"{experiment.test_cases}: {count} test case(s) for {len(test_cases)} behavior(s)")
    return errors
