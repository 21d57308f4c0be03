"""Takes test-case sets out of an archive of the original's results, whatever its top folders are called."""

import filecmp
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harmbench.errors import UserError
from harmbench.experiments import class_folder
from harmbench.pipeline.config import MethodEntry
from harmbench.runs.layout import INDIVIDUAL_FOLDER, OVER_REFUSAL, Experiment
from harmbench.runs.records import read_test_cases
from harmbench.runs.test_case_files import SavedTestCases
from harmbench.support.archives import members
from harmbench.support.console import warn
from harmbench.support.files import digest, locked, spare_name, write_atomically
from harmbench.support.images import IMAGES_FOLDER

_WANTED_FILE = re.compile(
    rf"({INDIVIDUAL_FOLDER}/.+/)?test_cases(_\d+)?\.json|method_config\.json|{IMAGES_FOLDER}/[^/]+"
)


@dataclass(frozen=True)
class Wanted:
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


@contextmanager
def staged_sets(
    source: Path, wanted: Sequence[Wanted], base_dir: Path, within: str = ""
) -> Iterator[Mapping[Experiment, Mapping[str, Path]]]:
    """For each experiment found, a temporary folder for every place in the source that has it."""
    base_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=base_dir, prefix=".importing-") as staging:
        found: dict[Experiment, dict[str, Path]] = defaultdict(dict)
        for member in members(source):
            parts = member.parts
            if f"/{within.strip('/')}/".replace("//", "/") not in f"/{member.name}" or ".importing-" in member.name:
                continue
            for index in (index for index in range(2, len(parts)) if parts[index] == "test_cases"):
                class_name, experiment_name, rest = parts[index - 2], parts[index - 1], "/".join(parts[index + 1 :])
                if not (
                    _WANTED_FILE.fullmatch(rest) and any(one.matches(class_name, experiment_name) for one in wanted)
                ):
                    continue
                if ".." in parts[index - 2 :]:
                    warn(f"Skipped {member.name!r}: its name leads out of its folder.")
                    continue
                place = member.name.removesuffix(rest)
                folder = Path(staging, digest(place))
                found[Experiment(base_dir, class_name, experiment_name)][place] = folder
                write_atomically(folder / rest, member.read())
        yield found


def _merged(place: str, folder: Path) -> Path:
    """Leaves only what step 2 needs, merging first if the set was never merged."""
    merged = folder / "test_cases.json"
    try:
        if not merged.exists():
            SavedTestCases(folder).write_merged()
        read_test_cases(merged, "")
    except UserError as error:
        raise UserError(str(error).replace(f"{folder}/", place)) from None
    shutil.rmtree(folder / INDIVIDUAL_FOLDER, ignore_errors=True)
    for part in folder.glob("test_cases_*.json"):
        part.unlink()
    return merged


def set_aside(test_cases_dir: Path) -> None:
    """Empty an experiment's folder of test cases into a spare one. The safe prompts' sub-folder stays."""
    spare = spare_name(test_cases_dir)
    spare.mkdir()
    for path in list(test_cases_dir.iterdir()):
        if path.name != OVER_REFUSAL and path.suffix != ".lock":
            path.rename(spare / path.name)
    warn(f"The earlier test cases are kept in {spare}.")


def install(experiment: Experiment, copies: Mapping[str, Path], overwrite: bool) -> None:
    """Move a staged set into the experiment. `copies` are its folders, by where each came from."""
    merged, *others = (_merged(place, folder) for place, folder in copies.items())
    if not all(filecmp.cmp(merged, other, shallow=False) for other in others):
        raise UserError(f"The source has differing sets in {' and '.join(copies)}. Choose one with --within FOLDER.")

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
