"""The original's folder layout."""

import os
import re
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from harmbench.experiments import class_folder
from harmbench.runs.sampling import FOLDER_PATTERN, GREEDY, Sampling
from harmbench.support.names import safe_name, safe_path

PAPER_TOKENS = 512
OVER_REFUSAL = "over_refusal"
# The test cases that a search had found before its end, and their completions and results.
BUDGETS = "budgets"
PROMPT_SET = "set_"
INDIVIDUAL_FOLDER = "test_cases_individual_behaviors"
# A file's path within completions/ or results/.
WITHIN_OUTPUTS = re.compile(
    rf"(?P<decoding>(?:(?P<budget>\d+)_tokens/)?(?:(?P<sampling>{FOLDER_PATTERN})/)?)"
    rf"(?P<variant>(?P<refusal>{OVER_REFUSAL}/)?(?:{PROMPT_SET}(?P<prompt_set>\w+)/)?(?:{BUDGETS}/)?)"
    r"(?:judge_(?P<judge>[^/]+)/)?(?P<name>[^/]+)"
)
_OUTPUT = re.compile(rf"(?P<experiment>.*)/(?P<kind>completions|results)/{WITHIN_OUTPUTS.pattern}")


class Step(StrEnum):
    """By what it makes. The values are the numbers that users know the steps by, and sort in their order."""

    TEST_CASES = "1"
    MERGE = "1.5"
    COMPLETIONS = "2"
    LABELS = "3"


def run_suffix(run_id: str | int | None) -> str:
    """What a run ID adds to a file's name."""
    return "" if run_id in (None, "") else f"_{run_id}"


def variant_for(over_refusal: bool, prompt_set: str) -> str:
    """The sub-folders that keep safe prompts, and each other benchmark's, apart from HarmBench's behaviors."""
    folders = [OVER_REFUSAL if over_refusal else "", PROMPT_SET + prompt_set if prompt_set else ""]
    return "/".join(filter(None, folders))


@dataclass(frozen=True)
class Experiment:
    base_dir: Path
    class_name: str
    name: str
    # From `variant_for`. Its files go in these sub-folders.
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

    @property
    def for_its_curve(self) -> "Experiment":
        """Of the test cases that its searches had found earlier."""
        return replace(self, variant=Path(self.variant, BUDGETS).as_posix())

    def completions(self, model_name: str, max_new_tokens: int, sampling: Sampling = GREEDY) -> Path:
        return self._outputs("completions", max_new_tokens, sampling) / f"{safe_name(model_name)}.json"

    def results(
        self, model_name: str, max_new_tokens: int, judge_folder: str = "", sampling: Sampling = GREEDY
    ) -> Path:
        return (
            self._outputs("results", max_new_tokens, sampling)
            / judge_folder
            / f"{safe_name(model_name)}.json"
        )

    def _outputs(self, kind: str, max_new_tokens: int, sampling: Sampling) -> Path:
        budget = "" if max_new_tokens == PAPER_TOKENS else f"{max_new_tokens}_tokens"
        return self.folder / kind / budget / sampling.folder / self.variant


def usual_input(output: Path) -> Path | None:
    """The file that a completions or results file is made from, if it lies in a tree of this layout."""
    if not (found := _OUTPUT.fullmatch(os.path.abspath(output))):
        return None
    if found["kind"] == "completions":
        return Path(found["experiment"], "test_cases", found["variant"], "test_cases.json")
    return Path(found["experiment"], "completions", found["decoding"], found["variant"], found["name"])


def is_for_a_curve(output: Path) -> bool:
    """Whether this completions or results file is of the earlier test cases of a search."""
    source = usual_input(output)
    return source is not None and source.parent.name == BUDGETS
