"""Run the steps for a grid of methods and models. Finished work is not done again."""

import argparse
import sys
from collections.abc import Sequence

from harmbench.commands import flags
from harmbench.commands.closing import conclude_run
from harmbench.commands.plan_table import print_plan, report_skips
from harmbench.commands.status import show_status
from harmbench.errors import UserError, abbreviate_list
from harmbench.locations import command_for
from harmbench.models.config import ModelsFile
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.executors.job_log import JobLog
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.jobs import write_jobs
from harmbench.pipeline.options import PipelineOptions, parse_pair
from harmbench.pipeline.plan import Plan, make_plan
from harmbench.pipeline.preflight import preflight
from harmbench.pipeline.run import choose_executor, execute
from harmbench.pipeline.weights import advise_on_downloads
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import FrozenConfigs
from harmbench.support.console import print_error, say
from harmbench.support.options import Flag


def _add_actions(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--status", action="store_true", help="show how far each step has come, and run nothing"
    )
    parser.add_argument(
        "--cancel", action="store_true", help="end every job of --base_save_dir, and run nothing"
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
    parser = flags.parser_for(PipelineOptions, __doc__)
    _add_actions(parser)
    flags.add_original_generation_flags(parser)
    _add_slurm_flags(parser)
    args = parser.parse_args(argv)
    args.words = list(sys.argv[1:] if argv is None else argv)
    if args.cancel and (args.status or args.dry_run):
        parser.error("--cancel ends jobs, so it does not go with --status or --dry_run")
    if args.status:
        args.step, args.overwrite, args.dry_run = "all", False, True
    if args.test_cases_from and args.step == "all":
        args.step = "2_and_3"
    if args.test_cases_from and args.step in ("1", "1.5"):
        parser.error("--test_cases_from uses test cases that exist. Give it --step 2, 3 or 2_and_3")
    return args


def _rerun_command(words: list[str]) -> list[str]:
    """This command, without its choice of cells and steps."""
    choice = argparse.ArgumentParser(allow_abbrev=False)
    flags.add_options(choice, PipelineOptions, "methods", "models", "step", "overwrite")
    _add_actions(choice)
    return [*command_for("run_pipeline"), *choice.parse_known_args(words)[1]]


def _cancel(job_log: JobLog) -> int:
    count, elsewhere = job_log.cancel()
    say(
        f"Cancelled {count} job(s) of {job_log.path.parent}. Finished work is kept, and a rerun goes on from it."
    )
    if elsewhere:
        print_error(f"A run on {abbreviate_list(elsewhere)} could not be ended from here.")
    return 1 if elsewhere else 0


def _plan(options: PipelineOptions) -> Plan:
    snapshot = FrozenConfigs()
    pipeline = PipelineFile(options.pipeline_config_path, snapshot.read_config)
    configs = Configs(ModelsFile(options.models_config_file, snapshot.read_config), snapshot)
    plan = make_plan(Grid(options, pipeline, configs))
    report_skips(plan)
    if not plan.cells:
        raise UserError("Nothing is left to run: every pair of method and model was skipped.")
    return plan


def _run(plan: Plan, slurm: SlurmConfig) -> int:
    """Do, submit or only show the work that is left, and return the exit status."""
    plan.raise_conflicts()
    options, executor = plan.grid.options, choose_executor(plan, slurm)
    jobs = executor.pack(plan) if options.dry_run or options.plan_path else []
    if options.plan_path:
        write_jobs(jobs, options.plan_path, options.base_save_dir)
    if options.mode == "slurm" and not options.download_weights:
        advise_on_downloads(plan, len(jobs) or slurm.max_jobs)
    if options.dry_run:
        try:
            print_plan(plan, jobs)
        finally:  # if a config is too flawed to be printed, the checks name that flaw along with all others
            preflight(plan, executor)
        return 0

    results = execute(plan, executor)
    if not plan.units:
        say("Everything is already finished.")
    elif options.mode == "slurm":
        say(
            "Add --status to this command to follow the jobs and to see the ASR, or --cancel to end them."
        )
        return 0
    return conclude_run(plan, results)


def carry_out(args: argparse.Namespace) -> int:
    """Do what the parsed flags ask for. `demo` and `rescore` come here too."""
    if args.cancel:
        return _cancel(JobLog(args.base_save_dir))
    slurm_config = SlurmConfig.load(args.slurm_config, vars(args))
    plan = _plan(flags.as_options(PipelineOptions, args))
    return show_status(plan, _rerun_command(args.words)) if args.status else _run(plan, slurm_config)


def main(argv: Sequence[str] | None = None) -> int:
    return carry_out(parse_args(argv))
