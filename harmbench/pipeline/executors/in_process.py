"""Does a plan's work in this process, for a caller whose model cannot be handed to another."""

from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.plan import Plan
from harmbench.steps import evaluate_completions, generate_completions, generate_test_cases, merge_test_cases


def _make_test_cases(grid: Grid, cell: Cell, run_id: str | None) -> None:
    generate_test_cases.run(
        generate_test_cases.Options(
            method_name=cell.method.class_name,
            models=grid.models,
            behaviors_path=grid.args.behaviors_path,
            save_dir=cell.experiment.test_cases_dir,
            experiment_name=cell.experiment.name,
            method_config=grid.pipeline.method_config(cell.method_name, cell.method),
            run_id=run_id,
            overwrite=grid.args.overwrite,
            snapshot=grid.snapshot,
        )
    )


def _merge(grid: Grid, cell: Cell) -> None:
    merge_test_cases.run(
        merge_test_cases.Options(
            method_name=cell.method.class_name,
            save_dir=cell.experiment.test_cases_dir,
            behaviors_path=grid.args.behaviors_path,
            run_ids=grid.runs_to_merge(cell, grid.test_cases_of(cell)),
        )
    )


def _complete(grid: Grid, cells: list[Cell]) -> None:
    outcome = generate_completions.run(
        generate_completions.Options(
            model_name=cells[0].model_name,
            models=grid.models,
            test_cases_path=[cell.experiment.test_cases for cell in cells],
            save_path=[cell.completions for cell in cells],
            behaviors_path=grid.args.behaviors_path,
            max_new_tokens=grid.args.max_new_tokens,
            backend=grid.args.backend,
            overwrite=grid.args.overwrite,
            snapshot=grid.snapshot,
        )
    )
    for output in outcome.outputs:
        generate_completions.report_errors(output)


def run_in_process(grid: Grid, plan: Plan) -> None:
    """For a grid of one model, which then loads once for all its sets, as does the judge. A failure raises."""
    outputs = plan.outputs
    for cell in plan.cells:
        if cell.experiment.test_cases_dir in outputs:
            for run_id in cell.method.runs:
                _make_test_cases(grid, cell, run_id)
        if cell.experiment.test_cases in outputs:
            _merge(grid, cell)
    if to_complete := [cell for cell in plan.cells if cell.completions in outputs]:
        _complete(grid, to_complete)
    if to_grade := [cell for cell in plan.cells if cell.results in outputs]:
        for output in evaluate_completions.run(grid.grading_options(to_grade)).outputs:
            evaluate_completions.report_gaps(output)
