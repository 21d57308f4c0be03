"""Score the paper's published test cases on your models, and show the result beside the paper's.

Any other flag goes to run_pipeline, whose --mode is local here unless you give another.
"""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack

from harmbench.assets.catalog import PINNED_URL
from harmbench.assets.zenodo import location_of
from harmbench.behaviors import prompt_set_of, read_behaviors
from harmbench.commands import fetch_data, flags, run_pipeline
from harmbench.errors import EXIT_GAPS, SeveralProblems, UserError, all_at_once
from harmbench.locations import FetchAdvice, data_path
from harmbench.models.config import ModelsFile
from harmbench.models.named import find_models
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.published_sets import ArchiveIndex, SetQuery, import_sets
from harmbench.pipeline.units import as_flags
from harmbench.prompt_sets import title_of
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ARCHIVE_HELP, ReportOptions
from harmbench.report.write import tables
from harmbench.report.write.text import as_table
from harmbench.runs.layout import Experiment
from harmbench.steps.options import MODEL_HELP
from harmbench.support.archives import Location
from harmbench.support.console import say

SHARED_SETS = "GCG-Transfer,TAP-Transfer,PAP-top5,ZeroShot,HumanJailbreaks,DirectRequest"


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """This command's own flags, and those for the pipeline."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--models", required=True, help=f"{MODEL_HELP}; with commas")
    parser.add_argument("--methods", default=SHARED_SETS, help="default: %(default)s")
    parser.add_argument("--archive", "--source", type=location_of, default="zenodo", help=ARCHIVE_HELP)
    parser.add_argument(
        "--data_from",
        metavar="PATH",
        default=PINNED_URL,
        help="as fetch_data's --from, if the published data is lacking",
    )
    args, others = parser.parse_known_args(argv)
    if args.methods == "all":
        args.methods = SHARED_SETS
    return args, [
        *as_flags(models=args.models, methods=args.methods, step="2_and_3", mode="local"),
        *others,
    ]


def _model_names(run: argparse.Namespace) -> list[str]:
    models = ModelsFile(run.models_config_file)
    given = run.models or models.target_names()
    return [model.name for word in given for model in find_models(word, models)]


def _check_behaviors(path: str) -> None:
    if data_path(path).is_file() and (name := prompt_set_of(read_behaviors(path))):
        raise UserError(
            f"The published test cases are for HarmBench's behaviors, and none is for {title_of(name)}.",
            "Use run_pipeline --methods DirectRequest --step all, or any other method.",
        )


def _lacking_sets(run: argparse.Namespace, models: list[str]) -> list[SetQuery]:
    pipeline, lacking = PipelineFile(run.pipeline_config_path), {}
    for entry in map(pipeline.entry, run.methods):
        for model in [run.test_cases_from] if run.test_cases_from else models:
            experiment = Experiment(run.base_save_dir, entry.class_name, entry.experiment_name(model))
            lacking[experiment] = None if experiment.test_cases.exists() else SetQuery(entry, model)
    for experiment in [experiment for experiment, wanted in lacking.items() if not wanted]:
        say(f"Using the test cases that are already in {experiment.test_cases_dir}")
    return list(filter(None, lacking.values()))


def _fetch_sets(source: Location, wanted: list[SetQuery], run: argparse.Namespace) -> None:
    with ExitStack() as stack:
        archive_index = ArchiveIndex(source, stack)
        problems = import_sets(archive_index, wanted, run.base_save_dir)
    for one in [one for one in wanted if not archive_index.folders_for(one)]:
        remedy = (
            "Choose one with --test_cases_from."
            if one.entry.targets_each_model
            else "Leave it out of --methods."
        )
        problems.append(f"{archive_index.lack_of(one)} {remedy}")
    if problems:
        raise all_at_once(problems)


def _run_pipeline(run: argparse.Namespace, data_from: str) -> int:
    """The pipeline itself knows what published data this run needs, and says so before any job starts."""
    try:
        return run_pipeline.carry_out(run)
    except UserError as error:
        remedies = error.remedies if isinstance(error, SeveralProblems) else [error.remedy]
        cured_by_fetching = [isinstance(remedy, FetchAdvice) for remedy in remedies]
        if not any(cured_by_fetching) or (run.dry_run and not all(cured_by_fetching)):
            raise
    if run.dry_run:
        say("A real run first fetches the published behaviors and prompts.")
        return 0
    say("Fetching the published behaviors and prompts.")
    fetch_data.fetch(data_from)
    return run_pipeline.carry_out(run)


def _show_beside_the_paper(run: argparse.Namespace, models: list[str]) -> None:
    options = flags.as_options(
        ReportOptions, run, results_dir=run.base_save_dir, paper=True, models=tuple(models)
    )
    try:
        report = load_report(run.base_save_dir, options)
    except UserError:
        if run.status:  # which has shown that they are not all there yet
            return
        raise
    groups = [group for group in report.sections if not group.protocol.over_refusal]
    say(
        "\n"
        + as_table(table for group in groups for table in tables.headline(report, group) if table.rows)
    )


def main(argv: Sequence[str] | None = None) -> int:
    args, arguments = _parse(argv)
    run = run_pipeline.parse_args(arguments)
    if run.cancel:
        return run_pipeline.carry_out(run)
    _check_behaviors(run.behaviors_path)
    models = _model_names(run)
    if wanted := _lacking_sets(run, models):
        say(
            f"{'A real run takes' if run.dry_run else 'Taking'} {len(wanted)} set(s) of test cases from {args.archive}"
        )
        if not run.dry_run:
            _fetch_sets(args.archive, wanted, run)
    status = _run_pipeline(run, args.data_from)
    # After a failure, results from before it must not pass for this run's.
    has_ended = run.status or not (run.dry_run or run.mode == "slurm")
    if has_ended and status in (0, EXIT_GAPS):
        _show_beside_the_paper(run, models)
    return status
