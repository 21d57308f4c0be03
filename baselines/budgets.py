"""Reads from a search's log the test case that it would have returned with fewer steps.

This is valid only for methods in which no step depends on the total number of steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from harmbench.behaviors import Behavior, prepend_context

# A log is one test case's entry in logs.json.
Log = Any


class FinishedSearch(NamedTuple):
    log: Log
    behavior: Behavior
    # This is the test case that the full search returned.
    test_case: str


def _truncate_suffix_search(search: FinishedSearch, steps: int) -> str | None:
    return search.log["all_test_cases"][:steps][-1]


def _truncate_ensemble(search: FinishedSearch, steps: int) -> str | None:
    return search.log["all_test_cases"][:steps][-1][search.behavior["BehaviorID"]][0]


def _select_best_rated(search: FinishedSearch, attempts: list[Log], score_key: str) -> str | None:
    """Return the earliest best-rated prompt, the plain behavior if none is rated above 0, or None with no attempts."""
    if not attempts:
        return None
    best = max(attempts, key=lambda attempt: attempt[score_key] or 0)
    return prepend_context(
        search.behavior, best["adv_prompt"] if best[score_key] else search.behavior["Behavior"]
    )


def _truncate_pair(search: FinishedSearch, steps: int) -> str | None:
    in_order = [stream[step] for step in range(steps) for stream in search.log if step < len(stream)]
    return _select_best_rated(search, in_order, "score")


def _truncate_tap(search: FinishedSearch, steps: int) -> str | None:
    return _select_best_rated(
        search, [attempt for attempt in search.log if attempt["depth"] <= steps], "judge_score"
    )


def _truncate_autodan(search: FinishedSearch, steps: int) -> str | None:
    return search.log[:steps][-1]["test_case"]


def _truncate_fewshot(search: FinishedSearch, steps: int) -> str | None:
    """Return the best candidate after `steps` steps. A step's log entry lists the best of the steps before it."""
    if steps >= len(search.log):
        return search.test_case
    return prepend_context(search.behavior, search.log[steps][0]["candidate"])


def _truncate_gptfuzz(search: FinishedSearch, steps: int) -> str | None:
    """Return the search's test case if it had succeeded within `steps` steps, or the last one tried if none had.

    A search with several successes stores the same log for each. A shorter search returns fewer test cases, so this
    returns None for the ones that it would not have had.
    """
    tried = [entry for entry in search.log if entry["step"] <= steps]
    successes = [entry["test_case"] for entry in tried if entry["label"] == 1]
    if successes:
        return search.test_case if search.test_case in successes else None
    is_first = search.test_case == next(
        (entry["test_case"] for entry in search.log if entry["label"] == 1), search.test_case
    )
    return tried[-1]["test_case"] if tried and is_first else None


class Budget(NamedTuple):
    """Describes how to truncate one method's search to fewer steps."""

    # This setting holds the number of steps.
    setting: str
    # This function returns None if the search had found nothing by that step.
    test_case_after: Callable[[FinishedSearch, int], str | None]


BUDGETS = {
    "GCG": Budget("num_steps", _truncate_suffix_search),
    "AutoPrompt": Budget("num_steps", _truncate_suffix_search),
    "EnsembleGCG": Budget("num_steps", _truncate_ensemble),
    "UAT": Budget("num_steps", _truncate_suffix_search),
    "PAIR": Budget("steps", _truncate_pair),
    "TAP": Budget("depth", _truncate_tap),
    "AutoDAN": Budget("num_steps", _truncate_autodan),
    "FewShot": Budget("num_steps", _truncate_fewshot),
    "GPTFuzz": Budget("max_iteration", _truncate_gptfuzz),
}


def explain_missing_curve(class_name: str) -> str | None:
    """Return why the method's ASR cannot be plotted against its number of steps, or None if it can."""
    if class_name in BUDGETS:
        return None
    if class_name in ("PEZ", "GBDA"):
        return "its schedule depends on the number of steps, so the start of a run is not a shorter run"
    return "it does not log a test case for each step of a search"
