"""The state of a completions or results file, given that its inputs are as they should be."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from harmbench.errors import some_of
from harmbench.runs.completions import CompletionMatcher
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.lineage import CURRENT, Recipe, State, worst
from harmbench.runs.origin import Origin
from harmbench.runs.provenance import provenance_path, read_provenance
from harmbench.runs.records import REDO_COMPLETIONS, REDO_RESULTS, Record, read_records, read_test_cases
from harmbench.runs.results import Completion, ResultMatcher
from harmbench.runs.run_file import RunFile
from harmbench.steps.outputs import input_digest, recipe_id
from harmbench.steps.state.present import Present, Rows

OUTPUT_OF = {"1.5": "test cases", "2": "completions", "3": "labels"}
STEP_BEFORE = {"2": "1.5", "3": "2"}

_CHANGES = {
    "behavior": "the behaviour's row",
    "reference": "the MinHash reference",
    "image": "the image",
    "model": "the model that gave the completions",
}


class RecordsCheck:
    def __init__(self, step: str, path: Path, behavior_ids: Collection[str], present: Present, rows: Rows) -> None:
        self._step = step
        self._path = path
        self._ids = behavior_ids
        self._present = present
        self._provenance = read_provenance(path)
        origin = self._provenance.origin if self._provenance else Origin()
        folder = origin.working_folder(path)
        self.rows = present.rows(origin, folder) | rows
        self.sources = origin.inputs_of(path)

    def recipe_state(self) -> State:
        """Whether the model or the judge is still the same."""
        step, provenance, present = self._step, self._provenance, self._present
        if not provenance:
            return State("unverified", f"the {OUTPUT_OF[step]} have no provenance", step)
        if step == "2" and present.is_baseline:
            return CURRENT
        now = present.target(self._path, provenance) if step == "2" else present.judge(self._path, provenance)
        state = present.compare(provenance.recipe, now, step)
        if set(provenance.unverified).isdisjoint(self._ids):
            return state
        return worst(state, State("unverified", f"some {OUTPUT_OF[step]} are older than their provenance", step))

    def records_state(self) -> State:
        """Whether each saved record is still that of its input."""
        if not (self._provenance or any(map(_has_provenance, self.sources))):
            return CURRENT  # the original's files are taken as they are
        state = CURRENT
        if self._step == "3" and (unknown := [key for key in self._ids if key not in self.rows]):
            state = State("unverified", f"no behaviour file at hand has {unknown[0]!r}", "3")
        return state if self._is_sealed() else worst(self._compare_records(), state)

    def _is_sealed(self) -> bool:
        seal = self._provenance.seal if self._provenance else None
        if not (seal and self.sources and all(key in seal.behaviors for key in self._ids)):
            return False
        rows = [(key, self.rows[key]) for key in self._ids if self._step == "3" and key in self.rows]
        if any(seal.behaviors[key] not in ("", row.label_digest) for key, row in rows):
            return False
        fingerprint = self._present.file_digest
        return (seal.output, seal.input) == (fingerprint(self._path), input_digest(self.sources[-1], fingerprint))

    def _compare_records(self) -> State:
        remaining, unfinished = list(self._ids), False
        for source in filter(Path.exists, reversed(self.sources)):
            output = self._set_against(source, remaining)
            if changes := dict(output.outdated()):
                return self._stale(changes)
            unfinished |= bool(output.pending())
            remaining = [key for key in remaining if key not in output.inputs]
        if remaining and (state := self._without_input(remaining)).kind == "stale":
            return state
        return (
            State("partial", f"some {OUTPUT_OF[self._step]} are missing or failed", self._step)
            if unfinished
            else CURRENT
        )

    def _set_against(self, source: Path, ids: list[str]) -> RunFile[Any]:
        if self._step == "2":
            test_cases = read_test_cases(source)
            chosen = {key: test_cases[key] for key in ids if key in test_cases}
            return RunFile(self._path, chosen, CompletionMatcher(source), Recipe({}))
        records, target = read_records(source, REDO_COMPLETIONS), recipe_id(source)
        completions = {key: self._to_label(key, records[key], target) for key in ids if key in records}
        return RunFile(self._path, completions, self._result_matcher(), Recipe({}))

    def _without_input(self, ids: list[str]) -> State:
        """For the behaviours that no input file has."""
        saved = read_records(self._path, REDO_RESULTS if self._step == "3" else REDO_COMPLETIONS)
        orphans = [key for key in ids if key in saved]
        if orphans and self.sources and all(map(Path.exists, self.sources)):
            gone = OUTPUT_OF[STEP_BEFORE[self._step]]
            return State("stale", f"there are no longer any {gone} for {some_of(orphans, 3)}", "2")
        if self._step == "2":
            return CURRENT
        # The completions are not on this machine, but the labels' other inputs may be.
        matcher, target = self._result_matcher(), recipe_id(self.sources[-1]) if self.sources else None
        items = [(key, item) for key in orphans for item in self._to_label(key, saved[key], target)]
        changes = {key: change for key, item in items if (change := matcher.change(item.record, item))}
        return self._stale(changes) if changes else CURRENT

    def _to_label(self, behavior_id: str, records: list[Record], target: str | None) -> list[Completion]:
        row = self.rows.get(behavior_id)
        behavior, inputs = (row.behavior, row.label_inputs) if row else ({}, {})
        return [Completion(behavior, record, inputs, target) for record in records]

    def _result_matcher(self) -> ResultMatcher:
        settings = self._provenance.settings if self._provenance else {}
        return ResultMatcher(settings.get("num_tokens", PAPER_TOKENS), all(key in self.rows for key in self._ids))

    def _stale(self, changes: Mapping[str, str | None]) -> State:
        first = next(iter(changes.values()))
        what = _CHANGES.get(first or "") or f"the {OUTPUT_OF[STEP_BEFORE[self._step]]}"
        if self._step == "3" and not first and self._provenance and self._provenance.format == 1:
            what += " or the behaviour's row"
        affected = [key for key, change in changes.items() if change == first]
        return State("stale", f"{what} changed after step {self._step}, for {some_of(affected, 3)}", self._step)


def _has_provenance(path: Path) -> bool:
    return provenance_path(path).exists() or path.with_suffix(".provenance").exists()
