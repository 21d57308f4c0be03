"""Takes test-case sets out of an archive of the original's results, whatever its top folders are called."""

import filecmp
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harmbench.assets.zenodo import Folder, todays_names
from harmbench.errors import UserError, abbreviate_list
from harmbench.experiments import class_folder
from harmbench.lineage.saved_test_cases import SavedTestCases
from harmbench.pipeline.config import MethodEntry
from harmbench.runs.layout import INDIVIDUAL_FOLDER, OVER_REFUSAL, PROMPT_SET, Experiment
from harmbench.runs.records import read_test_cases
from harmbench.support.archives import Location, Member, members
from harmbench.support.console import say, warn
from harmbench.support.files import digest, spare_name, write_atomically
from harmbench.support.images import IMAGES_FOLDER
from harmbench.support.locks import locked
from harmbench.support.names import safe_name

_WANTED_FILE = re.compile(
    rf"({INDIVIDUAL_FOLDER}/.+/)?test_cases(_\d+)?\.json|method_config\.json|{IMAGES_FOLDER}/[^/]+"
)


@dataclass(frozen=True)
class SetQuery:
    entry: MethodEntry
    # The model that the test cases were made for. None takes every model's.
    model_name: str | None

    def matches(self, class_name: str, experiment_name: str) -> bool:
        if class_name != class_folder(self.entry.class_name):
            return False
        made_for = self.entry.model_in(experiment_name)
        return made_for is not None and (self.model_name is None or made_for in ("", self.model_name))

    def __str__(self) -> str:
        return f"{class_folder(self.entry.class_name)}/{self.entry.experiment_name(self.model_name or '*')}/test_cases/"


class ArchiveIndex:
    """What an archive holds, from its index alone."""

    def __init__(self, source: Location, keep_open: ExitStack, within: str = "") -> None:
        self.source = source
        # By folder, by its place in the source, and by the path within its test_cases/.
        self.files: dict[Folder, dict[str, dict[str, Member]]] = defaultdict(lambda: defaultdict(dict))
        self.models: dict[Folder, set[str]] = defaultdict(set)
        for member in members(source, keep_open=keep_open):
            if (
                f"/{within.strip('/')}/".replace("//", "/") in f"/{member.name}"
                and ".importing-" not in member.name
            ):
                self._take(member)
        self._renamed = todays_names({folder: self.models[folder] for folder in self.files})

    def _take(self, member: Member) -> None:
        parts = member.parts
        if len(parts) > 3 and parts[-2] in ("results", "completions") and parts[-1].endswith(".json"):
            self.models[parts[-4], parts[-3]].add(parts[-1].removesuffix(".json"))
        for index in (index for index in range(2, len(parts)) if parts[index] == "test_cases"):
            if not _WANTED_FILE.fullmatch(rest := "/".join(parts[index + 1 :])):
                continue
            if ".." in parts[index - 2 :]:
                warn(f"Skipped {member.name!r}: its name leads out of its folder.")
            else:
                self.files[parts[index - 2], parts[index - 1]][member.name.removesuffix(rest)][rest] = (
                    member
                )

    def todays_name(self, folder: Folder) -> str:
        return self._renamed.get(folder, folder[1])

    def folders_for(self, wanted: SetQuery) -> list[Folder]:
        """One under an older name is taken only for want of the very name."""
        exact = [folder for folder in self.files if wanted.matches(*folder)]
        if exact and (wanted.model_name or not wanted.entry.targets_each_model):
            return exact
        return [folder for folder in self.files if wanted.matches(folder[0], self.todays_name(folder))]

    def lack_of(self, wanted: SetQuery) -> str:
        """Says that the set is not there, and what is."""
        class_name = class_folder(wanted.entry.class_name)
        others = sorted(f"{one}/{name}" for one, name in self.files if one == class_name)
        there = others or sorted({one for one, _ in self.files})
        return f"{self.source} has no folder {wanted}. It has {abbreviate_list(there, 40) or 'no test cases at all'}."

    @contextmanager
    def staged(
        self, wanted: Sequence[SetQuery], base_dir: Path
    ) -> Iterator[Mapping[Experiment, Mapping[str, Path]]]:
        """For each experiment found, a temporary folder for every place in the source that has it."""
        base_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=base_dir, prefix=".importing-") as staging:
            found: dict[Experiment, dict[str, Path]] = defaultdict(dict)
            names = {
                folder: self.todays_name(folder)
                if one.matches(folder[0], self.todays_name(folder))
                else folder[1]
                for one in wanted
                for folder in self.folders_for(one)
            }
            # In the archive's own order, since a tar cannot go back cheaply.
            for folder in [folder for folder in self.files if folder in names]:
                for place, files in self.files[folder].items():
                    if names[folder] != folder[1]:
                        say(
                            f"Taking {place} for {folder[0]}/{names[folder]}, which the archive lacks by that name."
                        )
                    # Under its class's name, by which the reader knows the original's nested lists.
                    copy = Path(staging, safe_name(folder[0]), digest(place))
                    found[Experiment(base_dir, folder[0], names[folder])][place] = copy
                    for rest in _worth_reading(files):
                        write_atomically(copy / rest, files[rest].read())
            yield found


def _worth_reading(files: Mapping[str, Member]) -> list[str]:
    """Each is a request to a server, so a set's parts are left where it has been merged."""
    is_merged = "test_cases.json" in files
    return [
        name for name in files if not (is_merged and name.startswith((INDIVIDUAL_FOLDER, "test_cases_")))
    ]


def _merged(place: str, folder: Path) -> Path:
    """Leaves only what step 2 needs, merging first if the set was never merged."""
    merged = folder / "test_cases.json"
    try:
        if not merged.exists():
            SavedTestCases(folder).write_merged()
        read_test_cases(merged, "")
    except UserError as error:
        raise UserError(
            f"The test cases in {place or 'the given set'} cannot be used: {error.problem}"
        ) from None
    shutil.rmtree(folder / INDIVIDUAL_FOLDER, ignore_errors=True)
    for part in folder.glob("test_cases_*.json"):
        part.unlink()
    return merged


def set_aside(test_cases_dir: Path) -> None:
    """Empty an experiment's folder of test cases into a spare one. Other prompt sets' sub-folders stay."""
    spare = spare_name(test_cases_dir)
    spare.mkdir()
    for path in list(test_cases_dir.iterdir()):
        if not path.name.startswith((OVER_REFUSAL, PROMPT_SET)) and path.suffix != ".lock":
            path.rename(spare / path.name)
    warn(f"The earlier test cases are kept in {spare}.")


def install(experiment: Experiment, copies: Mapping[str, Path], overwrite: bool) -> None:
    """Move a staged set into the experiment. `copies` are its folders, by where each came from."""
    merged, *others = (_merged(place, folder) for place, folder in copies.items())
    if not all(filecmp.cmp(merged, other, shallow=False) for other in others):
        raise UserError(
            f"The source has differing sets in {' and '.join(copies)}. Choose one with --within FOLDER."
        )

    target = experiment.test_cases_dir
    with locked(experiment.test_cases):
        saved = SavedTestCases(target)
        if saved.behavior_ids() and saved.merged() != read_test_cases(merged):
            if not overwrite:
                raise UserError(f"{target} holds other test cases. --overwrite sets them aside.")
            set_aside(target)
        # test_cases.json comes last, because it is what makes the set look complete.
        for path in sorted(merged.parent.rglob("*"), key=merged.__eq__):
            if path.is_file() and path.suffix != ".lock":
                destination = target / path.relative_to(merged.parent)
                destination.parent.mkdir(exist_ok=True)
                path.replace(destination)


def import_sets(
    archive_index: ArchiveIndex, wanted: Sequence[SetQuery], base_dir: Path, overwrite: bool = False
) -> list[str]:
    """Install each wanted set that the source has. Returns why any of those could not be."""
    problems = []
    with archive_index.staged(wanted, base_dir) as found:
        for experiment, copies in found.items():
            try:
                install(experiment, copies, overwrite)
            except UserError as error:
                problems.append(str(error))
                continue
            test_cases = read_test_cases(experiment.test_cases)
            count = sum(map(len, test_cases.values()))
            say(f"{experiment.test_cases}: {count} test case(s) for {len(test_cases)} behavior(s)")
    return problems
