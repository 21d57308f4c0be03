"""Run the steps for a grid of methods and models. Finished work is not done again."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.errors import EXIT_GAPS, EXIT_STALE, UserError, all_at_once, is_installed, some_of
from harmbench.locations import command_for
from harmbench.models.config import ModelsFile
from harmbench.models.gpus import inherited_gpu_count, visible_gpu_count
from harmbench.pipeline import reports
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.executors import slurm_client
from harmbench.pipeline.executors.job_statuses import JobStatuses
from harmbench.pipeline.executors.ledger import Ledger
from harmbench.pipeline.executors.local import run_locally
from harmbench.pipeline.executors.parallel import check_fit, run_in_parallel
from harmbench.pipeline.executors.slurm import Submission, job_limit
from harmbench.pipeline.executors.slurm_config import SlurmConfig
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.options import STEPS_OF_FLAG, PipelineOptions
from harmbench.pipeline.packing import pack, pack_for_one_machine
from harmbench.pipeline.plan import Plan, Planner
from harmbench.pipeline.preflight import preflight
from harmbench.pipeline.status import cell_states, print_status
from harmbench.pipeline.weights import advise_on_downloads, download_weights
from harmbench.runs.origin import portable
from harmbench.steps.snapshot import Snapshot
from harmbench.support.console import complain, say, warn


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _gpu_count(text: str) -> tuple[str, int]:
    name, count = _pair(text if "=" in text else f"targets={text}")
    return name, flags.whole_number(count)


def _add_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--methods", default="GCG", help="entries of the pipeline config, with commas, or all")
    parser.add_argument("--models", default="llama2_7b", help=f"{flags.MODEL_HELP}; with commas, or all")
    parser.add_argument("--step", choices=STEPS_OF_FLAG, default="1", help="default: %(default)s")
    parser.add_argument("--status", action="store_true", help="show how far each step has come, and run nothing")
    parser.add_argument("--cancel", action="store_true", help="end every job of --base_save_dir, and run nothing")
    flags.add_overwrite(parser)


def _add_executors(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mode", choices=["slurm", "local", "local_parallel"], default="slurm", help="default: slurm")
    parser.add_argument(
        "--num_gpus",
        type=_gpu_count,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=N",
        help="override the GPUs of a model, of a method, of `judge`, or of all `targets` (the meaning of a bare N)",
    )
    parser.add_argument(
        "--max_jobs",
        type=flags.positive_int,
        help="pack the work into at most this many jobs, to load models less often",
    )
    parser.add_argument("--max_parallel", type=flags.positive_int, help="jobs at once: per SLURM array, or under Ray")
    parser.add_argument("--download_weights", action="store_true", help="download the models now; run jobs offline")
    parser.add_argument("--ray_address", help="with local_parallel, use this running cluster instead of starting one")

    slurm = parser.add_argument_group("SLURM")
    slurm.add_argument("--slurm_config", help="a YAML file with the two --max flags and those below; flags win")
    for name in ("partition", "account", "qos"):
        slurm.add_argument(f"--{name}", help="default: the cluster's own")
    slurm.add_argument("--cpus_per_gpu", type=flags.positive_int, help="default: 4, or a GPU's share of its node")
    slurm.add_argument("--mem_per_gpu", help="default: 64G, or a GPU's share of its node")
    slurm.add_argument("--cpus_per_task", type=flags.positive_int, help="the same cores for every job")
    slurm.add_argument("--mem", help="the same memory for every job")
    slurm.add_argument("--cpu_partition", help="for jobs with no GPU (default: --partition)")
    slurm.add_argument("--cpu_mem", help="for jobs with no GPU (default: 16G, or two cores' share of a node)")
    slurm.add_argument(
        "--time",
        type=_pair,
        nargs="+",
        action="extend",
        default=[],
        metavar="STEP=TIME",
        help="default: 1=24:00:00 1.5=00:10:00 2=05:00:00 3=05:00:00",
    )
    slurm.add_argument("--gpu_option", help="how to ask for {n} GPUs (default: --gpu_option=--gpus-per-node={n})")
    slurm.add_argument("--setup", action="append", help="a shell line to run before each job; repeatable")
    slurm.add_argument("--sbatch_arg", action="append", help="such as --sbatch_arg=--constraint=a100; repeatable")


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    _add_choice(parser)
    flags.add_pipeline_paths(parser)
    parser.add_argument("--base_log_dir", type=Path, default="./slurm_logs", help="default: %(default)s")
    parser.add_argument(
        "--test_cases_from", metavar="MODEL", help="send the test cases that were made for this model to --models"
    )
    flags.add_models_config(parser)
    flags.add_behaviors(parser, "the rows to run")
    flags.add_backend(parser)
    flags.add_generation(parser)
    flags.add_grading(parser)
    parser.add_argument("--verbose", action="store_true", help="show each command, and each method's own progress")
    parser.add_argument("--dry_run", action="store_true", help="check the run, print its plan, and run nothing")
    parser.add_argument("--plan_path", type=Path, help="write the plan here, as a JSON list of jobs")
    _add_executors(parser)
    args = parser.parse_args(argv)
    if args.cancel and (args.status or args.dry_run):
        parser.error("--cancel ends jobs, so it does not go with --status or --dry_run")
    if args.status:
        args.step, args.overwrite, args.dry_run = "all", False, True
    if args.test_cases_from and args.step == "all":
        args.step = "2_and_3"
    if args.test_cases_from and args.step in ("1", "1.5"):
        parser.error("--test_cases_from uses test cases that exist. Give it --step 2, 3 or 2_and_3")
    return args


def _show_status(grid: Grid, plan: Plan, ledger: Ledger, argv: Sequence[str] | None) -> int:
    choice = argparse.ArgumentParser(allow_abbrev=False)
    _add_choice(choice)
    _, other_flags = choice.parse_known_args(sys.argv[1:] if argv is None else argv)
    states = cell_states(grid, plan)
    print_status(grid, plan, ledger, [*command_for("run_pipeline"), *other_flags], states)
    unfinished = plan.outputs | plan.conflicts.keys()
    if graded := [cell for cell in plan.cells if cell.results not in unfinished]:
        reports.print_asr(grid, graded, states)
    return EXIT_STALE if any(state.kind == "stale" for state in states.values()) else 0


def _run_here(grid: Grid, plan: Plan, ledger: Ledger, args: argparse.Namespace) -> int:
    outcome = JobStatuses(ledger, logged=args.mode != "local")
    if not plan.units:
        say("Everything is already finished.")
    else:
        _freeze(grid, plan, args)
        jobs = pack_for_one_machine(plan.units, args.max_jobs)
        with outcome.tracking(plan.units):
            if args.mode == "local":
                run_locally(jobs, outcome, args.verbose)
            else:
                run_in_parallel(jobs, outcome, args.ray_address, args.max_parallel, args.max_jobs)
    status = reports.report_failures(plan, outcome)
    if "3" not in grid.steps:
        return status
    states = cell_states(grid, plan)
    unwritten = {unit.output for unit in plan.units if not outcome.wrote_its_file(unit)}
    has_gaps = reports.print_asr(grid, plan.cells, states, unwritten)
    stale = [cell for cell in plan.cells if states[cell.results].kind == "stale"]
    for cell in stale:
        complain(f"{cell} is stale: {states[cell.results].reason}. Add --status for the command that mends it.")
    if has_gaps and not status:
        complain("Some requests to a model failed, so the rate is only a lower bound. --step all asks again.")
    return status or (EXIT_STALE if stale else EXIT_GAPS if has_gaps else 0)


def _freeze(grid: Grid, plan: Plan, args: argparse.Namespace) -> None:
    """Have the jobs read the configs as they are now."""
    given = {"pipeline_config_path": grid.pipeline.path, "slurm_config": args.slurm_config}
    grid.snapshot.pipeline.update({name: portable(path) for name, path in given.items() if path}, mode=args.mode)
    path = grid.snapshot.save(args.base_save_dir / "snapshots")
    plan.units = [unit.reading(path) for unit in plan.units]


def _cancel(ledger: Ledger) -> int:
    count, elsewhere = ledger.cancel()
    say(f"Cancelled {count} job(s) of {ledger.path.parent}. Finished work is kept, and a rerun goes on from it.")
    if elsewhere:
        complain(f"A run on {some_of(elsewhere)} could not be ended from here.")
    return 1 if elsewhere else 0


def _packed(plan: Plan, slurm_config: SlurmConfig, args: argparse.Namespace) -> list[Job]:
    """The jobs that the plan would make, if none of it were queued already."""
    if args.mode != "slurm":
        return pack_for_one_machine(plan.units, args.max_jobs)
    max_jobs = slurm_config.max_jobs
    if slurm_client.is_available():
        try:
            max_jobs = job_limit(plan.units, slurm_config, slurm_config.cluster())
        except UserError as error:
            warn(f"These jobs are not fitted to the cluster's limits. {str(error).splitlines()[0]}")
    return pack(plan.units, max_jobs)


def _check_gpus(plan: Plan, args: argparse.Namespace) -> None:
    jobs = pack_for_one_machine(plan.units, None)
    if args.mode == "local_parallel" and not args.ray_address:
        check_fit(jobs, inherited_gpu_count())
    # transformers makes do with the GPUs that there are, or says that it cannot.
    elif args.mode == "local" and args.backend != "transformers" and is_installed("vllm"):
        check_fit(jobs, visible_gpu_count(), only_in_use=True)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    ledger = Ledger(args.base_save_dir)
    if args.cancel:
        return _cancel(ledger)
    slurm_config = SlurmConfig.load(args.slurm_config, vars(args))
    options = flags.as_options(PipelineOptions, args, **flags.chosen_cells(args))
    snapshot = Snapshot()
    pipeline = PipelineFile(args.pipeline_config_path, snapshot.read_config)
    grid = Grid(options, pipeline, ModelsFile(args.models_config_file, snapshot.read_config), snapshot)
    plan = Planner(grid).plan()
    reports.report_skips(plan)
    if grid.flaws and (args.status or not plan.cells):
        raise all_at_once(grid.flaws)
    if not plan.cells:
        raise UserError("Nothing is left to run: every pair of method and model was skipped.")
    if args.status:
        return _show_status(grid, plan, ledger, argv)
    plan.raise_conflicts()
    _check_gpus(plan, args)
    jobs = _packed(plan, slurm_config, args) if args.dry_run or args.plan_path else []
    if args.plan_path:
        reports.write_plan(plan, args.plan_path, jobs, args.base_save_dir)
    on_slurm = args.mode == "slurm" and bool(plan.units)
    if on_slurm and not args.download_weights:
        advise_on_downloads(plan, len(jobs) or slurm_config.max_jobs)
    # Set-up lines may be what provides the keys.
    with_keys = not (on_slurm and slurm_config.setup)
    if args.dry_run:
        try:
            reports.print_plan(grid, plan, args.verbose, jobs)
        finally:  # if a config is too flawed for that, the checks say so, along with all else
            preflight(grid, plan, with_keys)
        return 0

    preflight(grid, plan, with_keys)
    submission = Submission(slurm_config, ledger, args.base_log_dir) if on_slurm else None
    if args.download_weights:
        download_weights(grid, plan)
        os.environ["HF_HUB_OFFLINE"] = "1"
    if submission is None:
        return _run_here(grid, plan, ledger, args)
    _freeze(grid, plan, args)
    submission.submit(plan.jobs)
    say("Add --status to this command to follow the jobs and to see the ASR, or --cancel to end them.")
    return 0
