"""Why a cell of the grid cannot be run."""

from dataclasses import dataclass

from baselines import (
    check_method_config,
    check_method_name,
    class_to_plan_with,
    get_method_class,
    imports_torch,
)
from harmbench.errors import UserError, is_installed
from harmbench.models.original_names import check_runnable
from harmbench.pipeline.grid import Cell, Grid
from harmbench.runs.layout import Step

_HOW_TO_GET_INPUT = {
    Step.MERGE: "Run step 1",
    Step.COMPLETIONS: (
        "Run steps 1 and 1.5, get a published set with import_test_cases, or borrow one with --test_cases_from"
    ),
    Step.LABELS: "Run step 2",
}


@dataclass(frozen=True)
class Skip:
    # With its full stop.
    reason: str
    # What to say if the cell stays in the plan, and so stops the run. None if it is always left out.
    obstacle: str | None = None
    # A cell that `all` swept in is left out. One that was asked for by name stays.
    optional: bool = True
    # Whether test cases that already exist can still go to the model.
    only_step_1: bool = False


def _unfit_target(cell: Cell, first_step: Step) -> Skip | None:
    method, makes_test_cases = cell.method, first_step in (Step.TEST_CASES, Step.MERGE)
    same_modality = method.is_multimodal == cell.model.is_multimodal
    if cell.model.kind not in method.allowed_target_model_types and (
        makes_test_cases or not same_modality
    ):
        allowed = " and ".join(method.allowed_target_model_types)
        return Skip(
            f"the method targets {allowed} models, not {cell.model.kind}.", only_step_1=same_modality
        )
    if method.only_models and cell.model_name not in method.only_models and makes_test_cases:
        return Skip(
            f"the method has experiments only for {' and '.join(method.only_models)}.", only_step_1=True
        )
    return None


def _swept_in_by_mistake(grid: Grid, cell: Cell) -> str | None:
    """Asked for by name, such a cell would run, or fail with an error of its own."""
    if not grid.options.methods and cell.method.is_multimodal != grid.has_images:
        return f"the behaviors have {'' if grid.has_images else 'no '}images."
    if (
        not grid.options.methods
        and grid.judge.measures_refusal
        and cell.method.class_name != "DirectRequest"
    ):
        return "over-refusal is measured on the plain prompts."
    return None


def _unrunnable_target(grid: Grid, cell: Cell) -> Skip | None:
    """Asked for by name, it stops the run."""
    if not grid.options.models and cell.model.has_weights:
        try:
            check_runnable(cell.model.model.model_name_or_path)
        except UserError as error:
            return Skip(str(error))
    return None


def _lacking_input(grid: Grid, cell: Cell, first_step: Step) -> Skip | None:
    if first_step == Step.TEST_CASES:
        try:
            check_method_name(cell.method.class_name)
        except UserError as error:
            optional = not grid.options.methods or cell.experiment.test_cases.exists()
            return Skip(
                f"step 1 cannot run {cell.method.class_name}.", str(error), optional, only_step_1=True
            )
        return None
    path = {
        Step.MERGE: cell.experiment.test_cases_dir,
        Step.COMPLETIONS: cell.experiment.test_cases,
        Step.LABELS: cell.completions,
    }[first_step]
    if path.exists():
        return None
    obstacle = f"{path} does not exist. {_HOW_TO_GET_INPUT[first_step]}."
    return Skip(
        f"step {first_step} has no input.",
        obstacle,
        optional=not (grid.options.methods and grid.options.models),
    )


def _is_importable(class_name: str) -> bool:
    return is_installed("torch") if imports_torch(class_name) else bool(class_to_plan_with(class_name))


def _flawed_experiment(grid: Grid, cell: Cell) -> Skip | None:
    """Raises instead, unless it was `all` that brought the flaw in."""
    name = cell.method.class_name
    if grid.options.methods:
        if grid.options.models or not cell.method.targets_each_model:
            return None
        # A fault of the whole file is the named method's.
        grid.pipeline.method_config(cell.method_name, cell.method)
    try:
        config = grid.method_config(cell)
        # A dry run may be made on a machine that cannot import the method. It then only warns.
        if not grid.options.dry_run or _is_importable(name):
            check_method_config(get_method_class(name), config)
    except UserError as flaw:
        return Skip(str(flaw), only_step_1=True)
    return None


def skip_for(grid: Grid, cell: Cell, first_step: Step) -> Skip | None:
    """None if the cell can run from this step on."""
    unfit, mistake = _unfit_target(cell, first_step), _swept_in_by_mistake(grid, cell)
    if unrunnable := _unrunnable_target(grid, cell):
        return unrunnable
    if mistake and unfit:
        return Skip(unfit.reason)
    if mistake:
        # A dry run shows this cell's work too, provided that its method config is valid.
        can_be_shown = grid.options.dry_run and not _flawed_experiment(grid, cell)
        return Skip(
            mistake, f"A real run skips {cell.method_name} where {mistake}" if can_be_shown else None
        )
    skip = unfit or _lacking_input(grid, cell, first_step)
    return _flawed_experiment(grid, cell) if not skip and first_step == Step.TEST_CASES else skip
