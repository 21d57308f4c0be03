"""A completions or results file that is filled in over one or more runs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Generic

from harmbench.errors import UserError, abbreviate_list
from harmbench.lineage.entries import Checksums, RunDetails, RunProvenance, versions
from harmbench.lineage.freshness import settings_conflict
from harmbench.lineage.input_locations import InputLocations
from harmbench.lineage.manifest import Manifest, manifest_path
from harmbench.lineage.matching import Input, Matcher
from harmbench.lineage.recipe import REPORTED_MODEL, SERVED_WEIGHTS, Recipe
from harmbench.runs.journal import append_entries, read_entries, replace_entries
from harmbench.runs.records import read_records
from harmbench.support.console import warn
from harmbench.support.digests import file_digest
from harmbench.support.files import JsonObject, digest, keep_copy, spare_name, write_json
from harmbench.support.locks import locked
from harmbench.support.meter import meter

# A behavior ID, and a position in that behavior's list.
Slot = tuple[str, int]


EDITED = "edited"


def _fingerprint(records: list[JsonObject]) -> str:
    """Of what a person might change by hand."""
    keys = ("test_case", "generation", "status", "label", "score")
    turns = [_fingerprint(record["turns"]) for record in records if "turns" in record]
    return digest([*([record.get(key) for key in keys] for record in records), *turns])


def edited_in(
    saved: Mapping[str, list[JsonObject]], manifest: Manifest, behavior_ids: Iterable[str]
) -> set[str]:
    """Those of these behaviors whose saved records are none that a step has written."""
    known = [key for key in behavior_ids if key in saved and key in manifest.written]
    return {key for key in known if _fingerprint(saved[key]) not in manifest.written[key]}


class RecordFile(Generic[Input]):
    """One record per input, by behavior ID. Constructing it only reads.

    New records go to a journal as they finish, and `save` replaces the file in one step.
    A journal always belongs to the manifest beside it, which is written first and set aside with it.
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
        # For a file that will be written: where its inputs are, and its input file's fingerprint before it was read.
        self.origin = InputLocations()
        self.source_digest: str | None = None
        self.records: dict[Slot, JsonObject] = {}
        # For slots with no record: the latest one that failed or was cut short.
        self.unfinished: dict[Slot, JsonObject] = {}
        self._matcher = matcher
        self._overwrite = overwrite
        self._recipe = Recipe({})
        self._journal = path.with_name(f"{path.name}.journal")
        self._must_set_aside = False
        self._has_added = False
        self._dropped: set[str] = set()
        self._inherited: set[str] = set()

        is_begun = path.exists() or self._journal.exists()
        self.manifest = Manifest.of_records(path) if is_begun else Manifest(manifest_path(path))
        # An --overwrite that was interrupted goes on, with the flag or without.
        self._redoing = inputs.keys() & (inputs if overwrite else self.manifest.redoing)
        self._journalled: dict[str, list[JsonObject]] = defaultdict(list)
        if self.manifest.provenance:
            for entry in read_entries(self._journal, ["id", "record"]):
                if entry.get("overwrite") or entry["id"] not in self._redoing:
                    self._journalled[entry["id"]].append(entry["record"])
        try:
            self.saved = read_records(path, matcher.remedy) if path.exists() else {}
        except UserError:
            if not overwrite:
                raise
            self.saved, self._must_set_aside = {}, True
        self.inputs = {
            key: matcher.expanded(items, [] if key in self._redoing else self.saved.get(key, []))
            for key, items in inputs.items()
        }
        self.edited = edited_in(self.saved, self.manifest, inputs)
        self.require(recipe)

    def require(self, recipe: Recipe) -> None:
        """Add to what earlier records must have been made from, and see which can be reused."""
        self._recipe |= recipe
        provenance = self.manifest.provenance
        changes = provenance.recipe.changes(self._recipe) if provenance else []
        changes = changes or self._matcher.conflicts(
            chain(*self.saved.values(), *self._journalled.values())
        )
        if changes and not self._overwrite:
            raise settings_conflict(self.path, changes, self._matcher.step)
        if changes or self._must_set_aside:
            self._must_set_aside = True
            self.manifest = Manifest(self.manifest.path)
            self.saved.clear()
            self.edited.clear()
            self._journalled.clear()

        self.records, self.unfinished = {}, {}
        not_kept, is_final = self._redoing | self._voided, self._matcher.is_final
        for behavior_id in self.inputs:
            saved = [] if behavior_id in not_kept else self.saved.get(behavior_id, [])
            journalled = self._journalled.get(behavior_id, [])
            self.records |= self._paired(behavior_id, list(filter(is_final, journalled + saved)))
            if failed := [record for record in reversed(saved + journalled) if not is_final(record)]:
                self.unfinished |= self._paired(behavior_id, failed)
        self._inherited = {behavior_id for behavior_id, _ in self.records}

    def _paired(self, behavior_id: str, records: list[JsonObject]) -> dict[Slot, JsonObject]:
        matches = enumerate(self._matcher.pair(records, self.inputs[behavior_id]))
        return {
            (behavior_id, index): dict(match.record)
            for index, match in matches
            if match.record is not None
        }

    @property
    def _voided(self) -> set[str]:
        """The behaviors whose saved records no longer count, since someone has edited them."""
        return set() if self._matcher.keeps_edits else self.edited

    def drop(self, behavior_ids: Collection[str]) -> None:
        """Leave these behaviors' records out of the file, because what they were made from is gone."""
        self._dropped |= self.saved.keys() & set(behavior_ids)

    @property
    def total(self) -> int:
        return sum(map(len, self.inputs.values()))

    def pending(self) -> list[tuple[Slot, Input]]:
        return [
            ((behavior_id, index), item)
            for behavior_id, inputs in self.inputs.items()
            for index, item in enumerate(inputs)
            if (behavior_id, index) not in self.records
        ]

    def outdated(self) -> Iterator[tuple[str, str | None]]:
        """The behaviors whose saved records are not those of their inputs, each with the change if it is known."""
        for behavior_id, inputs in self.inputs.items():
            if behavior_id in self._voided:
                yield behavior_id, EDITED
            elif (saved := self.saved.get(behavior_id)) is not None:
                unmatched = [
                    match.change for match in self._matcher.pair(saved, inputs) if match.record is None
                ]
                if unmatched or len(saved) != len(inputs):
                    yield behavior_id, next(filter(None, unmatched), None)

    def is_finished(self) -> bool:
        """Whether the file on disk already holds exactly what `save` would write."""
        if self.pending() or self._redoing & self.manifest.redoing:
            return False
        return self.path.exists() and self.content() == self.saved

    @property
    def can_confirm_its_server(self) -> bool:
        """Whether the server has moved, and had said which weights it runs. It can then be asked again."""
        return self.manifest.has_moved(self._recipe) and SERVED_WEIGHTS in self.manifest.settings

    def _is_told_apart_by(self, reported: JsonObject) -> bool:
        """Whether this says more of the model than the name that it was asked by, and earlier runs noted the same."""
        recorded = self.manifest.settings
        asked_for = (recorded.get("model") or recorded.get("judge") or {}).get("model_name_or_path")
        is_named = REPORTED_MODEL in recorded and reported.get(REPORTED_MODEL, asked_for) != asked_for
        return is_named or (SERVED_WEIGHTS in reported and SERVED_WEIGHTS in recorded)

    def begin(self, details: JsonObject, reported: JsonObject) -> None:
        """Record the recipe, the `details` of this run and what its server `reported`, before the first `add`."""
        if self.manifest.provenance and self.manifest.provenance.recipe.changes(Recipe(reported)):
            if self._has_added:
                changes = "; ".join(self.manifest.provenance.recipe.changes(Recipe(reported)))
                raise UserError(
                    f"The server changed its model during this run: {changes}.",
                    "For a router, which does so by design, give the entry `reported_model_may_vary: true`.",
                )
            self.require(Recipe(reported))
        self._recipe |= Recipe(reported)
        if self._must_set_aside:
            self._set_aside()
        manifest, earlier = self.manifest, self.manifest.provenance
        if not earlier and self._journal.exists():
            warn(f"{self._journal} has no provenance, so its records are not used.")
            self._journal.unlink()
        present = self.saved.keys() | self._journalled.keys()
        kept = self._inherited | (present - self.inputs.keys())
        if kept and not earlier:
            warn(
                f"{self.path} has no provenance. Its records are kept, though their settings are unknown."
            )

        recipe, origin, unverified = self._recipe, self.origin, present
        if earlier:
            recipe, origin = earlier.recipe | recipe, origin.after(earlier.origin)
            is_same_server = not manifest.has_moved(recipe) or self._is_told_apart_by(reported)
            if is_same_server and not earlier.recipe.unchecked(recipe):
                unverified = manifest.unverified
        manifest.begin_run(
            RunProvenance(recipe, origin=origin),
            RunDetails(**details, versions=versions()),
            recipe_id=manifest.recipe_id or (None if kept else recipe.id),
            unverified=unverified,
        )

    def add(self, slot: Slot, record: JsonObject) -> None:
        self._journal_record(slot, record)
        self.records[slot] = record
        self._has_added |= self._matcher.is_final(record)
        meter.count(self.path, rows=1, items=1 / len(self.inputs[slot[0]]))

    def add_unfinished(self, slot: Slot, record: JsonObject) -> None:
        """Keep the first part of a record, so that a rerun can go on from it."""
        self._journal_record(slot, record)
        self.unfinished[slot] = record
        self._has_added = True

    def _journal_record(self, slot: Slot, record: JsonObject) -> None:
        is_redone = slot[0] in self._redoing
        # Only now, so that an --overwrite which fails before its first record changes nothing.
        if is_redone and slot[0] in self.saved and slot[0] not in self.manifest.redoing:
            self.manifest.note_redoing(self._redoing & self.saved.keys())
        entry = {"id": slot[0], "record": record} | ({"overwrite": True} if is_redone else {})
        append_entries(self._journal, [entry])

    def content(self) -> dict[str, list[JsonObject]]:
        """The whole file: this run's behaviors, and those of other splits that it already held."""
        return {key: records for key, records in self.saved.items() if key not in self._dropped} | {
            behavior_id: [self.records[behavior_id, index] for index in range(len(inputs))]
            for behavior_id, inputs in self.inputs.items()
        }

    def save(self) -> None:
        if self._must_set_aside:
            self._set_aside()
        if self._dropped:
            spare, dropped = keep_copy(self.path), sorted(self._dropped)
            warn(
                f"{self.path}: dropped {abbreviate_list(dropped)}, whose input is gone. "
                f"The earlier file is {spare.name}."
            )
        elif self._voided:
            warn(
                f"{self.path} had been edited by hand. That version is kept as {keep_copy(self.path).name}."
            )
        content, is_unchanged = self.content(), self.is_finished()
        earlier_output = file_digest(self.path) if self.path.exists() else None
        if not is_unchanged:
            if self.manifest.provenance:
                self.manifest.note_saving({key: _fingerprint(content[key]) for key in self._own_work})
            write_json(self.path, content)
        if self.manifest.provenance and (self._journal.exists() or not is_unchanged):
            remade = (self.inputs.keys() - self._inherited) | self._dropped
            self.manifest.add_seal(
                self._seal(content, earlier_output), self.inputs.keys() | self._dropped, remade
            )
        # An interrupted run on another split may still need its part of the journal.
        if self._journalled.keys() - self.inputs.keys():
            replace_entries(
                self._journal,
                [one for one in read_entries(self._journal) if one["id"] not in self.inputs],
            )
        else:
            self._journal.unlink(missing_ok=True)

    @property
    def _own_work(self) -> list[str]:
        """This run's behaviors, but for those that keep a record which was edited by hand."""
        kept_edits = (self.edited & self._inherited) - self._voided - self._redoing
        return [key for key in self.inputs if key not in kept_edits]

    def _seal(self, content: Mapping[str, list[JsonObject]], earlier_output: str | None) -> Checksums:
        sealed = {
            behavior_id: side_inputs
            for behavior_id in self._own_work
            if (side_inputs := self._matcher.side_inputs(self.inputs[behavior_id])) is not None
            and all(map(self._matcher.is_final, content[behavior_id]))
        }
        earlier = self.manifest.seal
        if (earlier.input, earlier.output) == (self.source_digest, earlier_output):
            untouched = content.keys() - self.inputs.keys()
            sealed |= {key: value for key, value in earlier.behaviors.items() if key in untouched}
        return Checksums(input=self.source_digest, output=file_digest(self.path), behaviors=sealed)

    def _set_aside(self) -> None:
        set_aside_records(self.path)
        self._must_set_aside = False


def set_aside_records(path: Path) -> None:
    """Keep a file, its journal and its provenance under a spare name, so that a new one can be started."""
    spare = spare_name(path)
    if path.exists():
        warn(f"{path} cannot be mixed with this run's records, and is kept as {spare.name}.")
    move_records(path, spare)


def move_records(path: Path, destination: Path) -> None:
    """With their journal and provenance. The provenance goes last, so that no kill leaves records here without it."""
    for suffix in ("", ".journal", ".provenance"):
        if (part := path.with_name(path.name + suffix)).exists():
            part.rename(destination.with_name(destination.name + suffix))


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
