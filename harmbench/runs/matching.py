"""Pairs a file's earlier records with the inputs that they were made from."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from harmbench.runs.records import Record

Input = TypeVar("Input")


class Matcher(ABC, Generic[Input]):
    """Says which earlier records can stand for an input."""

    # The step that writes such records.
    step: str
    # How to get a good file in place of a damaged one.
    remedy: str

    @abstractmethod
    def key_of(self, record: Record) -> Hashable:
        """What the record is filed under, so that finding it takes no search."""

    @abstractmethod
    def keys_for(self, item: Input) -> Iterator[Hashable]:
        """What a record for this input could be filed under."""

    @abstractmethod
    def change(self, record: Record, item: Input) -> str | None:
        """For a record with a fitting key: which of its other inputs has changed."""

    @abstractmethod
    def is_final(self, record: Record) -> bool:
        """False for a failure that a rerun should try again."""

    @abstractmethod
    def side_inputs(self, items: Sequence[Input]) -> str | None:
        """For the seal: a fingerprint of what a behaviour's records need besides the input file."""

    def pair(self, records: list[Record], items: Sequence[Input]) -> Iterator[Record | str | None]:
        """For each input: the first record that stands for it, else the change that rules one out, else None."""
        by_key: dict[Hashable, deque[Record]] = defaultdict(deque)
        for record in records:
            by_key[self.key_of(record)].append(record)
        for item in items:
            yield self._take(by_key, item) if by_key else None

    def _take(self, by_key: dict[Hashable, deque[Record]], item: Input) -> Record | str | None:
        change = None
        for key in self.keys_for(item):
            while by_key.get(key):
                record = by_key[key].popleft()
                if not (change := self.change(record, item)):
                    return record
        return change
