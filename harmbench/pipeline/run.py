"""Chooses the executor for a plan, and runs the plan with it."""

from collections.abc import Callable

from harmbench.errors import is_installed
from harmbench.models.gpus import count_inherited_gpus, count_visible_gpus
from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.executors.local import LocalExecutor
from harmbench.pipeline.executors.ray_executor import RayExecutor, check_fit
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.executors.slurm.executor import SlurmExecutor
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.preflight import run_preflight_checks
from harmbench.steps.behavior_sets import record_removed_rows


def choose_executor(plan: Plan, slurm: SlurmConfig) -> Executor:
    """Return the executor that --mode names. Raise UserError if a unit needs more GPUs than this machine has."""
    options = plan.grid.options
    if options.mode == "slurm":
        return SlurmExecutor(options, slurm)
    if options.mode == "local_parallel":
        if not options.ray_address:
            check_fit(plan.units, count_inherited_gpus())
        return RayExecutor(options)
    # Only vLLM needs this check. transformers uses the GPUs that are available, or reports that they are too few.
    if plan.units and options.backend != "transformers" and is_installed("vllm"):
        check_fit(plan.units, count_visible_gpus(), only_in_use=True)
    return LocalExecutor(options)


def execute(plan: Plan, executor: Executor, on_start: Callable[[], None] = lambda: None) -> UnitResults:
    """Check that the plan can run, run it, and return how its units ended. Units queued on SLURM have no result.

    `on_start` is called when every check has passed, and before the first unit starts.
    """
    run_preflight_checks(plan, executor)
    current_inputs, outputs = plan.read_current_inputs(), plan.outputs
    for cell in (cell for cell in plan.cells if cell.results not in outputs):
        record_removed_rows(cell.results, cell.grid.behaviors_path, current_inputs[cell.grid])
    if plan.units:
        executor.prepare(plan)
    on_start()
    if plan.units:
        executor.run(plan)
    return executor.results
