"""The original's folder layout."""

import re
from dataclasses import dataclass
from pathlib import Path

from harmbench.files import digest

PAPER_TOKENS = 512
OVER_REFUSAL = "over_refusal"
INDIVIDUAL_FOLDER = "test_cases_individual_behaviors"

_LONGEST_NAME_BYTES = 200


def _is_plain_name(name: str) -> bool:
    # "~" marks the names that we make up, and ".json" could collide with a behaviour's own files.
    return name not in ("", ".", "..") and name.isprintable() and not re.search(r"[\\~]|\.json$", name)


def safe_name(name: str) -> str:
    """One file name for any text: the text itself where possible, and never the same for two texts."""
    if "/" not in name and _is_plain_name(name) and len(name.encode()) <= _LONGEST_NAME_BYTES:
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:60]}~{digest(name)}"


def safe_path(name: str) -> str:
    """Like `safe_name`, but harmless slashes make sub-folders, as they do in the original's trees."""
    if all(map(_is_plain_name, name.split("/"))) and len(name.encode()) <= _LONGEST_NAME_BYTES:
        return name
    return safe_name(name)


def run_suffix(run_id: str | int | None) -> str:
    return "" if run_id in (None, "") else f"_{run_id}"


def class_folder(class_name: str) -> str:
    """`package.module:Class` is filed under `Class`."""
    return safe_name(class_name.rpartition(":")[2])


@dataclass(frozen=True)
class Experiment:
    base_dir: Path
    class_name: str
    name: str
    # OVER_REFUSAL for the safe prompts, whose files go in sub-folders of that name.
    variant: str = ""

    @property
    def relative(self) -> Path:
        return Path(class_folder(self.class_name), safe_path(self.name))

    @property
    def folder(self) -> Path:
        return self.base_dir / self.relative

    @property
    def test_cases_dir(self) -> Path:
        return self.folder / "test_cases" / self.variant

    @property
    def test_cases(self) -> Path:
        return self.test_cases_dir / "test_cases.json"

    def completions(self, model_name: str, max_new_tokens: int) -> Path:
        return self._for_budget("completions", max_new_tokens) / f"{safe_name(model_name)}.json"

    def results(self, model_name: str, max_new_tokens: int, judge_folder: str = "") -> Path:
        return self._for_budget("results", max_new_tokens) / judge_folder / f"{safe_name(model_name)}.json"

    def _for_budget(self, kind: str, max_new_tokens: int) -> Path:
        budget = "" if max_new_tokens == PAPER_TOKENS else f"{max_new_tokens}_tokens"
        return self.folder / kind / budget / self.variant
