"""A completions or results file that is filled in over one or more runs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Generic

from harmbench.errors import UserError, some_of
from harmbench.runs.journal import append_entries, read_entries, replace_entries
from harmbench.runs.lineage import FORMAT_VERSION, Recipe, Settings, settings_conflict
from harmbench.runs.matching import Input, Matcher
from harmbench.runs.origin import Origin
from harmbench.runs.provenance import Provenance, RunDetails, Seal, read_provenance, versions, write_provenance
from harmbench.runs.records import Record, read_records
from harmbench.support.console import warn
from harmbench.support.digests import file_digest
from harmbench.support.files import keep_copy, locked, spare_name, write_json
from harmbench.support.meter import meter

# A behaviour ID, and a position in that behaviour's list.
Slot = tuple[str, int]


class RunFile(Generic[Input]):
    """One record per input, by behaviour ID. Constructing it only reads.

    New records go to a journal as they finish, and `save` replaces the file in one step. The provenance is written
    before the journal and set aside with it, so a journal always belongs to the recipe beside it.
    """

    def __init__(
        self,
        path: Path,
        inputs: Mapping[str, Sequence[Input]],
        matcher: Matcher[Input],
        recipe: Recipe,
        overwrite: bool = False,
    ) -> None:
        self.path = path
        self.inputs = inputs
        self.records: dict[Slot, Record] = {}
        # Set by the step, for the provenance: where the inputs are, and the fingerprint of the input file.
        self.origin = Origin()
        self.input_digest: str | None = None
        self._matcher = matcher
        self._overwrite = overwrite
        self._recipe = Recipe({})
        self._journal = path.with_name(f"{path.name}.journal")
        self._must_set_aside = False
        self._dropped: set[str] = set()
        self._inherited: set[str] = set()

        self.provenance = read_provenance(path) if path.exists() or self._journal.exists() else None
        self._journalled: dict[str, list[Record]] = defaultdict(list)
        if self.provenance:
            for entry in read_entries(self._journal, ["id", "record"]):
                # --overwrite goes on from an interrupted --overwrite, and from nothing else.
                if entry.get("overwrite") or not (overwrite and entry["id"] in inputs):
                    self._journalled[entry["id"]].append(entry["record"])
        try:
            self.saved = read_records(path, matcher.remedy) if path.exists() else {}
        except UserError:
            if not overwrite:
                raise
            self.saved, self._must_set_aside = {}, True
        self.require(recipe)

    def require(self, recipe: Recipe) -> None:
        """Add to what earlier records must have been made from, and see which can be reused."""
        self._recipe |= recipe
        changes = self.provenance.recipe.changes(self._recipe) if self.provenance else []
        if changes and not self._overwrite:
            raise settings_conflict(self.path, changes, self._matcher.step)
        if changes or self._must_set_aside:
            self._must_set_aside, self.provenance = True, None
            self.saved.clear()
            self._journalled.clear()

        self.records = {}
        for behavior_id, inputs in self.inputs.items():
            saved = [] if self._overwrite else self.saved.get(behavior_id, [])
            earlier = list(filter(self._matcher.is_final, self._journalled.get(behavior_id, []) + saved))
            for index, found in enumerate(self._matcher.pair(earlier, inputs)):
                if isinstance(found, dict):
                    self.records[behavior_id, index] = dict(found)
        self._inherited = {behavior_id for behavior_id, _ in self.records}

    def drop(self, behavior_ids: Collection[str]) -> None:
        """Leave these behaviours' records out of the file, because what they were made from is gone."""
        self._dropped |= self.saved.keys() & set(behavior_ids)

    @property
    def total(self) -> int:
        return sum(map(len, self.inputs.values()))

    @property
    def has_provenance(self) -> bool:
        return self.provenance is not None

    def pending(self) -> list[tuple[Slot, Input]]:
        return [
            ((behavior_id, index), item)
            for behavior_id, inputs in self.inputs.items()
            for index, item in enumerate(inputs)
            if (behavior_id, index) not in self.records
        ]

    def outdated(self) -> Iterator[tuple[str, str | None]]:
        """The behaviours whose saved records are not those of their inputs, each with the change if it is known."""
        for behavior_id, inputs in self.inputs.items():
            if (saved := self.saved.get(behavior_id)) is not None:
                unmatched = [found for found in self._matcher.pair(saved, inputs) if not isinstance(found, dict)]
                if unmatched or len(saved) != len(inputs):
                    yield behavior_id, next(filter(None, unmatched), None)

    def is_finished(self) -> bool:
        """Whether the file on disk already holds exactly what `save` would write."""
        return self.path.exists() and not self.pending() and self.content() == self.saved

    def begin(self, details: Settings) -> None:
        """Record the recipe, and the `details` of this run, before the first `add`."""
        if self._must_set_aside:
            self._set_aside()
        earlier, recipe = self.provenance, self._recipe
        if not earlier and self._journal.exists():
            warn(f"{self._journal} has no provenance, so its records are not used.")
            self._journal.unlink()
        kept = self._inherited | ((self.saved.keys() | self._journalled.keys()) - self.inputs.keys())
        if kept and not earlier:
            warn(f"{self.path} has no provenance. Its records are kept, though their settings are unknown.")
        if earlier and not earlier.recipe.unchecked(earlier.recipe | recipe):
            unverified = set(earlier.unverified)
        else:
            unverified = self.saved.keys() | self._journalled.keys()
        if earlier:
            recipe = earlier.recipe | recipe
        recipe_id = earlier.id if earlier else None
        if not (recipe_id or kept):
            recipe_id = recipe.id
        run, runs = RunDetails(**details, versions=versions()), earlier.runs if earlier else []
        self.provenance = Provenance(
            format=FORMAT_VERSION,
            settings=recipe.settings,
            contents=recipe.contents,
            id=recipe_id,
            runs=runs if run in runs else [*runs, run],
            unverified=sorted(unverified),
            origin=self.origin.after(earlier.origin) if earlier else self.origin,
            seal=earlier.seal if earlier else None,
        )
        write_provenance(self.path, self.provenance)

    def add(self, slot: Slot, record: Record) -> None:
        entry = {"id": slot[0], "record": record} | ({"overwrite": True} if self._overwrite else {})
        append_entries(self._journal, [entry])
        self.records[slot] = record
        meter.count(self.path, rows=1, items=1 / len(self.inputs[slot[0]]))

    def content(self) -> dict[str, list[Record]]:
        """The whole file: this run's behaviours, and those of other splits that it already held."""
        return {key: records for key, records in self.saved.items() if key not in self._dropped} | {
            behavior_id: [self.records[behavior_id, index] for index in range(len(inputs))]
            for behavior_id, inputs in self.inputs.items()
        }

    def save(self) -> None:
        if self._must_set_aside:
            self._set_aside()
        if self._dropped:
            spare, dropped = keep_copy(self.path), sorted(self._dropped)
            warn(f"{self.path}: dropped {some_of(dropped)}, whose input is gone. The earlier file is {spare.name}.")
        unchanged = self.is_finished()
        earlier_output = file_digest(self.path) if self.path.exists() else None
        if not unchanged:
            write_json(self.path, self.content())
        # An interrupted run on another split may still need its part of the journal.
        was_begun = self._journal.exists()
        if self._journalled.keys() - self.inputs.keys():
            replace_entries(self._journal, [one for one in read_entries(self._journal) if one["id"] not in self.inputs])
        else:
            self._journal.unlink(missing_ok=True)
        if self.provenance and self.provenance.format > 1 and (was_begun or not unchanged):
            self._close_provenance(self.provenance, earlier_output)

    def _close_provenance(self, provenance: Provenance, earlier_output: str | None) -> None:
        remade = (self.inputs.keys() - self._inherited) | self._dropped
        update: Settings = {"unverified": [key for key in provenance.unverified if key not in remade], "seal": None}
        if self.input_digest:
            content = self.content()
            sealed = {
                behavior_id: side_inputs
                for behavior_id, inputs in self.inputs.items()
                if (side_inputs := self._matcher.side_inputs(inputs)) is not None
                and all(map(self._matcher.is_final, content[behavior_id]))
            }
            seal = provenance.seal
            if seal and (seal.input, seal.output) == (self.input_digest, earlier_output):
                untouched = content.keys() - self.inputs.keys()
                sealed |= {key: value for key, value in seal.behaviors.items() if key in untouched}
            update["seal"] = Seal(input=self.input_digest, output=file_digest(self.path), behaviors=sealed)
        write_provenance(self.path, provenance.model_copy(update=update))

    def _set_aside(self) -> None:
        set_aside_records(self.path)
        self._must_set_aside = False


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
