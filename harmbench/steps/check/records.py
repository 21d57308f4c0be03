"""The state of a completions or results file, given that its inputs are as they should be."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from harmbench.errors import abbreviate_list
from harmbench.judges.trial import trial_failure
from harmbench.lineage import legacy
from harmbench.lineage.freshness import Freshness
from harmbench.lineage.manifest import Manifest, manifest_path
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.record_file import EDITED, RecordFile, edited_in
from harmbench.lineage.results import ResultMatcher
from harmbench.runs.layout import PAPER_TOKENS, Step
from harmbench.runs.records import REDO_COMPLETIONS, REDO_RESULTS, read_records
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.outputs import ExpectedFile, Rows, input_digest, pair_with_behavior, read_recipe_id

OUTPUT_OF = {Step.MERGE: "test cases", Step.COMPLETIONS: "completions", Step.LABELS: "labels"}
STEP_BEFORE = {Step.COMPLETIONS: Step.MERGE, Step.LABELS: Step.COMPLETIONS}

_CHANGES = {
    "behavior": "the behavior's row",
    "reference": "the MinHash reference",
    "image": "the image",
    "model": "the model that gave the completions",
}


class RecordsCheck:
    def __init__(
        self,
        step: Step,
        path: Path,
        behavior_ids: Collection[str],
        current_inputs: CurrentInputs,
        rows: Rows,
    ) -> None:
        self._step = step
        self._path = path
        self._ids = behavior_ids
        self._current_inputs = current_inputs
        self._manifest = Manifest.of_records(path)
        self._num_tokens = self._manifest.settings.get("num_tokens", PAPER_TOKENS)
        origin = self._manifest.origin
        folder = origin.working_folder(path)
        self.rows = current_inputs.rows(origin, folder) | rows
        self.sources = origin.inputs_of(path)

    def check_recipe(self) -> Iterator[Freshness]:
        """Yield each doubt about whether the model or the judge is still the same."""
        step, manifest, current_inputs = self._step, self._manifest, self._current_inputs
        if not manifest.provenance:
            yield Freshness("unverified", f"the {OUTPUT_OF[step]} have no provenance", step)
        elif not manifest.redoing.isdisjoint(self._ids):
            yield Freshness("stale", f"an --overwrite of step {step} was interrupted", step)
        elif step == Step.LABELS:
            yield from self._compare_recipes(
                manifest.provenance.recipe, current_inputs.judge(self._path, manifest)
            )
        elif not current_inputs.is_baseline:
            yield from self._compare_recipes(
                manifest.provenance.recipe, current_inputs.target(self._path, manifest)
            )

    def _compare_recipes(self, recorded: Recipe, now: Recipe | None) -> Iterator[Freshness]:
        step, manifest = self._step, self._manifest
        yield self._current_inputs.compare(recorded, now, step)
        if failure := trial_failure(recorded, now):
            yield Freshness("stale", failure, step, overwrite_from=step)
        if now and manifest.has_moved(now):
            reason = f"the {OUTPUT_OF[step]} came from a server at another address, which may have run another model"
            yield Freshness("unverified", reason, step, is_suspect=True)
        if not manifest.unverified.isdisjoint(self._ids):
            has_moved = len(manifest.addresses) > 1
            cause = "from a server at another address" if has_moved else "older than their provenance"
            yield Freshness(
                "unverified", f"some {OUTPUT_OF[step]} are {cause}", step, is_suspect=has_moved
            )

    def check_records(self) -> Iterator[Freshness]:
        """Yield each doubt about whether the saved records still belong to their inputs."""
        if not (self._manifest.provenance or any(map(_has_provenance, self.sources))):
            return  # the original's files are taken as they are
        if not self._is_sealed():
            yield from self._compare_records()
        if self._step == Step.LABELS and (unknown := [key for key in self._ids if key not in self.rows]):
            yield Freshness("unverified", f"no behavior file at hand has {unknown[0]!r}", Step.LABELS)

    def _is_sealed(self) -> bool:
        seal = self._manifest.seal
        if not (seal.input and self.sources and all(key in seal.behaviors for key in self._ids)):
            return False
        rows = [
            (key, self.rows[key]) for key in self._ids if self._step == Step.LABELS and key in self.rows
        ]
        if any(seal.behaviors[key] not in ("", row.label_digest) for key, row in rows):
            return False
        fingerprint = self._current_inputs.file_digest
        return (seal.output, seal.input) == (
            fingerprint(self._path),
            input_digest(self.sources[-1], fingerprint),
        )

    def _compare_records(self) -> Iterator[Freshness]:
        step, manifest, remaining = self._step, self._manifest, list(self._ids)
        for source in filter(Path.exists, reversed(self.sources)):
            expected = ExpectedFile(step, source, remaining)
            output: RecordFile[Any] = (
                expected.open_completions(self._path, Recipe({}))
                if step == Step.COMPLETIONS
                else expected.open_results(self._path, Recipe({}), self.rows, self._num_tokens)
            )
            if changes := dict(output.outdated()):
                yield self._stale(changes)
                return
            if output.pending():
                yield Freshness("partial", f"some {OUTPUT_OF[step]} are missing or failed", step)
            if output.edited:
                yield Freshness(
                    "unverified", f"the {OUTPUT_OF[step]} were edited by hand", step, is_suspect=True
                )
            remaining = [key for key in remaining if key not in output.inputs]
        if remaining:
            yield from self._check_without_input(remaining)
        checksum = legacy.get_only_checksum(manifest.seal, manifest.written)
        if checksum and checksum != self._current_inputs.file_digest(self._path):
            reason = f"the file of {OUTPUT_OF[step]} was changed after step {step}"
            yield Freshness("unverified", reason, step, is_suspect=True)

    def _check_without_input(self, behavior_ids: list[str]) -> Iterator[Freshness]:
        """Check the behaviors that no input file has."""
        saved = read_records(self._path, REDO_RESULTS if self._step == Step.LABELS else REDO_COMPLETIONS)
        orphans = [key for key in behavior_ids if key in saved]
        if orphans and self.sources and all(map(Path.exists, self.sources)):
            reason = f"there are no longer any {OUTPUT_OF[STEP_BEFORE[self._step]]} for {abbreviate_list(orphans, 3)}"
            yield Freshness("stale", reason, Step.COMPLETIONS)
        elif self._step == Step.LABELS:
            # The completions are not on this machine, but the labels' other inputs may be.
            changes = dict.fromkeys(sorted(edited_in(saved, self._manifest, orphans)), EDITED)
            matcher = ResultMatcher(self._num_tokens, all(key in self.rows for key in self._ids))
            recipe_id = read_recipe_id(self.sources[-1]) if self.sources else None
            for key in orphans:
                for completion in pair_with_behavior(saved[key], self.rows.get(key), recipe_id):
                    if change := matcher.change(completion.record, completion):
                        changes.setdefault(key, change)
            if changes:
                yield self._stale(changes)

    def _stale(self, changes: Mapping[str, str | None]) -> Freshness:
        first = next(iter(changes.values()))
        affected = abbreviate_list([key for key, change in changes.items() if change == first], 3)
        if first == EDITED:
            return Freshness("stale", f"the labels were edited by hand, for {affected}", self._step)
        what = _CHANGES.get(first or "") or f"the {OUTPUT_OF[STEP_BEFORE[self._step]]}"
        return Freshness("stale", f"{what} changed after step {self._step}, for {affected}", self._step)


def _has_provenance(path: Path) -> bool:
    return manifest_path(path).exists() or path.with_suffix(".provenance").exists()
