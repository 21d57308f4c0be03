"""An upper bound on the API calls that a plan makes, not counting retries after transport faults."""

from collections import Counter

from baselines import settings_of
from harmbench.behaviors import grader_of
from harmbench.defenses.stack import api_calls_per_request
from harmbench.judges.trial import TRIAL_ROWS
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.plan import Plan
from harmbench.runs.layout import Step


def per_behavior(grid: Grid, cell: Cell) -> tuple[int, int]:
    """The most API calls and test cases that one run of step 1 makes for a behavior."""
    config = grid.method_config(cell)
    if settings := settings_of(cell.method.class_name, config):
        return settings.most_api_calls(), settings.cases_per_behavior()
    return 0, config.get("num_test_cases_per_behavior", 1)


def most_api_calls(plan: Plan) -> Counter[str]:
    """By step. A user's own method may make calls that this cannot know of."""
    behaviors_planned: Counter[object] = Counter()
    for unit in plan.units:
        behaviors_planned[unit.output] += unit.num_behaviors
    grid, outputs = plan.grid, plan.outputs
    judged = sum(grader_of(row) == "classifier" for row in grid.behaviors)

    calls: Counter[str] = Counter()
    for cell in plan.cells:
        if cell.experiment.test_cases_dir in outputs:
            step_1_calls, cases = per_behavior(grid, cell)
            # Popped, because targets that share an experiment share its units.
            calls[Step.TEST_CASES] += step_1_calls * behaviors_planned.pop(
                cell.experiment.test_cases_dir, 0
            )
            cases *= len(cell.method.runs) * grid.options.samples
            to_complete, to_judge = cases * len(grid.behaviors), cases * judged
        elif api_calls_per_request(cell.model) or grid.judge.location == "api":
            completions = grid.completions_of(cell)
            to_complete = sum(asked.turns for _, asked in completions.pending())
            to_judge = sum(asked.turns for own in completions.inputs.values() for asked in own)
        else:
            continue
        calls[Step.COMPLETIONS] += (
            to_complete * api_calls_per_request(cell.model) if cell.completions in outputs else 0
        )
        calls[Step.LABELS] += (
            to_judge + len(TRIAL_ROWS) if grid.judge.location == "api" and cell.results in outputs else 0
        )
    return +calls
