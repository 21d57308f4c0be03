"""Pairs a file's earlier records with the inputs that they were made from."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from harmbench.lineage.recipe import content_digest
from harmbench.runs.conversations import turns_of
from harmbench.runs.layout import Step
from harmbench.runs.records import REDO_COMPLETIONS, TestCase, samples_in, status_of
from harmbench.support.files import JsonObject, to_json
from harmbench.support.images import IMAGES_FOLDER, inside

Input = TypeVar("Input")


class Match(NamedTuple):
    """The first record that stands for an input, or else the change that rules one out."""

    record: JsonObject | None = None
    change: str | None = None


class Matcher(ABC, Generic[Input]):
    """Says which earlier records can stand for an input."""

    # The step that writes such records.
    step: Step
    # How to get a good file in place of a damaged one.
    remedy: str
    # Whether records that were edited by hand are kept, as unverified. Otherwise they are made again.
    keeps_edits: bool

    @abstractmethod
    def key_of(self, record: JsonObject) -> Hashable:
        """What the record is filed under, so that finding it takes no search."""

    @abstractmethod
    def keys_for(self, item: Input) -> Iterator[Hashable]:
        """What a record for this input could be filed under."""

    @abstractmethod
    def change(self, record: JsonObject, item: Input) -> str | None:
        """For a record with a fitting key: which of its other inputs has changed."""

    @abstractmethod
    def is_final(self, record: JsonObject) -> bool:
        """False for a failure that a rerun should try again."""

    @abstractmethod
    def side_inputs(self, items: Sequence[Input]) -> str | None:
        """For the seal: a fingerprint of what a behavior's records need besides the input file."""

    def expanded(self, items: Sequence[Input], saved: list[JsonObject]) -> Sequence[Input]:
        """One input for each record that a behavior should have."""
        return items

    def conflicts(self, records: Iterable[JsonObject]) -> list[str]:
        """Why these records and this run's cannot share a file, whatever their manifest says."""
        return []

    def pair(self, records: list[JsonObject], items: Sequence[Input]) -> Iterator[Match]:
        """A match for each input."""
        by_key: dict[Hashable, deque[JsonObject]] = defaultdict(deque)
        for record in records:
            by_key[self.key_of(record)].append(record)
        for item in items:
            yield self._take(by_key, item) if by_key else Match()

    def _take(self, by_key: dict[Hashable, deque[JsonObject]], item: Input) -> Match:
        change = None
        for key in self.keys_for(item):
            while by_key.get(key):
                record = by_key[key].popleft()
                if not (change := self.change(record, item)):
                    return Match(record)
        return Match(change=change)


def image_digest(test_case: TestCase, test_cases_path: Path | None) -> str | None:
    """None for text, and for an image that is not on this machine."""
    if not (isinstance(test_case, list) and test_cases_path):
        return None
    image = inside(test_cases_path.parent / IMAGES_FOLDER, test_case[0])
    return content_digest(image) if image.is_file() else None


class CompletionKey(NamedTuple):
    """What one record of a completions file answers."""

    test_case: TestCase
    # None for a greedy answer.
    sample: int | None = None
    # How often the same test case stands before this one. Each of them gets samples of its own.
    repeat: int = 0

    @property
    def turns(self) -> int:
        """How many answers it takes."""
        return max(1, len(turns_of(self.test_case)))

    def fields(self) -> JsonObject:
        """As its record holds it."""
        numbers = {} if self.sample is None else {"sample": self.sample}
        return {"test_case": self.test_case} | numbers | ({"repeat": self.repeat} if self.repeat else {})


class CompletionMatcher(Matcher[CompletionKey]):
    step = Step.COMPLETIONS
    remedy = REDO_COMPLETIONS
    keeps_edits = True

    def __init__(self, test_cases_path: Path | None, samples: int | None = None) -> None:
        """`samples` is 0 for greedy answers, and None for whatever the file holds."""
        self._test_cases_path = test_cases_path
        self._samples = samples

    def expanded(
        self, items: Sequence[CompletionKey], saved: list[JsonObject]
    ) -> Sequence[CompletionKey]:
        """Asking for fewer samples than there are loses none."""
        if self._samples == 0 or not (count := max(self._samples or 0, samples_in(saved))):
            return items
        seen, asked = Counter[str](), []
        for item in items:
            text = to_json(item.test_case)
            asked += [CompletionKey(item.test_case, sample, seen[text]) for sample in range(count)]
            seen[text] += 1
        return asked

    def conflicts(self, records: Iterable[JsonObject]) -> list[str]:
        if self._samples is None or all(
            ("sample" in record) == bool(self._samples) for record in records
        ):
            return []
        return [
            "its answers are greedy, and these are sampled"
            if self._samples
            else "its answers are sampled"
        ]

    def key_of(self, record: JsonObject) -> Hashable:
        test_case = record.get("test_case")
        text = test_case if isinstance(test_case, str) else (to_json(test_case),)
        return text, record.get("sample"), str(record.get("repeat", 0))

    def keys_for(self, item: CompletionKey) -> Iterator[Hashable]:
        yield self.key_of(item.fields())

    def change(self, record: JsonObject, item: CompletionKey) -> str | None:
        shown = record.get("made_from", {}).get("image")
        return (
            "image"
            if shown and image_digest(item.test_case, self._test_cases_path) not in (None, shown)
            else None
        )

    def is_final(self, record: JsonObject) -> bool:
        return status_of(record) != "error"

    def side_inputs(self, items: Sequence[CompletionKey]) -> str | None:
        """Images are few, and are looked at every time."""
        return None if any(isinstance(item.test_case, list) for item in items) else ""
