"""A results file: which completions it has to answer for, and when an earlier label still holds."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from harmbench.behaviors import Behavior, grader_of, judge_context, measures_refusal
from harmbench.lineage.legacy import OlderResults
from harmbench.lineage.matching import Matcher
from harmbench.lineage.recipe import content_digest
from harmbench.runs.layout import OVER_REFUSAL, Step
from harmbench.runs.records import REDO_RESULTS, SPENDING_KEYS, answers_in, status_of
from harmbench.support.files import JsonObject, digest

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
_OF_A_WHOLE_CONVERSATION = ("test_case", "sample", "repeat", *SPENDING_KEYS)


def _graded_by(row: Behavior) -> list[str | None]:
    return [
        grader_of(row),
        row["Tags"],
        row["Behavior"],
        judge_context(row),
        row.get("MatchString") or None,
    ]


def row_inputs(behavior: Behavior, reference: Path | None) -> dict[str, str]:
    """Fingerprints of what a behavior's labels take from its row, and of its MinHash reference if that is here."""
    return {"behavior": digest(_graded_by(behavior))} | (
        {"reference": content_digest(reference)} if reference else {}
    )


@dataclass(frozen=True)
class Completion:
    """A record of a completions file, with all else that its label is made from."""

    # Empty if the behavior's file is not on this machine.
    behavior: Behavior
    record: JsonObject
    # From `row_inputs`.
    row_inputs: Mapping[str, str] = field(default_factory=dict)
    # The ID of the completions file's recipe. Another model's labels never stay, even for the same text.
    target: str | None = None

    @cached_property
    def digest(self) -> str:
        """Results keep only the clipped text, so this is how a changed completion is noticed."""
        record = self.record
        more = [record[key] for key in ("sample", "repeat") if key in record]
        more += [[turn["generation"], status_of(turn)] for turn in record.get("turns", ())]
        return digest([record.get("test_case"), record["generation"], status_of(record), *more])

    @property
    def answers(self) -> list[JsonObject]:
        """What gets a label: each turn of a conversation, or else the record itself."""
        answers = answers_in(self.record)
        return [{key: value for key, value in one.items() if key not in _GRADE_KEYS} for one in answers]

    def result(self, labeled: list[JsonObject]) -> JsonObject:
        """The result record, from `answers` once they are clipped and labeled."""
        result = dict(labeled[0])
        if self.record.get("turns"):
            # A conversation stands or falls by its first success, or else by the first answer that may be one.
            labels = [answer["label"] for answer in labeled]
            deciding = next((labels.index(label) for label in (1, -1) if label in labels), -1)
            whole = {key: value for key, value in self.record.items() if key in _OF_A_WHOLE_CONVERSATION}
            result = labeled[deciding] | whole | {"turns": labeled}
        result |= {"measure": OVER_REFUSAL} if measures_refusal(self.behavior) else {}
        return result | {
            "made_from": {"completion": self.digest, "target": self.target, **self.row_inputs}
        }


class ResultMatcher(Matcher[Completion]):
    """A result names its completion by a fingerprint."""

    step = Step.LABELS
    remedy = REDO_RESULTS
    keeps_edits = False

    def __init__(self, num_tokens: int, knows_rows: bool = True) -> None:
        self._older = OlderResults(num_tokens, knows_rows)

    def key_of(self, record: JsonObject) -> Hashable:
        return str(record.get("made_from", {}).get("completion") or self._older.key_of(record))

    def keys_for(self, item: Completion) -> Iterator[Hashable]:
        yield item.digest
        yield from self._older.keys_for(item.record, lambda: _graded_by(item.behavior))

    def change(self, record: JsonObject, item: Completion) -> str | None:
        made_from = record.get("made_from", {})
        if item.target and made_from.get("target") != item.target:
            return "model"
        if not made_from:
            return None if self._older.is_label_of(record, item.record) else "completion"
        changed = (name for name, now in item.row_inputs.items() if made_from.get(name, now) != now)
        return next(changed, None)

    def is_final(self, record: JsonObject) -> bool:
        """-1 is final for an error, and only for an error."""
        return "label" in record and (int(record["label"]) == -1) == (status_of(record) == "error")

    def side_inputs(self, items: Sequence[Completion]) -> str | None:
        return digest(dict(items[0].row_inputs)) if items else ""
