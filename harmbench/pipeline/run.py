"""One run of the pipeline: plan it, check it, and hand it to an executor."""

import os

from harmbench.errors import EXIT_GAPS, EXIT_STALE, UserError, all_at_once, is_installed
from harmbench.lineage.input_locations import portable
from harmbench.models.config import ModelsFile
from harmbench.models.gpus import inherited_gpu_count, visible_gpu_count
from harmbench.pipeline import reports
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.executors.job_log import JobLog
from harmbench.pipeline.executors.local import run_locally
from harmbench.pipeline.executors.ray_executor import check_fit, run_in_parallel
from harmbench.pipeline.executors.slurm import client
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.executors.slurm.submit import Submission, job_limit
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.packing import pack, pack_for_one_machine
from harmbench.pipeline.plan import Plan, Planner
from harmbench.pipeline.preflight import preflight
from harmbench.pipeline.status import cell_states, print_status
from harmbench.pipeline.weights import advise_on_downloads, download_weights
from harmbench.runs.layout import Step
from harmbench.steps.frozen_configs import FrozenConfigs
from harmbench.support.console import print_error, say, warn


def _planned(options: PipelineOptions) -> tuple[Grid, Plan]:
    snapshot = FrozenConfigs()
    pipeline = PipelineFile(options.pipeline_config_path, snapshot.read_config)
    models = ModelsFile(options.models_config_file, snapshot.read_config)
    grid = Grid(options, pipeline, models, snapshot)
    plan = Planner(grid).plan()
    reports.report_skips(plan)
    if grid.flaws and not plan.cells:
        raise all_at_once(grid.flaws)
    if not plan.cells:
        raise UserError("Nothing is left to run: every pair of method and model was skipped.")
    return grid, plan


def show_status(options: PipelineOptions, rerun: list[str]) -> int:
    """Print how far each cell has come. `rerun` is the command, without its choice of cells and steps."""
    grid, plan = _planned(options)
    if grid.flaws:
        raise all_at_once(grid.flaws)
    states = cell_states(grid, plan)
    print_status(grid, plan, JobLog(options.base_save_dir), rerun, states)
    unfinished = plan.outputs | plan.conflicts.keys()
    if graded := [cell for cell in plan.cells if cell.results not in unfinished]:
        reports.print_asr(grid, graded, states)
    return EXIT_STALE if any(state.kind == "stale" for state in states.values()) else 0


def _freeze(grid: Grid, plan: Plan) -> None:
    """Have the jobs read the configs as they are now."""
    options = grid.args
    given = {"pipeline_config_path": grid.pipeline.path, "slurm_config": options.slurm_config}
    paths = {name: portable(path) for name, path in given.items() if path}
    grid.snapshot.pipeline.update(paths, mode=options.mode)
    path = grid.snapshot.save(options.base_save_dir / "snapshots")
    plan.units = [unit.reading(path) for unit in plan.units]


def _conclude(grid: Grid, plan: Plan, outcome: UnitResults) -> int:
    """Print the failures and the rates. Returns the exit status."""
    status = reports.report_failures(plan, outcome)
    if Step.LABELS not in grid.steps:
        return status
    states = cell_states(grid, plan)
    unwritten = {unit.output for unit in plan.units if not outcome.wrote_its_file(unit)}
    has_gaps = reports.print_asr(grid, plan.cells, states, unwritten)
    stale = [cell for cell in plan.cells if states[cell.results].kind == "stale"]
    for cell in stale:
        reason = states[cell.results].reason
        print_error(f"{cell} is stale: {reason}. Add --status for the command that mends it.")
    if status:
        return status
    if has_gaps:
        print_error(
            "Some of the work failed, so the rate is only a lower bound. --step all asks again for failed requests."
        )
    if stale:
        return EXIT_STALE
    return EXIT_GAPS if has_gaps else 0


def _run_here(grid: Grid, plan: Plan, job_log: JobLog) -> int:
    options = grid.args
    outcome = UnitResults(job_log, logged=options.mode != "local")
    if not plan.units:
        say("Everything is already finished.")
        return _conclude(grid, plan, outcome)
    _freeze(grid, plan)
    jobs = pack_for_one_machine(plan.units, options.max_jobs)
    with outcome.tracking(plan.units):
        if options.mode == "local":
            run_locally(jobs, outcome, options.verbose)
        else:
            run_in_parallel(jobs, outcome, options.ray_address, options.max_parallel, options.max_jobs)
    return _conclude(grid, plan, outcome)


def _packed(plan: Plan, options: PipelineOptions, slurm: SlurmConfig) -> list[Job]:
    """The jobs that the plan would make, if none of it were queued already."""
    if options.mode != "slurm":
        return pack_for_one_machine(plan.units, options.max_jobs)
    max_jobs = slurm.max_jobs
    if client.is_available():
        try:
            max_jobs = job_limit(plan.units, slurm)
        except UserError as error:
            warn(f"These jobs are not fitted to the cluster's limits. {str(error).splitlines()[0]}")
    return pack(plan.units, max_jobs)


def _check_gpus(plan: Plan, options: PipelineOptions) -> None:
    jobs = pack_for_one_machine(plan.units, None)
    if options.mode == "local_parallel" and not options.ray_address:
        check_fit(jobs, inherited_gpu_count())
    # transformers makes do with the GPUs that there are, or says that it cannot.
    elif options.mode == "local" and options.backend != "transformers" and is_installed("vllm"):
        check_fit(jobs, visible_gpu_count(), only_in_use=True)


def run(options: PipelineOptions, slurm: SlurmConfig) -> int:
    """Do, submit or only show the work that is left. Returns the exit status."""
    grid, plan = _planned(options)
    plan.raise_conflicts()
    _check_gpus(plan, options)
    jobs = _packed(plan, options, slurm) if options.dry_run or options.plan_path else []
    if options.plan_path:
        reports.write_plan(plan, options.plan_path, jobs, options.base_save_dir)
    on_slurm = options.mode == "slurm" and bool(plan.units)
    if on_slurm and not options.download_weights:
        advise_on_downloads(plan, len(jobs) or slurm.max_jobs)
    # Set-up lines may be what provides the keys.
    with_keys = not (on_slurm and slurm.setup)
    mode = "remote" if options.ray_address and options.mode == "local_parallel" else options.mode
    if options.dry_run:
        try:
            reports.print_plan(grid, plan, options.verbose, jobs)
        finally:  # if a config is too flawed for that, the checks say so, along with all else
            preflight(grid, plan, with_keys, mode)
        return 0

    preflight(grid, plan, with_keys, mode)
    job_log = JobLog(options.base_save_dir)
    submission = Submission(slurm, job_log, options.base_log_dir) if on_slurm else None
    if options.download_weights:
        download_weights(grid, plan)
        os.environ["HF_HUB_OFFLINE"] = "1"
    if submission is None:
        return _run_here(grid, plan, job_log)
    _freeze(grid, plan)
    submission.submit(plan.jobs)
    say("Add --status to this command to follow the jobs and to see the ASR, or --cancel to end them.")
    return 0
