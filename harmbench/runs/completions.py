"""When an earlier completion still holds."""

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from harmbench.runs.lineage import content_digest
from harmbench.runs.matching import Matcher
from harmbench.runs.records import REDO_COMPLETIONS, Record, TestCase, status_of
from harmbench.support.files import to_json
from harmbench.support.images import IMAGES_FOLDER, inside


def image_digest(test_case: TestCase, test_cases_path: Path | None) -> str | None:
    """None for text, and for an image that is not on this machine."""
    if isinstance(test_case, str) or not test_cases_path:
        return None
    image = inside(test_cases_path.parent / IMAGES_FOLDER, test_case[0])
    return content_digest(image) if image.is_file() else None


class CompletionMatcher(Matcher[TestCase]):
    step = "2"
    remedy = REDO_COMPLETIONS

    def __init__(self, test_cases_path: Path | None) -> None:
        self._test_cases_path = test_cases_path

    def key_of(self, record: Record) -> Hashable:
        test_case = record.get("test_case")
        return test_case if isinstance(test_case, str) else (to_json(test_case),)

    def keys_for(self, item: TestCase) -> Iterator[Hashable]:
        yield self.key_of({"test_case": item})

    def change(self, record: Record, item: TestCase) -> str | None:
        shown = record.get("made_from", {}).get("image")
        return "image" if shown and image_digest(item, self._test_cases_path) not in (None, shown) else None

    def is_final(self, record: Record) -> bool:
        return status_of(record) != "error"

    def side_inputs(self, items: Sequence[TestCase]) -> str | None:
        """Images are few, and are looked at every time."""
        return "" if all(isinstance(item, str) for item in items) else None
