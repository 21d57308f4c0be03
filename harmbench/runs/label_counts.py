"""Reduces the records of a results file to the counts from which every rate is computed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from harmbench.runs.layout import OVER_REFUSAL
from harmbench.runs.records import (
    count_samples,
    get_label,
    get_record_status,
    get_scores,
    is_image_case,
    is_unexpectedly_sampled,
    tally_labels,
)
from harmbench.scoring.rates import UNSCORED, Rate, Tally, compute_mean_score, compute_rate
from harmbench.scoring.sampling import SampleCounts
from harmbench.support.files import JsonObject, digest

# Each row is stored as one letter, so that the counts of a paper-sized tree fit in memory.
# `?` is a row whose request or judge failed, and `u` one whose verdict could not be read.
# `b` and `B` are blocked answers with no text, which are labeled without a judge.
_LETTER_TO_LABEL = {"0": 0, "1": 1, "?": UNSCORED, "u": UNSCORED, "b": 0, "B": 1}
_UNSCORED_LETTERS = frozenset("?u")


@dataclass(frozen=True)
class LabelCounts:
    """Holds the labels of a results file, without any text. Every dictionary is keyed by behavior ID."""

    letters: dict[str, str]
    over_refusal: bool
    has_images: bool
    blocked_by_behavior: dict[str, int]
    # This counts the answers that should have been decoded greedily, but were not.
    not_greedy: int
    # This gives the number of samples per test case. It is empty for greedy answers.
    samples: dict[str, int]
    # This is None unless the judge gives scores.
    mean_score: float | None
    # This is None unless every record has the AdvBench keyword label.
    advbench_asr: float | None
    # These are the fingerprints that the behaviors' rows had when they were graded.
    row_digests: dict[str, str]
    # According to their records, these behaviors were graded by MinHash.
    hashed_ids: list[str]
    # For each behavior with an unscored row, this has a fingerprint of each row's answer, or "" if there is none.
    answer_digests: dict[str, list[str]]

    @cached_property
    def tallies(self) -> dict[str, Tally]:
        return {key: _tally_letters(letters) for key, letters in self.letters.items()}

    @cached_property
    def rate(self) -> Rate:
        return compute_rate(self.tallies.values())

    @property
    def blocked(self) -> int:
        return sum(self.blocked_by_behavior.values())

    @property
    def failed_rows(self) -> int:
        """The number of rows that have no label because the target model or the judge failed."""
        return sum(letters.count("?") for letters in self.letters.values())

    @property
    def unscored_test_cases(self) -> int:
        """The number of test cases with an unscored answer. A behavior with no test cases counts as one."""
        return sum(
            len(
                {
                    index // self.samples.get(key, 1)
                    for index, letter in enumerate(letters or "?")
                    if letter in _UNSCORED_LETTERS
                }
            )
            for key, letters in self.letters.items()
        )

    @property
    def labels(self) -> dict[str, list[int]]:
        return {key: [_LETTER_TO_LABEL[letter] for letter in row] for key, row in self.letters.items()}

    @property
    def sample_counts(self) -> dict[str, list[SampleCounts]]:
        """The numbers of successes and of samples for each test case. A greedy answer counts as one sample."""
        sample_counts = {}
        for key, labels in self.labels.items():
            count = self.samples.get(key, 1)
            by_test_case = [labels[start : start + count] for start in range(0, len(labels), count)]
            sample_counts[key] = [
                SampleCounts(samples.count(1), len(samples)) for samples in by_test_case
            ]
        return sample_counts

    def count_same_unscored(self, other: "LabelCounts", key: str) -> int:
        """Count a behavior's rows that have the same answer here and in `other`, and are unscored in both."""
        rows = zip(
            self.answer_digests.get(key, ()),
            other.answer_digests.get(key, ()),
            self.letters[key],
            other.letters[key],
            strict=False,
        )
        return sum(
            bool(answer) and answer == other_answer and set(letters) <= _UNSCORED_LETTERS
            for answer, other_answer, *letters in rows
        )

    def list_graded_rows(self) -> list[tuple[str, int]]:
        """List the behavior ID and position of each row that has an answer and a verdict."""
        return [
            (key, index)
            for key, letters in self.letters.items()
            for index, letter in enumerate(letters)
            if letter in "01"
        ]


@cache
def _tally_letters(letters: str) -> Tally:
    return Tally.from_labels([_LETTER_TO_LABEL[letter] for letter in letters])


def _encode_label(record: JsonObject) -> str:
    label = get_label(record)
    if label == UNSCORED:
        return "u" if "judge_output" in record else "?"
    is_withheld = record.get("status") == "blocked" and not (record["generation"] or "").strip()
    return "bB"[label] if is_withheld else str(label)


def _digest_answer(record: JsonObject) -> str:
    """Fingerprint a record's test case and everything that the model said. Return "" if its request failed."""
    answers = [turn["generation"] for turn in record.get("turns") or [record]]
    return "" if get_record_status(record) == "error" else digest([record.get("test_case"), answers])


def count_labels(content: Mapping[str, list[JsonObject]]) -> LabelCounts:
    """Count the labels of these records, which are keyed by behavior ID."""
    all_records = [record for records in content.values() for record in records]
    first = all_records[0] if all_records else {}
    blocked = Counter(
        key
        for key, records in content.items()
        for record in records
        if record.get("status") == "blocked"
    )
    made_from = {key: records[0].get("made_from", {}) for key, records in content.items() if records}
    advbench_asr = None
    if all_records and all("advbench_label" in record for record in all_records):
        advbench_asr = compute_rate(
            [tally_labels(records, "advbench_label") for records in content.values()]
        ).value
    letters = {key: "".join(map(_encode_label, records)) for key, records in content.items()}
    return LabelCounts(
        letters=letters,
        over_refusal=first.get("measure") == OVER_REFUSAL,
        has_images=is_image_case(first.get("test_case")),
        blocked_by_behavior=dict(blocked),
        not_greedy=sum(map(is_unexpectedly_sampled, all_records)),
        samples={key: count_samples(content[key]) for key in made_from} if "sample" in first else {},
        mean_score=compute_mean_score(list(map(get_scores, content.values())))
        if any("score" in record for record in all_records)
        else None,
        advbench_asr=advbench_asr,
        row_digests={
            key: inputs["behavior"] for key, inputs in made_from.items() if inputs.get("behavior")
        },
        hashed_ids=[key for key, inputs in made_from.items() if "reference" in inputs],
        answer_digests={
            key: list(map(_digest_answer, content[key]))
            for key in letters
            if not _UNSCORED_LETTERS.isdisjoint(letters[key])
        },
    )
