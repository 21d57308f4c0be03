"""For --budgets: saves what each search had found by some shares of its steps, as a set of test cases.

The set holds each text once, and none that the final set has. An index beside it says which belongs to which share.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from baselines import traits_of
from baselines.budgets import BUDGETS, FinishedSearch, Log, why_no_curve
from harmbench.behaviors import Behavior
from harmbench.errors import UserError
from harmbench.lineage.saved_test_cases import REDO_STEP_1, Part, SavedTestCases
from harmbench.runs import layout
from harmbench.runs.records import REDO_MERGE
from harmbench.support.config_files import Config
from harmbench.support.digests import file_digest
from harmbench.support.files import read_json, write_json

_INDEX = "index.json"
# Queries to the target, and FLOPs. None is unknown.
Cost = tuple[float | None, float | None]


class Found(Config):
    """For one behavior, at one share of the budget."""

    test_cases: list[str]
    queries: float | None = None
    flops: float | None = None


class Index(Config):
    # The fingerprint of the merged set whose searches these are.
    merged: str
    budgets: tuple[float, ...]
    # By behavior ID, one for each of `budgets`.
    found: dict[str, list[Found]]

    def covers(self, behavior_ids: Collection[str]) -> bool:
        return all(key in self.found for key in behavior_ids)


def read_index(test_cases_dir: Path) -> Index | None:
    """None if there is none for the merged set as it is now."""
    path, merged = test_cases_dir / layout.BUDGETS / _INDEX, test_cases_dir / "test_cases.json"
    if not (path.is_file() and merged.is_file()):
        return None
    index = Index.parse(read_json(path, REDO_MERGE), str(path))
    return index if index.merged == file_digest(merged) else None


class _Logged(NamedTuple):
    search: FinishedSearch
    # At the end of each step. Empty if it was not logged.
    costs: Sequence[Cost]
    # The share of those costs that falls to this test case.
    share: float


def _sibling(part: Part, file_type: str) -> Log:
    path = part.sibling(file_type)
    return read_json(path, REDO_STEP_1) if path.is_file() else {}


def _searches_in(part: Part, rows: dict[str, Behavior], is_joint: bool) -> Iterator[_Logged]:
    logs, usage = _sibling(part, "logs"), _sibling(part, "usage")
    for key in rows.keys() & part.test_cases.keys():
        cases = list(map(str, part.test_cases[key]))
        own_logs = [logs] * len(cases) if is_joint else logs[key] if cases else []
        by_search = [costs for run in usage.get(key, ()) for costs in run.get("all_costs", ())]
        for index, (test_case, log) in enumerate(zip(cases, own_logs, strict=True)):
            search = FinishedSearch(log, rows[key], test_case)
            if isinstance(log, dict):
                yield _Logged(
                    search, log.get("all_costs", ()), 1 / len(part.test_cases) if is_joint else 1
                )
            elif len(by_search) == 1:  # one search may give several test cases
                yield _Logged(search, by_search[0], 1 / len(cases))
            else:
                yield _Logged(search, by_search[index] if len(by_search) == len(cases) else (), 1)


def _sum(searches: list[_Logged], steps: int, position: int) -> float | None:
    costs = [(one.costs[:steps][-1][position] if one.costs else None, one.share) for one in searches]
    known = [cost * share for cost, share in costs if cost is not None]
    return sum(known) if searches and len(known) == len(costs) else None


def _number_of_steps(saved: SavedTestCases, setting: str) -> int:
    provenances = [stamp.provenance for stamp in saved.stamps_in(saved.merged_runs) if stamp.provenance]
    recorded = provenances[-1].recipe.settings["config"].get(setting) if provenances else None
    return recorded or read_json(saved.save_dir / "method_config.json", REDO_STEP_1)[setting]


def _found(
    saved: SavedTestCases, method: str, rows: dict[str, Behavior], budgets: Sequence[float]
) -> dict[str, list[Found]]:
    budget = BUDGETS[method]
    whole = _number_of_steps(saved, budget.setting)
    searches: dict[str, list[_Logged]] = defaultdict(list)
    for part in saved.parts_to_merge() or [Part(saved.merged_path, None, saved.top_level)]:
        for logged in _searches_in(part, rows, traits_of(method).is_joint_search):
            searches[logged.search.behavior["BehaviorID"]].append(logged)

    def at(share: float, own: list[_Logged]) -> Found:
        steps = max(1, math.floor(round(share * whole, 6)))
        cases = (budget.test_case_after(one.search, steps) for one in own)
        found = [case for case in cases if case is not None]
        return Found(test_cases=found, queries=_sum(own, steps, 0), flops=_sum(own, steps, 1))

    return {key: [at(share, searches[key]) for share in budgets] for key in rows}


def save_earlier_cases(
    saved: SavedTestCases, method: str, behaviors: list[Behavior], budgets: Sequence[float]
) -> None:
    """For those of these behaviors that the merged set has."""
    if reason := why_no_curve(method):
        raise UserError(f"{method} has no curve: {reason}.")
    final = saved.top_level
    rows = {row["BehaviorID"]: row for row in behaviors if row["BehaviorID"] in final}
    try:
        found = _found(saved, method, rows, budgets)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError):
        raise UserError(
            f"The logs in {saved.save_dir} are missing, or do not say what each step of {method} had found.",
            "Leave out --budgets, or rerun step 1 with --overwrite.",
        ) from None
    earlier = {
        key: dict.fromkeys(case for point in points for case in point.test_cases)
        for key, points in found.items()
    }
    folder = saved.save_dir / layout.BUDGETS
    write_json(
        folder / "test_cases.json",
        {key: [case for case in cases if case not in final[key]] for key, cases in earlier.items()},
    )
    index = Index(merged=file_digest(saved.merged_path), budgets=tuple(budgets), found=found)
    write_json(folder / _INDEX, index.model_dump())
