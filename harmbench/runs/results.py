"""A results file: which completions it has to answer for, and when an earlier label still holds."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harmbench.behaviors import Behavior, grader_of, judge_context, measures_refusal
from harmbench.runs.layout import OVER_REFUSAL
from harmbench.runs.provenance import Settings
from harmbench.runs.records import REDO_RESULTS, Record, status_of
from harmbench.runs.run_file import RunFile
from harmbench.support.files import digest

_GRADE_KEYS = (
    "label",
    "advbench_label",
    "yes_probability",
    "judge_error",
    "judge_output",
    "judge_cost",
    "input_digest",
    "measure",
)


@dataclass(frozen=True)
class Completion:
    behavior: Behavior
    record: Record

    @cached_property
    def input_digest(self) -> str:
        """Results keep only the clipped text, so this is how a changed completion or row is noticed."""
        row = self.behavior
        graded_by = [grader_of(row), row["Tags"], row["Behavior"], judge_context(row), row.get("MatchString") or None]
        return digest([self.record.get("test_case"), self.record["generation"], status_of(self.record), graded_by])

    def result(self, clipped: str) -> Record:
        """The result record, before it is labelled."""
        kept = {key: value for key, value in self.record.items() if key not in _GRADE_KEYS}
        kept |= {"measure": OVER_REFUSAL} if measures_refusal(self.behavior) else {}
        return kept | {"generation": clipped, "status": status_of(self.record), "input_digest": self.input_digest}


def _is_clip_of(clipped: str, generation: str, num_tokens: int) -> bool:
    # Decoding can change spaces. A text shorter than the budget was not cut, so it must be all there is.
    short, full = "".join(clipped.split()), "".join(generation.split())
    return short == full or (full.startswith(short) and len(clipped) >= num_tokens - 2)


def open_results(
    path: Path, completions: dict[str, list[Completion]], settings: Settings, num_tokens: int, overwrite: bool = False
) -> RunFile[Completion]:
    def answers(result: Record, completion: Completion) -> bool:
        failed = status_of(completion.record) == "error"
        # -1 is final for an error, and only for an error.
        if "label" not in result or (int(result["label"]) == -1) != failed:
            return False
        if "input_digest" in result:
            return result["input_digest"] == completion.input_digest
        return result.get("test_case") == completion.record.get("test_case") and _is_clip_of(
            result["generation"] or "", completion.record["generation"] or "", num_tokens
        )

    settings = settings | {"num_tokens": num_tokens}
    return RunFile(path, completions, answers, settings, remedy=REDO_RESULTS, overwrite=overwrite)
