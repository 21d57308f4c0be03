"""Computes an upper bound on the API calls that a plan makes, not counting retries after connection errors."""

from collections import Counter

from baselines import parse_method_settings
from harmbench.behaviors import get_grader
from harmbench.defenses.stack import count_api_calls_per_request
from harmbench.judges.trial import TRIAL_ROWS
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.plan import Plan
from harmbench.runs.layout import Step


def count_per_behavior(grid: Grid, cell: Cell) -> tuple[int, int]:
    """Return the maximum numbers of API calls and of test cases that one run of step 1 makes for a behavior."""
    config = grid.resolve_method_config(cell)
    if settings := parse_method_settings(cell.method.class_name, config):
        return settings.count_max_api_calls(), settings.count_cases_per_behavior()
    return 0, config.get("num_test_cases_per_behavior", 1)


def count_max_api_calls(plan: Plan) -> Counter[str]:
    """Return the maximum number of API calls in each step that makes any.

    A custom method may make further calls, which cannot be counted here.
    """
    behaviors_planned: Counter[object] = Counter()
    for unit in plan.units:
        behaviors_planned[unit.output] += unit.num_behaviors
    outputs = plan.outputs
    num_judged_behaviors = {
        grid: sum(get_grader(row) == "classifier" for row in grid.behaviors) for grid in plan.grids
    }

    calls: Counter[str] = Counter()
    for cell in plan.cells:
        grid = cell.grid
        if cell.experiment.test_cases_dir in outputs:
            step_1_calls, num_cases = count_per_behavior(grid, cell)
            # Targets that share an experiment share its units, so the count is removed after its first use.
            calls[Step.TEST_CASES] += step_1_calls * behaviors_planned.pop(
                cell.experiment.test_cases_dir, 0
            )
            num_cases *= len(cell.method.runs) * grid.options.samples
            total = to_complete = num_cases * len(grid.behaviors)
            to_judge = num_cases * num_judged_behaviors[grid]
        elif count_api_calls_per_request(cell.model) or grid.judge.location == "api":
            completions = grid.open_completions(cell)
            to_complete = sum(key.num_turns for _, key in completions.list_pending())
            total = to_judge = sum(key.num_turns for keys in completions.inputs.values() for key in keys)
        else:
            continue
        work = [(cell, to_complete, to_judge)]
        if curve := plan.curves.get(cell.results):
            # At each step count in --budgets, a search may have a test case other than its final one.
            budgets = len(grid.options.budgets)
            work.append((curve, budgets * total, budgets * to_judge))
        for part, answers, labels in work:
            if part.completions in outputs:
                calls[Step.COMPLETIONS] += answers * count_api_calls_per_request(cell.model)
            if part.results in outputs and grid.judge.location == "api":
                calls[Step.LABELS] += labels + len(TRIAL_ROWS)
    # The unary plus drops the steps that make no calls.
    return +calls
