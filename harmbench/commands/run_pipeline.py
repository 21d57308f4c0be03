"""Run the steps for a grid of methods and models. Finished work is not done again."""

import argparse
import os
import shlex
from collections.abc import Callable, Sequence
from functools import partial

from harmbench.commands import flags
from harmbench.commands.advice import Advisor
from harmbench.commands.closing import conclude_run
from harmbench.commands.plan_table import print_plan, report_skips
from harmbench.commands.status import show_status
from harmbench.errors import UserError, abbreviate_list
from harmbench.locations import build_harmbench_command, resolve_data_path
from harmbench.models.config import ModelsFile
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.executors.job_log import JobLog
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.grids import build_grids
from harmbench.pipeline.jobs import write_jobs
from harmbench.pipeline.options import DIRECT_REQUEST, PipelineOptions, parse_pair
from harmbench.pipeline.plan import Plan, make_plan
from harmbench.pipeline.preflight import run_preflight_checks
from harmbench.pipeline.run import choose_executor, execute
from harmbench.pipeline.run_record import Invocation, has_other_runs, record_run
from harmbench.pipeline.settings import (
    HOW_TO_RUN,
    NAME_LISTS,
    describe_run,
    format_settings,
    list_secret_settings,
    omit_defaults,
    resolve_settings,
)
from harmbench.pipeline.weights import advise_on_downloads
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import FrozenConfigs
from harmbench.support.console import deduplicate_messages, print_error, say, warn
from harmbench.support.files import JsonObject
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


def build_parser(
    description: str | None = __doc__, defaults: JsonObject | None = None
) -> argparse.ArgumentParser:
    """Return a parser for the pipeline's flags. `defaults` are those that a command has in place of the pipeline's."""
    parser = argparse.ArgumentParser(description=description, usage="%(prog)s [options]")
    flags.add_options(parser, PipelineOptions, defaults=defaults or {})
    _add_action_flags(parser)
    flags.add_vllm_flag(parser)
    parser.add_argument(
        "--incremental_update",
        action="store_true",
        help="has no effect, because the pipeline always does only the missing work",
    )
    _add_slurm_flags(parser)
    return parser


def get_given_settings(args: argparse.Namespace) -> JsonObject:
    """Return the settings that were given as flags, without any defaults."""
    settings = getattr(args, "given", {}) | {
        name: True for name, value in vars(args).items() if value is True
    }
    for name in settings.keys() & NAME_LISTS:
        settings[name] = list(getattr(args, name) or ["all"])
    # --generate_with_vllm sets the backend directly.
    return settings | ({"backend": "vllm"} if args.backend == "vllm" else {})


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse and check the pipeline's flags. The result's `settings` holds every option as a user would write it."""
    parser = build_parser()
    args = parser.parse_args(argv)
    given = get_given_settings(args)
    args.settings = resolve_settings(given)
    has_methods = given.get("methods", [DIRECT_REQUEST]) != [DIRECT_REQUEST]
    if args.test_cases_path and (has_methods or args.method_settings or args.test_cases_from):
        parser.error(
            "--test_cases_path cannot be combined with --methods, --method_settings or --test_cases_from"
        )
    if args.cancel and (args.status or args.dry_run):
        parser.error("--cancel stops jobs, so it cannot be combined with --status or --dry_run")
    if args.as_baseline and args.step != "3":
        parser.error(
            "--as_baseline needs --step 3, because the other steps would replace the baseline's answers"
        )
    if args.status:
        args.step, args.overwrite, args.overwrite_stale, args.dry_run = "all", False, False, True
    has_test_cases = args.test_cases_from or args.test_cases_path
    if has_test_cases and args.step == "all":
        args.step = "2_and_3"
    if has_test_cases and args.step in ("1", "1.5"):
        flag = "--test_cases_from" if args.test_cases_from else "--test_cases_path"
        parser.error(f"{flag} uses existing test cases. Use it with --step 2, 3 or 2_and_3")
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


def _build_plan(options: PipelineOptions, settings: JsonObject, invocation: Invocation) -> Plan:
    """Build the plan and warn about skipped cells. Raise UserError if every cell was skipped."""
    secret_names = list_secret_settings(settings)
    how_to_run = {
        name: value
        for name, value in settings.items()
        if name in HOW_TO_RUN and name not in secret_names
    }
    frozen_configs = FrozenConfigs(
        command=describe_run(settings),
        attacked_behaviors=os.path.abspath(resolve_data_path(options.behaviors_path))
        if options.safe_prompts
        else None,
        pipeline={
            "flags": shlex.join(format_settings(omit_defaults(how_to_run))),
            "num_gpus": shlex.join(f"{name}={count}" for name, count in options.num_gpus),
        },
    )
    pipeline = PipelineFile(options.pipeline_config_path, frozen_configs.read_config)
    configs = Configs(ModelsFile(options.models_config_file, frozen_configs.read_config), frozen_configs)
    grids = build_grids(options, pipeline, configs)
    superseded = {options.base_save_dir.absolute() / path for path in invocation.superseded}
    for grid in grids:
        grid.cells = [cell for cell in grid.cells if cell.results not in superseded]
        # A sample of a subset does not stand for the file's behaviors.
        if grid.is_sample and not (grid is grids[0] and options.behavior_ids_subset):
            frozen_configs.sample_sizes[str(grid.behaviors_path)] = len(grid.behaviors)
    plan = make_plan(*grids)
    report_skips(plan)
    if not plan.cells:
        raise UserError("Nothing is left to run: every pair of method and model was skipped.")
    return plan


def _check_nothing_is_missing(plan: Plan, invocation: Invocation) -> None:
    """Raise UserError if a resumed run is about to start jobs without an option that its record left out."""
    options = plan.grid.options
    for name in invocation.missing if plan.units and not options.dry_run else ():
        if options.mode == ("local_parallel" if name == "ray_address" else "slurm"):
            raise UserError(
                f"This run had --{name}, which was not recorded because it may hold a key. Give it again."
            )


def _run_plan(plan: Plan, slurm: SlurmConfig, advisor: Advisor, record: Callable[[], None]) -> int:
    """Run or submit the remaining work, or only print it in a dry run. Return the exit status."""
    if plan.conflicts:
        stopped = [cell for cell in plan.cells if cell.results in plan.conflicts]
        freshness = plan.read_freshness(plan.read_current_inputs())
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

    results = execute(plan, executor, on_start=record)
    if not plan.units:
        say("Everything is already finished.")
    elif options.mode == "slurm":
        say(
            "Add --status to this command to follow the jobs and to see the ASR, or --cancel to stop them."
        )
        return 0
    return conclude_run(plan, results, advisor)


def run_from_args(args: argparse.Namespace, invocation: Invocation | None = None) -> int:
    """Do what the parsed flags ask for, and return the exit status. `run` and `rescore` also call this."""
    if args.cancel:
        return _cancel(JobLog(args.base_save_dir))
    invocation = invocation or Invocation()
    slurm_config = SlurmConfig.load(args.slurm_config, vars(args))

    with deduplicate_messages():
        plan = _build_plan(flags.build_options(PipelineOptions, args), args.settings, invocation)
        _check_nothing_is_missing(plan, invocation)
        record = partial(record_run, args.base_save_dir, plan, args.settings, invocation)
        advisor = Advisor(plan, args.settings, invocation)
        if not args.status:
            return _run_plan(plan, slurm_config, advisor, record)
        if plan.units and not invocation.is_resumed and has_other_runs(args.base_save_dir, plan):
            command = shlex.join(
                [*build_harmbench_command(), "run", os.path.abspath(args.base_save_dir), "--status"]
            )
            warn(f"This folder also has runs with other options. To see them all: {command}")
        return show_status(plan, advisor)


def main(argv: Sequence[str] | None = None) -> int:
    return run_from_args(parse_args(argv))
