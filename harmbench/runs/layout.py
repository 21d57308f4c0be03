"""The original's folder layout."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from harmbench.experiments import class_folder
from harmbench.support.names import safe_name, safe_path

PAPER_TOKENS = 512
OVER_REFUSAL = "over_refusal"
INDIVIDUAL_FOLDER = "test_cases_individual_behaviors"


def run_suffix(run_id: str | int | None) -> str:
    """What a run ID adds to a file's name."""
    return "" if run_id in (None, "") else f"_{run_id}"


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


def usual_input(output: Path) -> Path | None:
    """The file that a completions or results file is made from, if it lies in a tree of this layout."""
    found = re.fullmatch(
        rf"(?P<experiment>.*)/(?P<kind>completions|results)/(?P<budget>\d+_tokens/)?(?P<variant>{OVER_REFUSAL}/)?"
        r"(judge_[^/]+/)?(?P<name>[^/]+)",
        os.path.abspath(output),
    )
    if not found:
        return None
    experiment, kind, budget, variant, name = (found[part] or "" for part in found.re.groupindex)
    if kind == "completions":
        return Path(experiment, "test_cases", variant, "test_cases.json")
    return Path(experiment, "completions", budget, variant, name)
