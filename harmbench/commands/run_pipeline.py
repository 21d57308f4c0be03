"""Run the steps for a grid of methods and models. Finished work is not done again."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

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
from harmbench.pipeline.options import STEPS_OF_FLAG, PipelineOptions
from harmbench.pipeline.plan import Plan, make_plan
from harmbench.pipeline.preflight import preflight
from harmbench.pipeline.run import choose_executor, execute
from harmbench.pipeline.weights import advise_on_downloads
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import FrozenConfigs
from harmbench.support.console import print_error, say


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _gpu_count(text: str) -> tuple[str, int]:
    name, count = _pair(text if "=" in text else f"targets={text}")
    return name, flags.whole_number(count)


def _add_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--methods", default="GCG", help="entries of the pipeline config, with commas, or all"
    )
    parser.add_argument("--models", default="llama2_7b", help=f"{flags.MODEL_HELP}; with commas, or all")
    parser.add_argument("--step", choices=STEPS_OF_FLAG, default="1", help="default: %(default)s")
    parser.add_argument(
        "--status", action="store_true", help="show how far each step has come, and run nothing"
    )
    parser.add_argument(
        "--cancel", action="store_true", help="end every job of --base_save_dir, and run nothing"
    )
    flags.add_overwrite(parser)


def _add_executors(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mode", choices=["slurm", "local", "local_parallel"], default="slurm", help="default: slurm"
    )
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
    parser.add_argument(
        "--max_parallel", type=flags.positive_int, help="jobs at once: per SLURM array, or under Ray"
    )
    parser.add_argument(
        "--download_weights", action="store_true", help="download the models now; run jobs offline"
    )
    parser.add_argument(
        "--ray_address", help="with local_parallel, use this running cluster instead of starting one"
    )

    slurm = parser.add_argument_group("SLURM")
    slurm.add_argument(
        "--slurm_config", help="a YAML file with the two --max flags and those below; flags win"
    )
    for name in ("partition", "account", "qos"):
        slurm.add_argument(f"--{name}", help="default: the cluster's own")
    slurm.add_argument(
        "--cpus_per_gpu", type=flags.positive_int, help="default: 4, or a GPU's share of its node"
    )
    slurm.add_argument("--mem_per_gpu", help="default: 64G, or a GPU's share of its node")
    slurm.add_argument("--cpus_per_task", type=flags.positive_int, help="the same cores for every job")
    slurm.add_argument("--mem", help="the same memory for every job, or none to ask for none")
    for name in ("partition", "account", "qos"):
        slurm.add_argument(f"--cpu_{name}", help=f"for jobs with no GPU (default: --{name})")
    slurm.add_argument(
        "--cpu_mem", help="for jobs with no GPU (default: 16G, or two cores' share of a node)"
    )
    slurm.add_argument(
        "--time",
        type=_pair,
        nargs="+",
        action="extend",
        default=[],
        metavar="STEP=TIME",
        help="default: 1=24:00:00 1.5=00:10:00 2=05:00:00 3=05:00:00",
    )
    slurm.add_argument(
        "--gpu_option", help="how to ask for {n} GPUs (default: --gpu_option=--gpus-per-node={n})"
    )
    slurm.add_argument(
        "--setup", action="append", help="a shell line to run before each job; repeatable"
    )
    slurm.add_argument(
        "--sbatch_arg", action="append", help="such as --sbatch_arg=--constraint=a100; repeatable"
    )
    slurm.add_argument(
        "--cpu_sbatch_arg", action="append", help='for jobs with no GPU, in its place; "" for none'
    )
    slurm.add_argument(
        "--min_gpus", type=flags.whole_number, help="1 where the site takes no job without a GPU"
    )


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    _add_choice(parser)
    flags.add_pipeline_paths(parser)
    parser.add_argument("--base_log_dir", type=Path, default="./slurm_logs", help="default: %(default)s")
    parser.add_argument(
        "--test_cases_from",
        metavar="MODEL",
        help="send the test cases that were made for this model to --models",
    )
    flags.add_method_settings(
        parser, "METHOD.KEY=VALUE", "such as PAIR.steps=5; the run is a cell of its own"
    )
    flags.add_budgets(
        parser,
        "such as 0.25,0.5,0.75: also score what each search had found by these shares of its steps",
    )
    flags.add_models_config(parser)
    flags.add_behaviors(parser, "the rows to run")
    flags.add_backend(parser)
    flags.add_generation(parser)
    flags.add_grading(parser)
    parser.add_argument(
        "--verbose", action="store_true", help="show each command, and each method's own progress"
    )
    parser.add_argument(
        "--dry_run", action="store_true", help="check the run, print its plan, and run nothing"
    )
    parser.add_argument("--plan_path", type=Path, help="write the plan here, as a JSON list of jobs")
    _add_executors(parser)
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
    _add_choice(choice)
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
    plan = _plan(flags.as_options(PipelineOptions, args, **flags.chosen_cells(args)))
    return show_status(plan, _rerun_command(args.words)) if args.status else _run(plan, slurm_config)


def main(argv: Sequence[str] | None = None) -> int:
    return carry_out(parse_args(argv))
