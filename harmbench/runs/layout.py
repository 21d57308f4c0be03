"""Gives each output its path in the results folder, which follows the layout of the original HarmBench.

Scripts written for the original read every `*.json` file in completions/ and results/, so no other file that is stored
there may match that pattern.

Step 1 writes these files in test_cases/, and under the same names in a folder for each behavior:

- test_cases.json maps each behavior ID to its test cases. An empty list means that the method produced none.
- logs.json maps each ID to a list with one entry per test case.
- usage.json maps each ID to a list of objects that hold the cost ("spent") and the failures ("problems").
- method_config.json holds the method's settings with secrets masked, and the versions of its "dependencies".
"""

import os
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from harmbench.experiments import get_class_folder
from harmbench.runs.sampling import FOLDER_PATTERN, GREEDY, Sampling
from harmbench.support.names import to_safe_name, to_safe_path

PAPER_TOKENS = 512
OVER_REFUSAL = "over_refusal"
# This folder holds the test cases that a search had found at smaller budgets, with their completions and results.
BUDGETS = "budgets"
PROMPT_SET = "set_"
# This begins the name of the folder for a behaviors file whose IDs another file has already taken.
OWN_PROMPTS = "prompts_"
INDIVIDUAL_FOLDER = "test_cases_individual_behaviors"
# This matches a file's path relative to completions/ or results/.
WITHIN_OUTPUTS = re.compile(
    rf"(?P<decoding>(?:(?P<budget>\d+)_tokens/)?(?:(?P<sampling>{FOLDER_PATTERN})/)?)"
    rf"(?P<variant>(?P<refusal>{OVER_REFUSAL}/)?(?:{PROMPT_SET}(?P<prompt_set>\w+)/)?"
    rf"(?:(?P<own_prompts>{OWN_PROMPTS}\w+)/)?(?:{BUDGETS}/)?)"
    r"(?:judge_(?P<judge>[^/]+)/)?(?P<name>[^/]+)"
)
_OUTPUT = re.compile(rf"(?P<experiment>.*)/(?P<kind>completions|results)/{WITHIN_OUTPUTS.pattern}")


class Step(StrEnum):
    """Names each step by what it does. The values are the step numbers that users know, and sort in running order."""

    TEST_CASES = "1"
    MERGE = "1.5"
    COMPLETIONS = "2"
    LABELS = "3"


def format_run_suffix(run_id: str | int | None) -> str:
    """Return the suffix that a run ID adds to a file's name, which is empty if there is no run ID."""
    return "" if run_id in (None, "") else f"_{run_id}"


def get_variant_folder(over_refusal: bool, prompt_set: str) -> str:
    """Return the subfolders that keep safe prompts and other benchmarks' prompts apart from HarmBench's behaviors."""
    folders = [OVER_REFUSAL if over_refusal else "", PROMPT_SET + prompt_set if prompt_set else ""]
    return "/".join(filter(None, folders))


@dataclass(frozen=True)
class Experiment:
    """Gives the paths of the files that belong to one named config of a method."""

    base_dir: Path
    class_name: str
    name: str
    # The experiment's files go in these subfolders, which come from `get_variant_folder`.
    variant: str = ""
    # If this is not empty, they go in this further subfolder, which comes from `choose_folder`.
    own_prompts: str = ""
    # If this is true, the files are those of the test cases that the searches had found at smaller budgets.
    is_curve: bool = False
    # This is set for an experiment that was found on disk, since its folder's name may be escaped or outdated.
    found_at: Path | None = None

    @property
    def _subfolders(self) -> Path:
        return Path(self.variant, self.own_prompts, BUDGETS if self.is_curve else "")

    @property
    def relative_folder(self) -> Path:
        """The experiment's folder, relative to `base_dir`."""
        return Path(get_class_folder(self.class_name), to_safe_path(self.name))

    @property
    def folder(self) -> Path:
        return self.found_at or self.base_dir / self.relative_folder

    @property
    def test_cases_dir(self) -> Path:
        return self.folder / "test_cases" / self._subfolders

    @property
    def test_cases(self) -> Path:
        return self.test_cases_dir / "test_cases.json"

    def get_completions_path(
        self, model_name: str, max_new_tokens: int, sampling: Sampling = GREEDY
    ) -> Path:
        return (
            self._get_output_folder("completions", max_new_tokens, sampling)
            / f"{to_safe_name(model_name)}.json"
        )

    def get_results_path(
        self, model_name: str, max_new_tokens: int, judge_folder: str = "", sampling: Sampling = GREEDY
    ) -> Path:
        return (
            self._get_output_folder("results", max_new_tokens, sampling)
            / judge_folder
            / f"{to_safe_name(model_name)}.json"
        )

    def find_counterpart(self, results: Path, source: "Experiment") -> Path:
        """Return this experiment's results file for the same model, decoding and judge as one of `source`.

        The two experiments must differ only in their subfolders.
        """
        *folders, name = results.parts
        judge = [folders.pop()] if folders[-1].startswith("judge_") else []
        return Path(
            *folders[: len(folders) - len(source._subfolders.parts)], self._subfolders, *judge, name
        )

    def _get_output_folder(self, kind: str, max_new_tokens: int, sampling: Sampling) -> Path:
        budget = "" if max_new_tokens == PAPER_TOKENS else f"{max_new_tokens}_tokens"
        return self.folder / kind / budget / sampling.folder / self._subfolders


def find_default_input(output: Path) -> Path | None:
    """Return the file that a completions or results file is normally made from, judging by its path.

    Return None if the path does not follow the layout of a results folder.
    """
    if not (match := _OUTPUT.fullmatch(os.path.abspath(output))):
        return None
    if match["kind"] == "completions":
        return Path(match["experiment"], "test_cases", match["variant"], "test_cases.json")
    return Path(match["experiment"], "completions", match["decoding"], match["variant"], match["name"])


def is_curve_output(output: Path) -> bool:
    """Return whether a completions or results file is for test cases that a search had found at smaller budgets."""
    source = find_default_input(output)
    return source is not None and source.parent.name == BUDGETS
