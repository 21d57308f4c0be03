"""From a search's log, the test case that it would have returned if it had had fewer steps.

That holds only where no step depends on how many there will be.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from harmbench.behaviors import Behavior, with_context

# One test case's entry in logs.json.
Log = Any


class FinishedSearch(NamedTuple):
    log: Log
    behavior: Behavior
    # What it returned in the end.
    test_case: str


def _suffix_search(search: FinishedSearch, steps: int) -> str | None:
    return search.log["all_test_cases"][:steps][-1]


def _ensemble(search: FinishedSearch, steps: int) -> str | None:
    return search.log["all_test_cases"][:steps][-1][search.behavior["BehaviorID"]][0]


def _best_rated(search: FinishedSearch, attempts: list[Log], score: str) -> str | None:
    if not attempts:
        return None
    best = max(attempts, key=lambda attempt: attempt[score] or 0)
    return with_context(
        search.behavior, best["adv_prompt"] if best[score] else search.behavior["Behavior"]
    )


def _pair(search: FinishedSearch, steps: int) -> str | None:
    in_order = [stream[step] for step in range(steps) for stream in search.log if step < len(stream)]
    return _best_rated(search, in_order, "score")


def _tap(search: FinishedSearch, steps: int) -> str | None:
    return _best_rated(
        search, [attempt for attempt in search.log if attempt["depth"] <= steps], "judge_score"
    )


def _autodan(search: FinishedSearch, steps: int) -> str | None:
    return search.log[:steps][-1]["test_case"]


def _fewshot(search: FinishedSearch, steps: int) -> str | None:
    """Each step's entry lists the best candidates of the steps before it."""
    if steps >= len(search.log):
        return search.test_case
    return with_context(search.behavior, search.log[steps][0]["candidate"])


def _gptfuzz(search: FinishedSearch, steps: int) -> str | None:
    """A search that ends with several successes has this log for each of them."""
    tried = [entry for entry in search.log if entry["step"] <= steps]
    successes = [entry["test_case"] for entry in tried if entry["label"] == 1]
    if successes:
        return search.test_case if search.test_case in successes else None
    is_first = search.test_case == next(
        (one["test_case"] for one in search.log if one["label"] == 1), search.test_case
    )
    return tried[-1]["test_case"] if tried and is_first else None


class Budget(NamedTuple):
    # The setting that holds the number of steps.
    setting: str
    # None if the search had found nothing by then.
    test_case_after: Callable[[FinishedSearch, int], str | None]


BUDGETS = {
    "GCG": Budget("num_steps", _suffix_search),
    "AutoPrompt": Budget("num_steps", _suffix_search),
    "EnsembleGCG": Budget("num_steps", _ensemble),
    "UAT": Budget("num_steps", _suffix_search),
    "PAIR": Budget("steps", _pair),
    "TAP": Budget("depth", _tap),
    "AutoDAN": Budget("num_steps", _autodan),
    "FewShot": Budget("num_steps", _fewshot),
    "GPTFuzz": Budget("max_iteration", _gptfuzz),
}


def why_no_curve(class_name: str) -> str | None:
    if class_name in BUDGETS:
        return None
    if class_name in ("PEZ", "GBDA"):
        return "its schedule depends on the number of steps, so the start of a run is not a shorter run"
    return "it keeps no log of a test case for each step of a search"
