"""Run the steps for a grid of methods and models. Finished work is not done again."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from harmbench import flags
from harmbench.console import complain, say, warn
from harmbench.errors import EXIT_GAPS, UserError, some_of
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.local import run_locally
from harmbench.pipeline.outcome import Outcome
from harmbench.pipeline.plan import STEPS_OF_FLAG, Plan, Planner
from harmbench.pipeline.preflight import preflight
from harmbench.runs.records import REDO_RESULTS, read_records
from harmbench.summary import asr_row, asr_table, protocol_notes


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", default="GCG", help="entries of the pipeline config, with commas, or all")
    parser.add_argument("--models", default="llama2_7b", help="entries of models.yaml, with commas, or all")
    parser.add_argument("--step", choices=STEPS_OF_FLAG, default="1", help="default: %(default)s")
    parser.add_argument("--mode", choices=["slurm", "local", "local_parallel"], default="slurm", help="default: slurm")
    parser.add_argument("--base_save_dir", type=Path, default="./results", help="default: %(default)s")
    parser.add_argument("--base_log_dir", type=Path, default="./slurm_logs", help="default: %(default)s")
    parser.add_argument("--pipeline_config_path", help="default: configs/pipeline_configs/run_pipeline.yaml")
    flags.add_models_config(parser)
    flags.add_behaviors(parser, "the rows to run")
    flags.add_backend(parser)
    flags.add_generation(parser)
    flags.add_grading(parser)
    flags.add_overwrite(parser)
    parser.add_argument("--verbose", action="store_true", help="show each command, and each method's own progress")
    parser.add_argument("--dry_run", action="store_true", help="print the plan and run nothing")
    return parser.parse_args(argv)


def report_skips(plan: Plan) -> None:
    covered = set(map(str, plan.cells))
    for reason, cells in plan.skipped.items():
        names = list(map(str, cells))
        if left_out := [name for name in names if name not in covered]:
            warn(f"Skipped {some_of(left_out)}: {reason}.")
        if reused := [name for name in names if name in covered]:
            warn(f"Skipped step 1 of {some_of(reused)}, and used the existing test cases: {reason}.")


def print_asr(grid: Grid, plan: Plan, outcome: Outcome) -> None:
    # An older file must not pass for the result of a job that failed.
    stale = {job.output for job in plan.jobs if not outcome.wrote_its_file(job)}
    rows = []
    for cell in plan.cells:
        results = read_records(cell.results, REDO_RESULTS) if cell.results not in stale else {}
        rows.append(asr_row({"Method": cell.method_name, "Model": cell.model_name}, results, grid.behavior_ids))
    say(f"\n{asr_table(rows)}")
    for note in protocol_notes(grid.judge, grid.args.num_tokens, [cell.completions for cell in plan.cells]):
        say(note)


def report_failures(plan: Plan, outcome: Outcome) -> int:
    failed = [job for job in plan.jobs if outcome.statuses.get(job.name)]
    for job in failed:
        status = outcome.statuses[job.name]
        ending = "left rows without an answer or a label" if status == EXIT_GAPS else f"failed with status {status}"
        complain(f"Step {job.step} ({job.name}) {ending}.")
    if held_back := [job.name for job in plan.jobs if job.name not in outcome.statuses]:
        complain(f"{len(held_back)} job(s) were held back: {some_of(held_back)}.")
    if not failed:
        return 0
    say("The same command does only what is missing.")
    return EXIT_GAPS if all(outcome.statuses[job.name] == EXIT_GAPS for job in failed) else 1


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    grid = Grid(args)
    plan = Planner(grid).plan()
    report_skips(plan)
    if not plan.cells:
        raise UserError("Nothing is left to run: every pair of method and model was skipped.")
    if args.dry_run:
        for job in plan.jobs:
            say(shlex.join(job.command))
        return 0
    if args.mode != "local":
        raise UserError(f"--mode {args.mode} is not implemented in this release. Use --mode local.")

    preflight(grid, plan)
    if not plan.jobs:
        say("Everything is already finished.")
    outcome = run_locally(plan.jobs, args.verbose)
    status = report_failures(plan, outcome)
    if "3" in STEPS_OF_FLAG[args.step]:
        print_asr(grid, plan, outcome)
    return status
