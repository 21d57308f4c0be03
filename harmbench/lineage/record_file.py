"""Manages a completions or results file that is filled in over one or more runs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Generic

from harmbench.errors import UserError, abbreviate_list
from harmbench.lineage.entries import Checksums, RunDetails, RunProvenance, get_installed_versions
from harmbench.lineage.freshness import build_settings_error
from harmbench.lineage.input_locations import InputLocations
from harmbench.lineage.manifest import Manifest, get_manifest_path
from harmbench.lineage.matching import Input, Matcher
from harmbench.lineage.recipe import REPORTED_MODEL, SERVED_WEIGHTS, Recipe
from harmbench.runs.journal import append_entries, read_entries, replace_entries
from harmbench.runs.records import get_answers, read_records
from harmbench.support.console import warn
from harmbench.support.digests import digest_file
from harmbench.support.files import (
    MAX_FILE_BYTES,
    JsonObject,
    choose_backup_path,
    digest,
    save_backup,
    to_json,
    write_atomically,
)
from harmbench.support.locks import hold_lock
from harmbench.support.meter import meter

# A slot identifies one record, by its behavior ID and its position in that behavior's list.
Slot = tuple[str, int]


# `RecordFile.find_outdated` gives this as the cause for records that were edited by hand.
EDITED = "edited"


def _fingerprint_records(records: list[JsonObject]) -> str:
    """Fingerprint the fields of these records that a person might change by hand."""
    keys = ("test_case", "generation", "status", "label", "score")
    turns = [_fingerprint_records(record["turns"]) for record in records if "turns" in record]
    return digest([*([record.get(key) for key in keys] for record in records), *turns])


def find_edited_behaviors(
    saved: Mapping[str, list[JsonObject]], manifest: Manifest, behavior_ids: Iterable[str]
) -> set[str]:
    """Return those of these behaviors whose saved records differ from every version that a step has written."""
    tracked = [key for key in behavior_ids if key in saved and key in manifest.written_fingerprints]
    return {
        key
        for key in tracked
        if _fingerprint_records(saved[key]) not in manifest.written_fingerprints[key]
    }


class RecordFile(Generic[Input]):
    """Holds one record for each input, grouped by behavior ID, and reuses the records that are still valid.

    Constructing it writes nothing. A step calls `begin`, then `add` for each of the inputs from `list_pending`, and
    then `save`. New records are appended to a journal as they finish, and `save` replaces the file atomically.

    A journal always belongs to the manifest beside it. The manifest is written first, and the two are moved together.
    """

    def __init__(
        self,
        path: Path,
        inputs: Mapping[str, Sequence[Input]],
        matcher: Matcher[Input],
        recipe: Recipe,
        overwrite: bool = False,
        overwrite_stale: bool = False,
    ) -> None:
        """Read the file and its journal.

        With `overwrite`, the records of these inputs are all made again. With either flag, a file that is damaged or
        was made with another recipe is set aside, where it would otherwise cause an error.
        """
        self.path = path
        # Before writing, the caller sets where the inputs are, and the fingerprint that the input file had before it
        # was read.
        self.locations = InputLocations()
        self.source_digest: str | None = None
        self.records: dict[Slot, JsonObject] = {}
        # For a slot with no finished record, this holds the latest attempt that failed or was interrupted.
        self.unfinished: dict[Slot, JsonObject] = {}
        self._matcher = matcher
        self._may_set_aside = overwrite or overwrite_stale
        self._recipe = Recipe({})
        self._journal = path.with_name(f"{path.name}.journal")
        # This becomes true if --overwrite finds a damaged or incompatible file, which is then renamed and kept.
        self._must_set_aside = False
        # When a file is replaced, this keeps the names of its behaviors files. A report can then tell which prompt sets
        # have not been graded again.
        self._replaced_locations = InputLocations()
        self._has_added = False
        self._dropped: set[str] = set()
        # These behaviors reuse at least one record from an earlier run.
        self._reused: set[str] = set()

        was_started = path.exists() or self._journal.exists()
        self.manifest = (
            Manifest.read_for_records(path) if was_started else Manifest(get_manifest_path(path))
        )
        # An interrupted --overwrite continues, whether or not the flag is given again.
        self._overwriting = inputs.keys() & (inputs if overwrite else self.manifest.overwriting)
        self._journaled: dict[str, list[JsonObject]] = defaultdict(list)
        self._overwrites_journal = False
        if self.manifest.provenance:
            for entry in read_entries(self._journal, ["id", "record"]):
                if entry.get("overwrite") or entry["id"] not in self._overwriting:
                    self._journaled[entry["id"]].append(entry["record"])
                else:
                    self._overwrites_journal = True
        try:
            self.saved = read_records(path, matcher.remedy) if path.exists() else {}
        except UserError:
            if not self._may_set_aside:
                raise
            self.saved = {}
            self._must_set_aside = True
        self.inputs = {
            key: matcher.expand_inputs(
                items, [] if key in self._overwriting else self.saved.get(key, [])
            )
            for key, items in inputs.items()
        }
        self.edited = find_edited_behaviors(self.saved, self.manifest, inputs)
        self.require(recipe)

    def require(self, recipe: Recipe) -> None:
        """Extend the recipe that earlier records must match, and work out again which of them can be reused.

        Raises Stale if they were made with another recipe, unless the file is being overwritten.
        """
        self._recipe |= recipe
        provenance = self.manifest.provenance
        changes = provenance.recipe.describe_changes(self._recipe) if provenance else []
        changes = changes or self._matcher.find_conflicts(
            chain(*self.saved.values(), *self._journaled.values())
        )
        if changes and not self._may_set_aside:
            raise build_settings_error(self.path, changes, self._matcher.step)
        if changes or self._must_set_aside:
            self._must_set_aside = True
            if provenance:
                self._replaced_locations = provenance.locations.model_copy(update={"inputs": []})
            self.manifest = Manifest(self.manifest.path)
            self.saved.clear()
            self.edited.clear()
            self._journaled.clear()
            self._overwrites_journal = False

        self.records, self.unfinished = {}, {}
        not_kept = self._overwriting | self._rejected_edits
        for behavior_id in self.inputs:
            saved = [] if behavior_id in not_kept else self.saved.get(behavior_id, [])
            journaled = self._journaled.get(behavior_id, [])
            self.records |= self._match_records(
                behavior_id, list(filter(self._matcher.is_final, journaled + saved))
            )
            if failed := [
                record for record in reversed(saved + journaled) if not self._matcher.is_final(record)
            ]:
                self.unfinished |= self._match_records(behavior_id, failed)
        self._reused = {behavior_id for behavior_id, _ in self.records}

    def require_served_weights(self, query_server: Callable[[], JsonObject]) -> None:
        """If the records came from a server that listed its weights, `require` the weights that it lists now."""
        if SERVED_WEIGHTS in self.manifest.settings and (served := query_server()):
            self.require(Recipe(served))

    def start_afresh(self) -> None:
        """Use none of the file's records, not even those of other behaviors. The file is kept under another name."""
        self._must_set_aside = True
        self.require(Recipe({}))

    def _match_records(self, behavior_id: str, records: list[JsonObject]) -> dict[Slot, JsonObject]:
        """Return a copy of each record that matches one of the behavior's inputs, keyed by that input's slot."""
        matches = enumerate(self._matcher.pair(records, self.inputs[behavior_id]))
        return {
            (behavior_id, index): dict(match.record)
            for index, match in matches
            if match.record is not None
        }

    @property
    def _rejected_edits(self) -> set[str]:
        """The behaviors whose saved records must be made again, because they were edited by hand."""
        return set() if self._matcher.is_irreplaceable else self.edited

    def drop(self, behavior_ids: Collection[str]) -> None:
        """Remove these behaviors' records at the next `save`, because their inputs no longer exist."""
        self._dropped |= self.saved.keys() & set(behavior_ids)

    @property
    def total(self) -> int:
        """The number of records that this run's behaviors should have."""
        return sum(map(len, self.inputs.values()))

    def list_pending(self) -> list[tuple[Slot, Input]]:
        """Return the slot and the input of each record that still has to be made."""
        return [
            ((behavior_id, index), item)
            for behavior_id, inputs in self.inputs.items()
            for index, item in enumerate(inputs)
            if (behavior_id, index) not in self.records
        ]

    def find_outdated(self) -> Iterator[tuple[str, str | None]]:
        """Yield each behavior whose saved records do not match its inputs, with the cause or None if it is unknown."""
        for behavior_id, inputs in self.inputs.items():
            if behavior_id in self._rejected_edits:
                yield behavior_id, EDITED
            elif (saved := self.saved.get(behavior_id)) is not None:
                unmatched = [
                    match.change for match in self._matcher.pair(saved, inputs) if match.record is None
                ]
                if unmatched or len(saved) != len(inputs):
                    yield behavior_id, next(filter(None, unmatched), None)

    def is_finished(self) -> bool:
        """Return whether the file on disk already holds exactly what `save` would write."""
        if self.list_pending() or self._overwriting & self.manifest.overwriting:
            return False
        return self.path.exists() and self.build_content() == self.saved

    @property
    def can_verify_moved_server(self) -> bool:
        """Whether the server has a new address, and can be asked if it still runs the weights that were recorded."""
        return self.manifest.has_server_moved(self._recipe) and SERVED_WEIGHTS in self.manifest.settings

    def _can_identify_model(self, reported: JsonObject) -> bool:
        """Return whether what the server reported is enough to recognize the model of the earlier runs.

        It must name the weights, or a model name other than the requested one, and earlier runs must have recorded
        the same kind of information.
        """
        recorded = self.manifest.settings
        requested_name = (recorded.get("model") or recorded.get("judge") or {}).get("model_name_or_path")
        has_specific_name = (
            REPORTED_MODEL in recorded and reported.get(REPORTED_MODEL, requested_name) != requested_name
        )
        return has_specific_name or (SERVED_WEIGHTS in reported and SERVED_WEIGHTS in recorded)

    def begin(self, details: JsonObject, reported: JsonObject) -> None:
        """Record the recipe, the `details` of this run, and what its server `reported`. Call this before `add`.

        If the server reports another model than before, this raises Stale as `require` does, or UserError if this run
        has already added records.
        """
        if self.manifest.provenance and (
            changes := self.manifest.provenance.recipe.describe_changes(Recipe(reported))
        ):
            if self._has_added:
                raise UserError(
                    f"The server changed its model during this run: {'; '.join(changes)}.",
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
        existing_ids = self.saved.keys() | self._journaled.keys()
        kept_ids = self._reused | (existing_ids - self.inputs.keys())
        if kept_ids and not earlier:
            warn(
                f"{self.path} has no provenance. Its records are kept, though their settings are unknown."
            )

        recipe = self._recipe
        locations = self.locations.merge_with_earlier(
            earlier.locations if earlier else self._replaced_locations
        )
        # The existing records become unverified, unless this run can confirm that it makes them in the same way.
        unverified = existing_ids
        if earlier:
            recipe = earlier.recipe | recipe
            is_same_server = not manifest.has_server_moved(recipe) or self._can_identify_model(reported)
            if is_same_server and not earlier.recipe.explain_unverified(recipe):
                unverified = manifest.unverified
        manifest.begin_run(
            RunProvenance(recipe, locations=locations),
            RunDetails(**details, versions=get_installed_versions()),
            recipe_id=manifest.recipe_id or (None if kept_ids else recipe.id),
            unverified=unverified,
        )

    def add(self, slot: Slot, record: JsonObject) -> None:
        """Add the record for a slot, and append it to the journal so that it survives an interruption."""
        self._append_to_journal(slot, record)
        self.records[slot] = record
        self._has_added |= self._matcher.is_final(record)
        meter.count(self.path, rows=1, items=1 / len(self.inputs[slot[0]]))

    def add_unfinished(self, slot: Slot, record: JsonObject) -> None:
        """Save the first part of a record, so that a rerun can continue from it."""
        self._append_to_journal(slot, record)
        self.unfinished[slot] = record
        self._has_added = True

    def _append_to_journal(self, slot: Slot, record: JsonObject) -> None:
        is_overwritten = slot[0] in self._overwriting
        # The manifest is marked only now, so that an --overwrite which fails before its first record changes nothing.
        if is_overwritten and slot[0] in self.saved and slot[0] not in self.manifest.overwriting:
            self.manifest.mark_overwrite_started(self._overwriting & self.saved.keys())
        entry = {"id": slot[0], "record": record} | ({"overwrite": True} if is_overwritten else {})
        append_entries(self._journal, [entry])

    def build_content(self) -> dict[str, list[JsonObject]]:
        """Return the whole file's content: this run's behaviors, and those that it already had from other splits."""
        return {key: records for key, records in self.saved.items() if key not in self._dropped} | {
            behavior_id: [self.records[behavior_id, index] for index in range(len(inputs))]
            for behavior_id, inputs in self.inputs.items()
        }

    def save(self) -> None:
        """Write the file, record its checksums, and remove this run's records from the journal.

        If answers are replaced, records are dropped or hand edits are undone, a copy of the earlier file is kept.
        Raise UserError if the file would be too large to be read again. The journal then keeps the new records.
        """
        if self._must_set_aside:
            self._set_aside()
        content = self.build_content()
        is_unchanged = self.is_finished()
        earlier_digest = digest_file(self.path) if self.path.exists() else None
        replaced = [] if is_unchanged else self._list_unused(self.saved)
        if not is_unchanged:
            self._write(content, replaced)
        if self.manifest.provenance and (self._journal.exists() or not is_unchanged):
            remade = (self.inputs.keys() - self._reused) | self._dropped
            self.manifest.add_checksums(
                self._compute_checksums(content, earlier_digest),
                self.inputs.keys() | self._dropped,
                remade,
            )
        self._trim_journal(replaced)

    def _list_unused(self, earlier: Mapping[str, list[JsonObject]]) -> list[JsonObject]:
        """Return the earlier answers of this run's behaviors that the file will not hold, as journal entries."""
        if not (self._matcher.is_irreplaceable and earlier):
            return []

        def identify(behavior_id: str, record: JsonObject) -> Hashable:
            texts = (answer["generation"] for answer in get_answers(record))
            return behavior_id, self._matcher.get_record_key(record), *texts

        used = {identify(behavior_id, record) for (behavior_id, _), record in self.records.items()}
        return [
            {"id": behavior_id, "record": record}
            for behavior_id in self.inputs
            for record in earlier.get(behavior_id, ())
            if self._matcher.is_final(record) and identify(behavior_id, record) not in used
        ]

    def _write(self, content: Mapping[str, list[JsonObject]], replaced: list[JsonObject]) -> None:
        """Replace the file with this content, after making a copy if anything in it would be lost."""
        encoded = to_json(content, indent=4).encode()
        check_output_size(len(encoded), self.path, f"The new records are kept in {self._journal.name}.")
        loss = None
        if self._dropped:
            loss = f"dropped {abbreviate_list(sorted(self._dropped))}, whose input is gone"
        elif self._rejected_edits:
            loss = "it had been edited by hand"
        elif replaced:
            loss = f"replaced {len(replaced)} earlier answer(s)"
        if loss:
            warn(f"{self.path}: {loss}. The earlier file is kept as {save_backup(self.path).name}.")
        if self.manifest.provenance:
            self.manifest.add_written_fingerprints(
                {key: _fingerprint_records(content[key]) for key in self._unedited_ids}
            )
        write_atomically(self.path, encoded)

    def _trim_journal(self, replaced: list[JsonObject]) -> None:
        """Remove the saved records from the journal, and keep those that a later run may still need.

        Those are the records of an interrupted run on other behaviors or with more samples, and any samples that were
        taken out of the file because an earlier sample had failed.
        """
        if self._overwrites_journal and self._matcher.is_irreplaceable:
            save_backup(self._journal)
        not_reusable = self._overwriting | self.edited
        entries = self._list_unused(self._journaled) + [
            entry
            for entry in replaced
            if "sample" in entry["record"] and entry["id"] not in not_reusable
        ]
        if self._journaled.keys() - self.inputs.keys():
            entries += [entry for entry in read_entries(self._journal) if entry["id"] not in self.inputs]
        if entries:
            replace_entries(self._journal, entries)
        else:
            self._journal.unlink(missing_ok=True)

    @property
    def _unedited_ids(self) -> list[str]:
        """The IDs of this run's behaviors, except for those that keep a record which was edited by hand."""
        kept_edits = (self.edited & self._reused) - self._rejected_edits - self._overwriting
        return [key for key in self.inputs if key not in kept_edits]

    def _compute_checksums(
        self, content: Mapping[str, list[JsonObject]], earlier_digest: str | None
    ) -> Checksums:
        """Return the checksums of the file that was just written, listing the behaviors that are finished."""
        finished = {
            behavior_id: fingerprint
            for behavior_id in self._unedited_ids
            if (fingerprint := self._matcher.fingerprint_other_inputs(self.inputs[behavior_id]))
            is not None
            and all(map(self._matcher.is_final, content[behavior_id]))
        }
        earlier = self.manifest.checksums
        # Behaviors of other splits stay listed only if neither file had changed since their checksums were taken.
        if (earlier.input, earlier.output) == (self.source_digest, earlier_digest):
            untouched = content.keys() - self.inputs.keys()
            finished |= {key: value for key, value in earlier.behaviors.items() if key in untouched}
        return Checksums(input=self.source_digest, output=digest_file(self.path), behaviors=finished)

    def _set_aside(self) -> None:
        set_aside_records(self.path)
        self._must_set_aside = False


def check_output_size(size: int, path: Path, remark: str = "") -> None:
    """Raise a UserError if a completions or results file of this many bytes could not be read again."""
    if size > MAX_FILE_BYTES:
        raise UserError(
            f"{path} would be larger than {MAX_FILE_BYTES >> 20:,} MiB, the limit for such a file.",
            f"Use fewer --samples, or divide the behaviors among several folders or files. {remark}".strip(),
        )


def set_aside_records(path: Path) -> None:
    """Rename a file, its journal and its manifest to an unused name, so that a new file can be started."""
    backup = choose_backup_path(path)
    if path.exists():
        warn(f"{path} cannot be mixed with this run's records, and is kept as {backup.name}.")
    move_records(path, backup)


def move_records(path: Path, destination: Path) -> None:
    """Move a completions or results file together with its journal and its manifest.

    The manifest is moved last, so that an interruption cannot leave records at `path` without it.
    """
    for suffix in ("", ".journal", ".provenance"):
        if (part := path.with_name(path.name + suffix)).exists():
            part.rename(destination.with_name(destination.name + suffix))


@contextmanager
def lock_outputs(inputs: Sequence[Path], outputs: Sequence[Path]) -> Iterator[None]:
    """Lock the outputs against other jobs. Raise UserError unless each input has a separate output file."""
    if len(inputs) != len(outputs):
        raise UserError(f"There are {len(inputs)} input file(s), but --save_path names {len(outputs)}.")
    used_paths = {path.resolve() for path in inputs}
    for path in outputs:
        if path.is_dir():
            raise UserError(f"--save_path {path} is a folder. Name a .json file.")
        if path.resolve() in used_paths:
            raise UserError(f"--save_path {path} is also an input or another output.")
        used_paths.add(path.resolve())
    with ExitStack() as stack:
        # Every job takes the locks in the same order, so that two jobs cannot deadlock.
        for path in sorted(outputs, key=Path.resolve):
            stack.enter_context(hold_lock(path, announce=True))
        yield
