"""Run the steps for a grid of methods and models. Finished work is not done again."""

import argparse
import shlex
import sys
from collections.abc import Sequence

from harmbench.commands import flags
from harmbench.commands.advice import Advisor, select_flags_to_record
from harmbench.commands.closing import conclude_run
from harmbench.commands.plan_table import print_plan, report_skips
from harmbench.commands.status import show_status
from harmbench.errors import UserError, abbreviate_list
from harmbench.models.config import ModelsFile
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.executors.job_log import JobLog
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.jobs import write_jobs
from harmbench.pipeline.options import PipelineOptions, parse_pair
from harmbench.pipeline.plan import Plan, make_plan
from harmbench.pipeline.preflight import run_preflight_checks
from harmbench.pipeline.run import choose_executor, execute
from harmbench.pipeline.weights import advise_on_downloads
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import FrozenConfigs
from harmbench.support.console import print_error, say
from harmbench.support.options import Flag


def _add_action_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--status", action="store_true", help="show the progress of each step, and run nothing"
    )
    parser.add_argument(
        "--cancel", action="store_true", help="cancel every job of --base_save_dir, and run nothing"
    )


def _add_slurm_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each SLURM setting. None has a default, so that only given flags override --slurm_config."""
    group = parser.add_argument_group("SLURM")
    for name, field in SlurmConfig.model_fields.items():
        if not field.description:
            continue
        annotation, flag = field.rebuild_annotation(), Flag(field.description)
        if name == "time":
            annotation = list[tuple[str, str]]
            flag = Flag(
                flag.help,
                lambda words: list(map(parse_pair, words)),
                "+",
                is_repeatable=True,
                metavar="STEP=TIME",
            )
        elif annotation in (list[str], list[str] | None):
            flag = Flag(flag.help, lambda word: [word], is_repeatable=True)
        flags.add_flag(group, name, annotation, None, flag)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = flags.make_parser(PipelineOptions, __doc__)
    _add_action_flags(parser)
    flags.add_vllm_flag(parser)
    parser.add_argument(
        "--incremental_update",
        action="store_true",
        help="has no effect, because the pipeline always does only the missing work",
    )
    _add_slurm_flags(parser)
    args = parser.parse_args(argv)
    args.words = list(sys.argv[1:] if argv is None else argv)
    if args.cancel and (args.status or args.dry_run):
        parser.error("--cancel stops jobs, so it cannot be combined with --status or --dry_run")
    if args.as_baseline and args.step != "3":
        parser.error(
            "--as_baseline needs --step 3, because the other steps would replace the baseline's answers"
        )
    if args.status:
        args.step, args.overwrite, args.overwrite_stale, args.dry_run = "all", False, False, True
    if args.test_cases_from and args.step == "all":
        args.step = "2_and_3"
    if args.test_cases_from and args.step in ("1", "1.5"):
        parser.error("--test_cases_from uses existing test cases. Use it with --step 2, 3 or 2_and_3")
    return args


def _cancel(job_log: JobLog) -> int:
    """Cancel the jobs in the job log. Return 1 if a run on another machine could not be stopped, and otherwise 0."""
    count, other_hosts = job_log.cancel()
    say(
        f"Canceled {count} job(s) of {job_log.path.parent}. Finished work is kept, and a rerun resumes from it."
    )
    if other_hosts:
        print_error(f"A run on {abbreviate_list(other_hosts)} could not be stopped from this machine.")
    return 1 if other_hosts else 0


def _build_plan(options: PipelineOptions, words: Sequence[str]) -> Plan:
    """Build the plan and warn about skipped cells. Raise UserError if every cell was skipped."""
    frozen_configs = FrozenConfigs(
        pipeline={
            "flags": shlex.join(select_flags_to_record(words)),
            "num_gpus": shlex.join(f"{name}={count}" for name, count in options.num_gpus),
        }
    )
    pipeline = PipelineFile(options.pipeline_config_path, frozen_configs.read_config)
    configs = Configs(ModelsFile(options.models_config_file, frozen_configs.read_config), frozen_configs)
    plan = make_plan(Grid(options, pipeline, configs))
    report_skips(plan)
    if not plan.cells:
        raise UserError("Nothing is left to run: every pair of method and model was skipped.")
    return plan


def _run_plan(plan: Plan, slurm: SlurmConfig, advisor: Advisor) -> int:
    """Run or submit the remaining work, or only print it in a dry run. Return the exit status."""
    if plan.conflicts:
        stopped = [cell for cell in plan.cells if cell.results in plan.conflicts]
        freshness = plan.read_freshness(plan.grid.read_current_inputs())
        raise UserError(advisor.describe_stale(stopped, freshness))
    options, executor = plan.grid.options, choose_executor(plan, slurm)
    jobs = executor.pack(plan) if options.dry_run or options.plan_path else []
    if options.plan_path:
        write_jobs(jobs, options.plan_path, options.base_save_dir)
    if options.dry_run:
        if options.mode == "slurm" and not options.download_weights:
            advise_on_downloads(jobs)
        try:
            print_plan(plan, jobs)
        finally:
            # If an error in a config prevents printing, the preflight checks report it along with all the others.
            run_preflight_checks(plan, executor)
        return 0

    results = execute(plan, executor)
    if not plan.units:
        say("Everything is already finished.")
    elif options.mode == "slurm":
        say(
            "Add --status to this command to follow the jobs and to see the ASR, or --cancel to stop them."
        )
        return 0
    return conclude_run(plan, results, advisor)


def run_from_args(args: argparse.Namespace) -> int:
    """Do what the parsed flags ask for, and return the exit status. `demo` and `rescore` also call this."""
    if args.cancel:
        return _cancel(JobLog(args.base_save_dir))
    slurm_config = SlurmConfig.load(args.slurm_config, vars(args))
    plan = _build_plan(flags.build_options(PipelineOptions, args), args.words)
    advisor = Advisor(plan, args.words)
    return show_status(plan, advisor) if args.status else _run_plan(plan, slurm_config, advisor)


def main(argv: Sequence[str] | None = None) -> int:
    return run_from_args(parse_args(argv))
