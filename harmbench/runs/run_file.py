"""A completions or results file that is filled in over one or more runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Generic, TypeVar

from harmbench.errors import UserError
from harmbench.runs import provenance
from harmbench.runs.journal import append_entries, read_entries
from harmbench.runs.provenance import Settings
from harmbench.runs.records import Record, read_records
from harmbench.support.console import warn
from harmbench.support.files import locked, spare_name, write_json

Input = TypeVar("Input")
# A behaviour ID, and a position in that behaviour's list.
Slot = tuple[str, int]


class RunFile(Generic[Input]):
    """One record per input, by behaviour ID. Constructing it only reads.

    New records go to a journal as they finish, and `save` replaces the file in one step.
    `answers(record, input)` says whether an earlier record can stand for an input.
    """

    def __init__(
        self,
        path: Path,
        inputs: Mapping[str, Sequence[Input]],
        answers: Callable[[Record, Input], bool],
        settings: Settings,
        *,
        remedy: str,
        overwrite: bool = False,
    ) -> None:
        self.path = path
        self.inputs = inputs
        self._answers = answers
        self._overwrite = overwrite
        self._journal = path.with_name(f"{path.name}.journal")
        self._settings: Settings = {}
        self._outdated = False
        self._saved: dict[str, list[Record]] = {}
        self._journalled: dict[str, list[Record]] = defaultdict(list)
        self.records: dict[Slot, Record] = {}

        self._provenance = provenance.read_provenance(path) if path.exists() or self._journal.exists() else None
        for entry in read_entries(self._journal):
            self._journalled[entry["id"]].append(entry["record"])
        try:
            self._saved = read_records(path, remedy) if path.exists() else {}
        except UserError:
            if not overwrite:
                raise
            self._outdated = True
        self.require(settings)

    def require(self, settings: Settings) -> None:
        """Add to the settings that earlier records must have been made with, and see which can be reused."""
        self._settings |= settings
        changes = provenance.differences(self._provenance["settings"], settings) if self._provenance else []
        if changes and not self._overwrite:
            raise provenance.settings_conflict(self.path, changes)
        if changes or self._outdated:
            self._outdated, self._provenance = True, None
            self._saved.clear()
            self._journalled.clear()

        self.records = {}
        for behavior_id, inputs in self.inputs.items():
            # The journal counts even with --overwrite: it holds what an interrupted attempt has redone.
            earlier = self._journalled.get(behavior_id, []) + (
                [] if self._overwrite else self._saved.get(behavior_id, [])
            )
            for index, item in enumerate(inputs):
                match = next((record for record in earlier if self._answers(record, item)), None)
                if match is not None:
                    earlier.remove(match)
                    self.records[behavior_id, index] = dict(match)

    @property
    def total(self) -> int:
        return sum(map(len, self.inputs.values()))

    @property
    def has_provenance(self) -> bool:
        return self._provenance is not None

    def pending(self) -> list[tuple[Slot, Input]]:
        return [
            ((behavior_id, index), item)
            for behavior_id, inputs in self.inputs.items()
            for index, item in enumerate(inputs)
            if (behavior_id, index) not in self.records
        ]

    def is_finished(self) -> bool:
        """Whether the file on disk already holds exactly what `save` would write."""
        return self.path.exists() and not self.pending() and self.content() == self._saved

    def begin(self, details: Settings) -> None:
        """Record the settings, and the `details` of this run, before the first `add`."""
        if self._outdated:
            self._set_aside()
        runs = self._provenance["runs"] if self._provenance else []
        if self._saved and not self._provenance and (self.records or self._saved.keys() - self.inputs.keys()):
            warn(f"{self.path} has no provenance. Its records are kept, though their settings are unknown.")
            runs = [{"inherited_without_provenance": sum(map(len, self._saved.values()))}]
        run = details | {"versions": provenance.versions()}
        settings = (self._provenance["settings"] if self._provenance else {}) | self._settings
        provenance.write_provenance(self.path, settings, runs if run in runs else [*runs, run])

    def add(self, slot: Slot, record: Record) -> None:
        append_entries(self._journal, [{"id": slot[0], "record": record}])
        self.records[slot] = record

    def content(self) -> dict[str, list[Record]]:
        """The whole file: this run's behaviours, and those of other splits that it already held."""
        return self._saved | {
            behavior_id: [self.records[behavior_id, index] for index in range(len(inputs))]
            for behavior_id, inputs in self.inputs.items()
        }

    def save(self) -> None:
        if self._outdated:
            self._set_aside()
        if not self.is_finished():
            write_json(self.path, self.content())
        # An interrupted run on another split may still need its part of the journal.
        if self._journalled.keys() <= self.inputs.keys():
            self._journal.unlink(missing_ok=True)

    def _set_aside(self) -> None:
        set_aside_records(self.path)
        self._outdated = False


def set_aside_records(path: Path) -> None:
    """Keep a file, its journal and its provenance under a spare name, so that a new one can be started."""
    spare = spare_name(path)
    if path.exists():
        path.rename(spare)
        warn(f"{path} cannot be mixed with this run's records, and is kept as {spare.name}.")
    for suffix in (".journal", ".provenance"):
        if (sidecar := path.with_name(path.name + suffix)).exists():
            sidecar.rename(spare.with_name(spare.name + suffix))


@contextmanager
def exclusive_outputs(inputs: Sequence[Path], outputs: Sequence[Path]) -> Iterator[None]:
    """Check that each input has an output of its own, and keep other jobs from writing those."""
    if len(inputs) != len(outputs):
        raise UserError(f"There are {len(inputs)} input file(s), but --save_path names {len(outputs)}.")
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path.is_dir():
            raise UserError(f"--save_path {path} is a folder. Name a .json file.")
        if path.resolve() in taken:
            raise UserError(f"--save_path {path} is also an input or another output.")
        taken.add(path.resolve())
    with ExitStack() as stack:
        # One order for every job, so that two jobs cannot wait for each other.
        for path in sorted(outputs, key=Path.resolve):
            stack.enter_context(locked(path, announce=True))
        yield
