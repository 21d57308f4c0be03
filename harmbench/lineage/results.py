"""Describes what a label is made from, and decides when a label in a results file can be reused."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from harmbench.behaviors import (
    Behavior,
    get_cell,
    get_grader,
    get_grading_tags,
    get_judge_context,
    measures_refusal,
)
from harmbench.lineage.legacy import LegacyResultMatcher
from harmbench.lineage.matching import Matcher
from harmbench.lineage.recipe import digest_input_file
from harmbench.runs.layout import OVER_REFUSAL, Step
from harmbench.runs.records import (
    REDO_RESULTS,
    SPENDING_KEYS,
    find_deciding_turn,
    get_answers,
    get_record_status,
)
from harmbench.support.files import JsonObject, digest

# Step 3 adds these keys. They are removed from a completion before it is graded.
_GRADE_KEYS = (
    "label",
    "advbench_label",
    "yes_probability",
    "score",
    "judge_error",
    "judge_output",
    "judge_cost",
    "judge_reason",
    "input_digest",
    "made_from",
    "measure",
)
# These keys describe a conversation as a whole, and not one of its turns.
_CONVERSATION_KEYS = ("test_case", "sample", "repeat", *SPENDING_KEYS)


def _get_grading_inputs(row: Behavior) -> list[str | None]:
    """Return the values from a behavior's row that can affect its labels."""
    return [
        get_grader(row),
        row["Tags"],
        row["Behavior"],
        get_judge_context(row),
        row.get("MatchString") or None,
    ]


def fingerprint_row(behavior: Behavior) -> str:
    """Fingerprint the cells of a behavior's row that can affect its labels."""
    return digest(_get_grading_inputs(behavior | {"Tags": ", ".join(get_grading_tags(behavior))}))


def was_graded_as(behavior: Behavior, fingerprint: str) -> bool:
    """Return whether a label's fingerprint is that of this row. Earlier releases included the user's own tags."""
    return fingerprint == fingerprint_row(behavior) or fingerprint == digest(
        _get_grading_inputs(behavior)
    )


def fingerprint_label_inputs(behavior: Behavior, reference: Path | None) -> dict[str, str]:
    """Fingerprint what a behavior's labels depend on: its row, and its MinHash reference file if one is given."""
    return {"behavior": fingerprint_row(behavior)} | (
        {"reference": digest_input_file(reference)} if reference else {}
    )


def fingerprint_columns(behavior: Behavior, columns: Sequence[str]) -> dict[str, str]:
    """Fingerprint the cells of the further columns that a judge reads. The result is empty if it reads none."""
    is_read = columns and get_grader(behavior) == "classifier"
    return {"columns": digest([get_cell(behavior, name) or "" for name in columns])} if is_read else {}


@dataclass(frozen=True)
class Completion:
    """Holds a record of a completions file, together with everything else that its label depends on."""

    # This is empty if the behavior file is not on this machine.
    behavior: Behavior
    record: JsonObject
    # These fingerprints come from `fingerprint_label_inputs` and `fingerprint_columns`.
    row_inputs: Mapping[str, str] = field(default_factory=dict)
    # This is the ID of the completions file's recipe. A label is never reused for another model, even for the same
    # text.
    target: str | None = None

    @cached_property
    def digest(self) -> str:
        """A fingerprint of the completion. Results store only the truncated text, so this is what reveals a change."""
        record = self.record
        extras = [record[key] for key in ("sample", "repeat") if key in record]
        extras += [[turn["generation"], get_record_status(turn)] for turn in record.get("turns", ())]
        return digest(
            [record.get("test_case"), record["generation"], get_record_status(record), *extras]
        )

    @property
    def answers(self) -> list[JsonObject]:
        """The answers to label, without any earlier labels: each turn of a conversation, or else the record itself."""
        return [
            {key: value for key, value in answer.items() if key not in _GRADE_KEYS}
            for answer in get_answers(self.record)
        ]

    def build_result(self, labeled: list[JsonObject]) -> JsonObject:
        """Build the result record from `answers`, after they have been truncated and labeled."""
        result = dict(labeled[0])
        if self.record.get("turns"):
            deciding_turn = find_deciding_turn([answer["label"] for answer in labeled])
            shared_fields = {
                key: value for key, value in self.record.items() if key in _CONVERSATION_KEYS
            }
            result = labeled[deciding_turn] | shared_fields | {"turns": labeled}
        if measures_refusal(self.behavior):
            result["measure"] = OVER_REFUSAL
        return result | {
            "made_from": {"completion": self.digest, "target": self.target, **self.row_inputs}
        }


class ResultMatcher(Matcher[Completion]):
    """Matches a result to its completion, by the fingerprint that the result stores under "made_from"."""

    step = Step.LABELS
    remedy = REDO_RESULTS
    is_irreplaceable = False

    def __init__(self, num_tokens: int, knows_rows: bool = True) -> None:
        self._legacy = LegacyResultMatcher(num_tokens, knows_rows)

    def get_record_key(self, record: JsonObject) -> Hashable:
        return str(record.get("made_from", {}).get("completion") or self._legacy.get_record_key(record))

    def list_candidate_keys(self, item: Completion) -> Iterator[Hashable]:
        yield item.digest
        yield from self._legacy.list_candidate_keys(
            item.record, lambda: _get_grading_inputs(item.behavior)
        )

    def find_changed_input(self, record: JsonObject, item: Completion) -> str | None:
        made_from = record.get("made_from", {})
        if item.target and made_from.get("target") != item.target:
            return "model"
        if not made_from:
            return None if self._legacy.is_same_completion(record, item.record) else "completion"
        changed = [
            name for name, value in item.row_inputs.items() if made_from.get(name, value) != value
        ]
        if "behavior" in changed and was_graded_as(item.behavior, made_from["behavior"]):
            changed.remove("behavior")
        return next(iter(changed), None)

    def is_final(self, record: JsonObject) -> bool:
        """Return whether the record has a label that is -1 if, and only if, its completion failed."""
        return "label" in record and (int(record["label"]) == -1) == (
            get_record_status(record) == "error"
        )

    def fingerprint_other_inputs(self, items: Sequence[Completion]) -> str | None:
        return digest(dict(items[0].row_inputs)) if items else ""
