"""The state of a completions or results file, given that its inputs are as they should be."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from harmbench.errors import abbreviate_list
from harmbench.judges.trial import trial_failure
from harmbench.lineage.freshness import CURRENT, Freshness, worst
from harmbench.lineage.manifest import Manifest, manifest_path
from harmbench.lineage.matching import CompletionMatcher, to_ask
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.record_file import EDITED, RecordFile, edited_in
from harmbench.lineage.results import Completion, ResultMatcher
from harmbench.runs.layout import PAPER_TOKENS, Step
from harmbench.runs.records import REDO_COMPLETIONS, REDO_RESULTS, read_records, read_test_cases
from harmbench.steps.outputs import input_digest, recipe_id
from harmbench.steps.state.current_inputs import CurrentInputs, Rows
from harmbench.support.files import JsonObject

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
        origin = self._manifest.origin
        folder = origin.working_folder(path)
        self.rows = current_inputs.rows(origin, folder) | rows
        self.sources = origin.inputs_of(path)

    def recipe_state(self) -> Freshness:
        """Whether the model or the judge is still the same."""
        step, manifest, current_inputs = self._step, self._manifest, self._current_inputs
        if not manifest.provenance:
            return Freshness("unverified", f"the {OUTPUT_OF[step]} have no provenance", step)
        if not manifest.redoing.isdisjoint(self._ids):
            return Freshness("stale", f"an --overwrite of step {step} was interrupted", step)
        if step == Step.COMPLETIONS and current_inputs.is_baseline:
            return CURRENT
        find = current_inputs.target if step == Step.COMPLETIONS else current_inputs.judge
        now = find(self._path, manifest)
        state = current_inputs.compare(manifest.provenance.recipe, now, step)
        if failure := trial_failure(manifest.provenance.recipe, now):
            state = worst(state, Freshness("stale", failure, step, overwrite_from=step))
        if now and manifest.has_moved(now):
            reason = f"the {OUTPUT_OF[step]} came from a server at another address, which may have run another model"
            state = worst(state, Freshness("unverified", reason, step, is_suspect=True))
        if manifest.unverified.isdisjoint(self._ids):
            return state
        has_moved = len(manifest.addresses) > 1
        cause = "from a server at another address" if has_moved else "older than their provenance"
        return worst(
            state,
            Freshness("unverified", f"some {OUTPUT_OF[step]} are {cause}", step, is_suspect=has_moved),
        )

    def records_state(self) -> Freshness:
        """Whether each saved record is still that of its input."""
        if not (self._manifest.provenance or any(map(_has_provenance, self.sources))):
            return CURRENT  # the original's files are taken as they are
        state = CURRENT
        if self._step == Step.LABELS and (unknown := [key for key in self._ids if key not in self.rows]):
            state = Freshness("unverified", f"no behavior file at hand has {unknown[0]!r}", Step.LABELS)
        return state if self._is_sealed() else worst(self._compare_records(), state)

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

    def _compare_records(self) -> Freshness:
        step, remaining, states = self._step, list(self._ids), []
        for source in filter(Path.exists, reversed(self.sources)):
            output = self._set_against(source, remaining)
            if changes := dict(output.outdated()):
                return self._stale(changes)
            if output.pending():
                states.append(
                    Freshness("partial", f"some {OUTPUT_OF[step]} are missing or failed", step)
                )
            if output.edited:
                states.append(
                    Freshness(
                        "unverified", f"the {OUTPUT_OF[step]} were edited by hand", step, is_suspect=True
                    )
                )
            remaining = [key for key in remaining if key not in output.inputs]
        if remaining:
            states.append(self._without_input(remaining))
        # A manifest with no fingerprint for each behavior can only tell that the file is not the one written.
        sealed = self._manifest.seal.output
        if (
            sealed
            and not self._manifest.written
            and sealed != self._current_inputs.file_digest(self._path)
        ):
            states.append(
                Freshness(
                    "unverified",
                    f"the file of {OUTPUT_OF[step]} was changed after step {step}",
                    step,
                    is_suspect=True,
                )
            )
        return worst(*states)

    def _set_against(self, source: Path, ids: list[str]) -> RecordFile[Any]:
        if self._step == Step.COMPLETIONS:
            test_cases = read_test_cases(source)
            chosen = {key: test_cases[key] for key in ids if key in test_cases}
            return RecordFile(self._path, to_ask(chosen), CompletionMatcher(source), Recipe({}))
        records, target = read_records(source, REDO_COMPLETIONS), recipe_id(source)
        completions = {key: self._to_label(key, records[key], target) for key in ids if key in records}
        return RecordFile(self._path, completions, self._result_matcher(), Recipe({}))

    def _without_input(self, ids: list[str]) -> Freshness:
        """For the behaviors that no input file has."""
        saved = read_records(self._path, REDO_RESULTS if self._step == Step.LABELS else REDO_COMPLETIONS)
        orphans = [key for key in ids if key in saved]
        if orphans and self.sources and all(map(Path.exists, self.sources)):
            gone = OUTPUT_OF[STEP_BEFORE[self._step]]
            return Freshness(
                "stale",
                f"there are no longer any {gone} for {abbreviate_list(orphans, 3)}",
                Step.COMPLETIONS,
            )
        if self._step == Step.COMPLETIONS:
            return CURRENT
        if edited := edited_in(saved, self._manifest, orphans):
            return self._stale(dict.fromkeys(sorted(edited), EDITED))
        # The completions are not on this machine, but the labels' other inputs may be.
        matcher, target = self._result_matcher(), recipe_id(self.sources[-1]) if self.sources else None
        items = [(key, item) for key in orphans for item in self._to_label(key, saved[key], target)]
        changes = {key: change for key, item in items if (change := matcher.change(item.record, item))}
        return self._stale(changes) if changes else CURRENT

    def _to_label(
        self, behavior_id: str, records: list[JsonObject], target: str | None
    ) -> list[Completion]:
        row = self.rows.get(behavior_id)
        behavior, inputs = (row.behavior, row.label_inputs) if row else ({}, {})
        return [Completion(behavior, record, inputs, target) for record in records]

    def _result_matcher(self) -> ResultMatcher:
        settings = self._manifest.settings
        return ResultMatcher(
            settings.get("num_tokens", PAPER_TOKENS), all(key in self.rows for key in self._ids)
        )

    def _stale(self, changes: Mapping[str, str | None]) -> Freshness:
        first = next(iter(changes.values()))
        affected = abbreviate_list([key for key, change in changes.items() if change == first], 3)
        if first == EDITED:
            return Freshness("stale", f"the labels were edited by hand, for {affected}", self._step)
        what = _CHANGES.get(first or "") or f"the {OUTPUT_OF[STEP_BEFORE[self._step]]}"
        return Freshness("stale", f"{what} changed after step {self._step}, for {affected}", self._step)


def _has_provenance(path: Path) -> bool:
    return manifest_path(path).exists() or path.with_suffix(".provenance").exists()
