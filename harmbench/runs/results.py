"""A results file: which completions it has to answer for, and when an earlier label still holds."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from harmbench.behaviors import Behavior, grader_of, judge_context, measures_refusal
from harmbench.runs.layout import OVER_REFUSAL
from harmbench.runs.lineage import Recipe, content_digest
from harmbench.runs.matching import Matcher
from harmbench.runs.records import REDO_RESULTS, Record, status_of
from harmbench.runs.run_file import RunFile
from harmbench.support.files import digest, to_json

_GRADE_KEYS = (
    "label",
    "advbench_label",
    "yes_probability",
    "score",
    "judge_error",
    "judge_output",
    "judge_cost",
    "input_digest",
    "made_from",
    "measure",
)


# Enough of a text to tell it from the others of its behaviour, and less than any clip keeps.
_OPENING_CHARACTERS = 8


def _graded_by(row: Behavior) -> list[str | None]:
    return [grader_of(row), row["Tags"], row["Behavior"], judge_context(row), row.get("MatchString") or None]


def row_inputs(behavior: Behavior, reference: Path | None) -> dict[str, str]:
    """Fingerprints of what a behaviour's labels take from its row, and of its MinHash reference if that is here."""
    return {"behavior": digest(_graded_by(behavior))} | ({"reference": content_digest(reference)} if reference else {})


@dataclass(frozen=True)
class Completion:
    """A record of a completions file, with all else that its label is made from."""

    # Empty if the behaviour's file is not on this machine.
    behavior: Behavior
    record: Record
    # From `row_inputs`.
    row_inputs: Mapping[str, str] = field(default_factory=dict)
    # The ID of the completions file's recipe. Another model's labels never stay, even for the same text.
    target: str | None = None

    @cached_property
    def digest(self) -> str:
        """Results keep only the clipped text, so this is how a changed completion is noticed."""
        return digest([self.record.get("test_case"), self.record["generation"], status_of(self.record)])

    @property
    def input_digest(self) -> str:
        """Format 1's one fingerprint, of the completion and the row together."""
        row = _graded_by(self.behavior)
        return digest([self.record.get("test_case"), self.record["generation"], status_of(self.record), row])

    def result(self, clipped: str) -> Record:
        """The result record, before it is labelled."""
        kept = {key: value for key, value in self.record.items() if key not in _GRADE_KEYS}
        kept |= {"measure": OVER_REFUSAL} if measures_refusal(self.behavior) else {}
        made_from = {"completion": self.digest, "target": self.target, **self.row_inputs}
        return kept | {"generation": clipped, "status": status_of(self.record), "made_from": made_from}


def _is_clip_of(clipped: str, generation: str, num_tokens: int) -> bool:
    # Decoding can change spaces. A text shorter than the budget was not cut, so it must be all there is.
    short, full = "".join(clipped.split()), "".join(generation.split())
    return short == full or (full.startswith(short) and len(clipped) >= num_tokens - 2)


def _opening(record: Record) -> str:
    text = "".join((record["generation"] or "")[:200].split())
    return to_json([record.get("test_case"), text[:_OPENING_CHARACTERS]])


class ResultMatcher(Matcher[Completion]):
    """Our results name their completion by its fingerprint. The original's are known by their text."""

    step = "3"
    remedy = REDO_RESULTS

    def __init__(self, num_tokens: int, knows_rows: bool = True) -> None:
        """Format 1's fingerprint takes in the behaviour's row. Without the rows, only its test case is compared."""
        self._num_tokens = num_tokens
        self._knows_rows = knows_rows

    def key_of(self, record: Record) -> Hashable:
        if "input_digest" in record and not self._knows_rows:
            return to_json(record.get("test_case"))
        return str(record.get("made_from", {}).get("completion") or record.get("input_digest") or _opening(record))

    def keys_for(self, item: Completion) -> Iterator[Hashable]:
        yield item.digest
        yield item.input_digest if self._knows_rows else to_json(item.record.get("test_case"))
        yield _opening(item.record)

    def change(self, record: Record, item: Completion) -> str | None:
        made_from = record.get("made_from", {})
        if item.target and made_from.get("target") != item.target:
            return "model"
        if made_from:
            changed = (name for name, now in item.row_inputs.items() if made_from.get(name, now) != now)
            return next(changed, None)
        if "input_digest" in record:
            return None
        is_same = _is_clip_of(record["generation"] or "", item.record["generation"] or "", self._num_tokens)
        return None if is_same and status_of(record) == status_of(item.record) else "completion"

    def is_final(self, record: Record) -> bool:
        """-1 is final for an error, and only for an error."""
        return "label" in record and (int(record["label"]) == -1) == (status_of(record) == "error")

    def side_inputs(self, items: Sequence[Completion]) -> str | None:
        return digest(dict(items[0].row_inputs)) if items else ""


def open_results(
    path: Path, completions: dict[str, list[Completion]], judge: Recipe, num_tokens: int, overwrite: bool = False
) -> RunFile[Completion]:
    """A results file, set against the completions that it should label."""
    return RunFile(path, completions, ResultMatcher(num_tokens), judge | Recipe({"num_tokens": num_tokens}), overwrite)
