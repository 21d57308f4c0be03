"""Matches the records that a file already has to the current inputs, so that a rerun can reuse them."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from harmbench.lineage.recipe import digest_input_file
from harmbench.runs.conversations import get_user_turns
from harmbench.runs.layout import Step
from harmbench.runs.records import REDO_COMPLETIONS, TestCase, count_samples, get_record_status
from harmbench.support.files import JsonObject, to_json
from harmbench.support.images import IMAGES_FOLDER, resolve_inside

Input = TypeVar("Input")


class Match(NamedTuple):
    """Holds the record that can be reused for an input.

    If there is none, `record` is None, and `change` names the changed input that ruled one out, if any did.
    """

    record: JsonObject | None = None
    change: str | None = None


class Matcher(ABC, Generic[Input]):
    """Decides which earlier records can be reused for an input. Steps 2 and 3 each have a subclass."""

    # This step writes the records.
    step: Step
    # This sentence tells the user how to replace a damaged file.
    remedy: str
    # If this is true, a lost record could not be made again. It is then never discarded without a copy, and one that
    # was edited by hand is kept as unverified. Otherwise an edited record is made again.
    is_irreplaceable: bool

    @abstractmethod
    def get_record_key(self, record: JsonObject) -> Hashable:
        """Return the key under which a record is indexed, so that it can be found without a search."""

    @abstractmethod
    def list_candidate_keys(self, item: Input) -> Iterator[Hashable]:
        """Yield each key that a record for this input could have, in the order in which to try them."""

    @abstractmethod
    def find_changed_input(self, record: JsonObject, item: Input) -> str | None:
        """Given a record whose key matches, return the name of another input that has changed, or None."""

    @abstractmethod
    def is_final(self, record: JsonObject) -> bool:
        """Return whether a record is finished, as opposed to a failure that a rerun should retry."""

    @abstractmethod
    def fingerprint_other_inputs(self, items: Sequence[Input]) -> str | None:
        """Fingerprint what one behavior's records depend on besides the input file, for the `Checksums`.

        Return "" if they depend on nothing else, and None if they must be compared row by row every time.
        """

    def expand_inputs(self, items: Sequence[Input], saved: list[JsonObject]) -> Sequence[Input]:
        """Return one input for each record that a behavior should have, given its saved records."""
        return items

    def find_conflicts(self, records: Iterable[JsonObject]) -> list[str]:
        """Return the reasons why these records cannot share a file with this run's, whatever the manifest says."""
        return []

    def pair(self, records: list[JsonObject], items: Sequence[Input]) -> Iterator[Match]:
        """Yield a match for each input, in order. Each record is used at most once."""
        by_key: dict[Hashable, deque[JsonObject]] = defaultdict(deque)
        for record in records:
            by_key[self.get_record_key(record)].append(record)
        for item in items:
            yield self._pop_match(by_key, item) if by_key else Match()

    def _pop_match(self, by_key: dict[Hashable, deque[JsonObject]], item: Input) -> Match:
        """Remove candidate records from `by_key` until one is valid for the input, and return the match."""
        change = None
        for key in self.list_candidate_keys(item):
            while by_key.get(key):
                record = by_key[key].popleft()
                if not (change := self.find_changed_input(record, item)):
                    return Match(record)
        return Match(change=change)


def digest_test_case_image(test_case: TestCase, test_cases_path: Path | None) -> str | None:
    """Return the fingerprint of a test case's image, or None if it has none or the image is not on this machine."""
    if not (isinstance(test_case, list) and test_cases_path):
        return None
    image = resolve_inside(test_cases_path.parent / IMAGES_FOLDER, test_case[0])
    return digest_input_file(image) if image.is_file() else None


class CompletionKey(NamedTuple):
    """Identifies the request that one record of a completions file answers.

    It is hashed into the seed of each sample, so its fields and their order must not change.
    """

    test_case: TestCase
    # This is the index of the sample, or None for a greedy answer.
    sample: int | None = None
    # This counts the identical test cases earlier in the behavior's list. Each duplicate gets its own samples.
    repeat: int = 0

    @property
    def num_turns(self) -> int:
        """The number of answers that the target model has to give for this test case."""
        return max(1, len(get_user_turns(self.test_case)))

    def to_record_fields(self) -> JsonObject:
        """Return the fields that store this key in a record."""
        numbers = {} if self.sample is None else {"sample": self.sample}
        return {"test_case": self.test_case} | numbers | ({"repeat": self.repeat} if self.repeat else {})


class CompletionMatcher(Matcher[CompletionKey]):
    """Matches a completion to its test case and sample index."""

    step = Step.COMPLETIONS
    remedy = REDO_COMPLETIONS
    is_irreplaceable = True

    def __init__(self, test_cases_path: Path | None, samples: int | None = None) -> None:
        """Create a matcher. `samples` is 0 for greedy answers, and None to accept whatever the file holds."""
        self._test_cases_path = test_cases_path
        self._samples = samples

    def expand_inputs(
        self, items: Sequence[CompletionKey], saved: list[JsonObject]
    ) -> Sequence[CompletionKey]:
        """Return a key for each sample of each test case. Finished samples count even if fewer are requested."""
        if self._samples is None:
            count = count_samples(saved)
        else:
            count = self._samples and max(self._samples, self._count_finished_samples(saved))
        if not count:
            return items
        seen, keys = Counter[str](), []
        for item in items:
            text = to_json(item.test_case)
            keys += [CompletionKey(item.test_case, sample, seen[text]) for sample in range(count)]
            seen[text] += 1
        return keys

    def _count_finished_samples(self, saved: list[JsonObject]) -> int:
        """Return how many samples every test case has before its first failed one."""
        failed = [record.get("sample", 0) for record in saved if not self.is_final(record)]
        return min(failed, default=count_samples(saved))

    def find_conflicts(self, records: Iterable[JsonObject]) -> list[str]:
        if self._samples is None or all(
            ("sample" in record) == bool(self._samples) for record in records
        ):
            return []
        return [
            "its answers are greedy, and these are sampled"
            if self._samples
            else "its answers are sampled"
        ]

    def get_record_key(self, record: JsonObject) -> Hashable:
        test_case = record.get("test_case")
        text = test_case if isinstance(test_case, str) else (to_json(test_case),)
        return text, record.get("sample"), str(record.get("repeat", 0))

    def list_candidate_keys(self, item: CompletionKey) -> Iterator[Hashable]:
        yield self.get_record_key(item.to_record_fields())

    def find_changed_input(self, record: JsonObject, item: CompletionKey) -> str | None:
        recorded_digest = record.get("made_from", {}).get("image")
        current_digest = recorded_digest and digest_test_case_image(
            item.test_case, self._test_cases_path
        )
        return "image" if recorded_digest and current_digest not in (None, recorded_digest) else None

    def is_final(self, record: JsonObject) -> bool:
        return get_record_status(record) != "error"

    def fingerprint_other_inputs(self, items: Sequence[CompletionKey]) -> str | None:
        """Return None for image test cases. There are few of them, so their images are checked every time."""
        return None if any(isinstance(item.test_case, list) for item in items) else ""
