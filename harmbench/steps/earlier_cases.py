"""Implements --budgets, which measures how an attack's success grows with its number of steps.

A budget is a share of a search's steps, such as 0.25. Step 1's logs tell which test case each search had found by
each budget. Those earlier test cases are saved as a set of their own, so that steps 2 and 3 can score them. The set
holds each text once, and leaves out those that the final set has. An index beside it maps each budget to its texts.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from baselines import get_traits
from baselines.budgets import BUDGETS, FinishedSearch, explain_missing_curve
from harmbench.behaviors import Behavior
from harmbench.errors import UserError
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.saved_test_cases import REDO_STEP_1, Part, SavedTestCases
from harmbench.runs import layout
from harmbench.support.config_files import Config
from harmbench.support.digests import digest_file
from harmbench.support.files import read_json, write_json

# A cost is the number of queries to the target and the number of FLOPs. None means unknown.
Cost = tuple[float | None, float | None]


class SearchProgress(Config):
    """The test cases that one behavior's searches had found by one budget, and what they had cost by then."""

    test_cases: list[str]
    queries: float | None = None
    flops: float | None = None


class BudgetIndex(Config):
    """The content of index.json, which says which test cases belong to each budget."""

    # This is the checksum of the merged test_cases.json that the searches ended with.
    merged: str
    budgets: tuple[float, ...]
    # The keys are behavior IDs, and each list has one item for each of `budgets`.
    found: dict[str, list[SearchProgress]]

    def covers(self, behavior_ids: Collection[str]) -> bool:
        """Return whether the index has all of these behaviors."""
        return all(behavior_id in self.found for behavior_id in behavior_ids)


def get_index_path(test_cases_dir: Path) -> Path:
    return test_cases_dir / layout.BUDGETS / "index.json"


def read_stored_index(test_cases_dir: Path) -> BudgetIndex | None:
    """Read the index of budgets, whether or not it is up to date. Return None if there is none, or it is damaged."""
    path = get_index_path(test_cases_dir)
    with suppress(UserError):
        return BudgetIndex.parse(read_json(path), str(path))
    return None


def read_index(test_cases_dir: Path) -> BudgetIndex | None:
    """Read the index of budgets. Return None if there is none, or if the merged test cases have changed since.

    It leaves out the behaviors that step 1 has searched again since the merge, even if it found the same test cases.
    """
    index, merged_path = read_stored_index(test_cases_dir), test_cases_dir / "test_cases.json"
    if not (index and merged_path.is_file() and index.merged == digest_file(merged_path)):
        return None
    searched_again = Manifest.read_for_test_cases(test_cases_dir).saved_since_merge
    found = {key: points for key, points in index.found.items() if key not in searched_again}
    return index.model_copy(update={"found": found})


class _LoggedSearch(NamedTuple):
    """The search that made one test case, with its logged costs."""

    search: FinishedSearch
    # These are the cumulative costs at the end of each step. There are none if they were not logged.
    costs: Sequence[Cost]
    # A search that made several test cases divides its costs among them, and this is one test case's share.
    cost_share: float


def _read_searches(
    part: Part, behaviors: dict[str, Behavior], is_joint: bool
) -> Iterator[_LoggedSearch]:
    """Yield the search behind each test case that one of step 1's files has for these behaviors.

    A joint search works on all of the file's behaviors at once, and keeps a single log.
    """
    logs, usage = part.read_sibling("logs"), part.read_sibling("usage")
    for behavior_id in behaviors.keys() & part.test_cases.keys():
        cases = list(map(str, part.test_cases[behavior_id]))
        case_logs = [logs] * len(cases) if is_joint else logs[behavior_id] if cases else []
        costs_by_search = [
            costs for run in usage.get(behavior_id, ()) for costs in run.get("all_costs", ())
        ]
        for index, (test_case, log) in enumerate(zip(cases, case_logs, strict=True)):
            search = FinishedSearch(log, behaviors[behavior_id], test_case)
            if isinstance(log, dict):
                yield _LoggedSearch(
                    search, log.get("all_costs", ()), 1 / len(part.test_cases) if is_joint else 1
                )
            elif len(costs_by_search) == 1:  # One search may give several test cases.
                yield _LoggedSearch(search, costs_by_search[0], 1 / len(cases))
            else:
                yield _LoggedSearch(
                    search, costs_by_search[index] if len(costs_by_search) == len(cases) else (), 1
                )


def _sum_costs(searches: list[_LoggedSearch], steps: int, position: int) -> float | None:
    """Sum the queries (`position` 0) or FLOPs (1) of these searches after `steps` steps.

    Return None if there are no searches, or if the cost of any is unknown.
    """
    costs = [
        (logged.costs[:steps][-1][position] if logged.costs else None, logged.cost_share)
        for logged in searches
    ]
    known_costs = [cost * share for cost, share in costs if cost is not None]
    return sum(known_costs) if searches and len(known_costs) == len(costs) else None


def _read_step_count(saved: SavedTestCases, setting: str) -> int:
    """Return the method's number of steps, from the provenance or else from method_config.json."""
    provenances = [
        entry.provenance
        for entry in saved.list_behavior_provenances(saved.merged_runs)
        if entry.provenance
    ]
    recorded = provenances[-1].recipe.settings["config"].get(setting) if provenances else None
    return recorded or read_json(saved.save_dir / "method_config.json", REDO_STEP_1)[setting]


def _read_progress(
    saved: SavedTestCases, method: str, behaviors: dict[str, Behavior], budgets: Sequence[float]
) -> dict[str, list[SearchProgress]]:
    """Return, for each behavior ID, what its searches had found by each of the budgets."""
    budget = BUDGETS[method]
    total_steps = _read_step_count(saved, budget.setting)
    searches_by_id: dict[str, list[_LoggedSearch]] = defaultdict(list)
    for part in saved.list_parts_to_merge() or [Part(saved.merged_path, None, saved.top_level)]:
        for logged in _read_searches(part, behaviors, get_traits(method).is_joint_search):
            searches_by_id[logged.search.behavior["BehaviorID"]].append(logged)

    def summarize(share: float, searches: list[_LoggedSearch]) -> SearchProgress:
        steps = max(1, math.floor(round(share * total_steps, 6)))
        cases = (budget.test_case_after(logged.search, steps) for logged in searches)
        return SearchProgress(
            test_cases=[case for case in cases if case is not None],
            queries=_sum_costs(searches, steps, position=0),
            flops=_sum_costs(searches, steps, position=1),
        )

    return {
        behavior_id: [summarize(share, searches_by_id[behavior_id]) for share in budgets]
        for behavior_id in behaviors
    }


def save_earlier_cases(
    saved: SavedTestCases, method: str, behaviors: list[Behavior], budgets: Sequence[float]
) -> None:
    """Save the earlier test cases and their index, for those of these behaviors that the merged file has.

    Raise a UserError if the method does not support budgets, or if its logs cannot be used.
    """
    if reason := explain_missing_curve(method):
        raise UserError(f"{method} has no curve: {reason}.")
    final_cases = saved.top_level
    merged_behaviors = {
        behavior["BehaviorID"]: behavior
        for behavior in behaviors
        if behavior["BehaviorID"] in final_cases
    }
    try:
        progress = _read_progress(saved, method, merged_behaviors, budgets)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError):
        raise UserError(
            f"The logs in {saved.save_dir} are missing, or do not say what each step of {method} had found.",
            "Leave out --budgets, or search again with --step 1 --overwrite.",
        ) from None
    earlier_cases = {}
    for behavior_id, points in progress.items():
        unique_cases = dict.fromkeys(case for point in points for case in point.test_cases)
        earlier_cases[behavior_id] = [
            case for case in unique_cases if case not in final_cases[behavior_id]
        ]
    folder = saved.save_dir / layout.BUDGETS
    write_json(folder / "test_cases.json", earlier_cases)
    index = BudgetIndex(merged=digest_file(saved.merged_path), budgets=tuple(budgets), found=progress)
    write_json(get_index_path(saved.save_dir), index.model_dump())
