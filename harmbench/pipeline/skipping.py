"""Decides whether a cell of the grid has to be skipped, and why."""

from dataclasses import dataclass

from baselines import (
    check_method_config,
    check_method_name,
    get_class_for_planning,
    get_method_class,
)
from harmbench.errors import UserError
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
    """Says why a cell cannot run, and what the planner should do about it."""

    # The reason ends with a period.
    reason: str
    # This is the error to show if the cell stays in the plan, which stops the run. None means that the cell is always
    # skipped.
    obstacle: str | None = None
    # A cell that `all` selected is optional, and is skipped. A cell that the user named stays in the plan.
    optional: bool = True
    # If true, only step 1 is skipped, and existing test cases can still be sent to the model.
    only_step_1: bool = False


def _skip_unsupported_target(cell: Cell, first_step: Step) -> Skip | None:
    """Return a Skip if the method does not support the cell's model, and otherwise None."""
    method = cell.method
    makes_test_cases = first_step in (Step.TEST_CASES, Step.MERGE)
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


def _explain_behavior_mismatch(grid: Grid, cell: Cell) -> str | None:
    """Return why a method that `all` selected does not suit the behaviors, or None if it does.

    If the user had named the method, the cell would run, or would fail with its own error.
    """
    chosen_by_all = not grid.options.methods
    if chosen_by_all and cell.method.is_multimodal != grid.has_images:
        return f"the behaviors have {'' if grid.has_images else 'no '}images."
    if chosen_by_all and grid.judge.measures_refusal and cell.method.class_name != "DirectRequest":
        return "over-refusal is measured on the plain prompts."
    return None


def _skip_unrunnable_target(grid: Grid, cell: Cell) -> Skip | None:
    """Return a Skip if `all` selected a model that cannot be run. If the user names such a model, the run stops."""
    if not grid.options.models and cell.model.has_weights:
        try:
            check_runnable(cell.model.model.model_name_or_path)
        except UserError as error:
            return Skip(str(error))
    return None


def _skip_missing_input(grid: Grid, cell: Cell, first_step: Step) -> Skip | None:
    """Return a Skip if the first step's input is missing, which for step 1 is the method's class."""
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


def _skip_invalid_experiment(grid: Grid, cell: Cell) -> Skip | None:
    """Return a Skip if `all` selected an experiment whose config is invalid, and otherwise None.

    An error in a config that the user named is not a reason to skip. It is raised, either here or later in the run.
    """
    name = cell.method.class_name
    if grid.options.methods:
        if grid.options.models or not cell.method.targets_each_model:
            return None
        # The user named the method, so an error that affects its whole config file is raised.
        grid.pipeline.read_method_config(cell.method_name, cell.method)
    try:
        config = grid.resolve_method_config(cell)
        # A dry run may be on a machine that cannot import the method. The preflight checks then only warn.
        if not grid.options.dry_run or get_class_for_planning(name):
            check_method_config(get_method_class(name), config)
    except UserError as error:
        return Skip(str(error), only_step_1=True)
    return None


def find_skip(grid: Grid, cell: Cell, first_step: Step) -> Skip | None:
    """Return why the cell cannot run from `first_step` on, or None if it can."""
    unsupported = _skip_unsupported_target(cell, first_step)
    mismatch = _explain_behavior_mismatch(grid, cell)
    if unrunnable := _skip_unrunnable_target(grid, cell):
        return unrunnable
    if mismatch and unsupported:
        return Skip(unsupported.reason)
    if mismatch:
        # A dry run shows this cell's work too, provided that its method config is valid.
        can_be_shown = grid.options.dry_run and not _skip_invalid_experiment(grid, cell)
        return Skip(
            mismatch, f"A real run skips {cell.method_name} where {mismatch}" if can_be_shown else None
        )
    skip = unsupported or _skip_missing_input(grid, cell, first_step)
    return _skip_invalid_experiment(grid, cell) if not skip and first_step == Step.TEST_CASES else skip
