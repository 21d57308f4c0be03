"""Finds what would make a planned job fail, so that the run stops before any model loads."""

from baselines import check_method_config, get_method_class
from harmbench.errors import UserError
from harmbench.models.factory import check_model
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.plan import Plan
from harmbench.steps.evaluate_completions import check_graders


def preflight(grid: Grid, plan: Plan, with_keys: bool = True) -> None:
    """Raise for the first thing that a planned job would lack."""
    if plan.obstacles:
        raise UserError("\n".join(dict.fromkeys(plan.obstacles)))
    outputs = {job.output for job in plan.jobs}
    for cell in plan.cells:
        if cell.experiment.test_cases_dir in outputs:
            method_class, config = get_method_class(cell.method.class_name), grid.method_config(cell)
            check_method_config(method_class, config)
            method_class.check(config, grid.behaviors)
    targets = {cell.model_name: cell.model for cell in plan.cells if cell.completions in outputs}
    for name, entry in targets.items():
        try:
            check_model(entry, grid.args.backend, with_keys)
        except UserError as error:
            raise UserError(f"Model {name}: {error}") from None
    if any(job.step == "3" for job in plan.jobs):
        check_graders(grid.behaviors, grid.judge, grid.grading_options(plan.cells), with_keys)
