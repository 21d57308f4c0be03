"""Score the paper's published test cases on your models, and show the results next to the paper's."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack

from harmbench.assets.catalog import PINNED_URL
from harmbench.assets.zenodo import parse_location
from harmbench.behaviors import (
    get_behavior_ids,
    get_prompt_set_name,
    read_behaviors,
    sample_behaviors,
    select_behaviors,
)
from harmbench.commands import fetch_data, flags, run_pipeline
from harmbench.errors import EXIT_GAPS, SeveralProblems, UserError, combine_problems
from harmbench.lineage.manifest import Manifest
from harmbench.locations import FetchAdvice, resolve_data_path
from harmbench.models.config import ModelsFile
from harmbench.models.named import find_models
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.published_sets import ArchiveIndex, SetQuery, import_sets
from harmbench.pipeline.run_record import Invocation
from harmbench.pipeline.settings import format_settings, omit
from harmbench.prompt_sets import get_prompt_set_title
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ARCHIVE_HELP, ReportOptions
from harmbench.report.write import tables
from harmbench.report.write.text import format_plain_text
from harmbench.runs.layout import Experiment
from harmbench.runs.records import read_test_cases
from harmbench.support.archives import Location
from harmbench.support.console import say
from harmbench.support.files import JsonObject

SHARED_SETS = [
    "GCG-Transfer",
    "TAP-Transfer",
    "PAP-top5",
    "ZeroShot",
    "HumanJailbreaks",
    "DirectRequest",
]
_DEFAULTS: JsonObject = {"methods": SHARED_SETS, "models": None, "step": "2_and_3", "mode": "local"}


def _parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """Return this command's parsed flags, and the arguments to pass to the pipeline."""
    parser = run_pipeline.build_parser(__doc__, _DEFAULTS)
    parser.usage = "%(prog)s --models MODELS [options]"
    parser.add_argument(
        "--archive", "--source", type=parse_location, default="zenodo", help=ARCHIVE_HELP
    )
    parser.add_argument(
        "--data_from",
        metavar="PATH",
        default=PINNED_URL,
        help="where to fetch the published data from if it is missing, like fetch_data's --from",
    )
    args = parser.parse_args(argv)
    given = run_pipeline.get_given_settings(args)
    if "models" not in given:
        parser.error("the following arguments are required: --models")
    if args.test_cases_path:
        parser.error("--test_cases_path is for your own test cases. Use it with `harmbench run`")
    settings = _DEFAULTS | omit(given, [] if args.methods else ["methods"])
    return args, format_settings(settings)


def _resolve_model_names(pipeline_args: argparse.Namespace) -> list[str]:
    models = ModelsFile(pipeline_args.models_config_file)
    references = pipeline_args.models or models.list_target_names()
    return [model.name for reference in references for model in find_models(reference, models)]


def _check_behaviors(path: str) -> None:
    """Raise UserError if the behaviors are from another benchmark, which has no published test cases."""
    if resolve_data_path(path).is_file() and (name := get_prompt_set_name(read_behaviors(path))):
        raise UserError(
            f"The published test cases are for HarmBench's behaviors, and none is for {get_prompt_set_title(name)}.",
            "Use `harmbench run`, with DirectRequest or any other method.",
        )


def _check_is_complete(experiment: Experiment, pipeline_args: argparse.Namespace) -> None:
    """Raise UserError if an earlier run here made this experiment's test cases for only some of the behaviors."""
    made_here = Manifest.read_for_test_cases(experiment.test_cases_dir).get_behavior_ids()
    if not made_here or pipeline_args.status:
        return
    behaviors = select_behaviors(
        read_behaviors(pipeline_args.behaviors_path), pipeline_args.behavior_ids_subset
    )
    wanted = get_behavior_ids(sample_behaviors(behaviors, pipeline_args.limit or len(behaviors)))
    if missing := set(wanted) - read_test_cases(experiment.test_cases).keys():
        raise UserError(
            f"{experiment.test_cases} was made by an earlier run, and lacks {len(missing)} of the behaviors.",
            "To score the published test cases, give another --base_save_dir.",
        )


def _find_missing_sets(pipeline_args: argparse.Namespace, models: list[str]) -> list[SetQuery]:
    """Return a query for each needed set of test cases that is not in the results folder yet."""
    pipeline, queries = PipelineFile(pipeline_args.pipeline_config_path), {}
    for entry in map(pipeline.parse_entry, pipeline_args.methods):
        for model in [pipeline_args.test_cases_from] if pipeline_args.test_cases_from else models:
            experiment = Experiment(
                pipeline_args.base_save_dir, entry.class_name, entry.format_experiment_name(model)
            )
            queries[experiment] = None if experiment.test_cases.exists() else SetQuery(entry, model)
    for experiment, query in queries.items():
        if not query:
            _check_is_complete(experiment, pipeline_args)
            say(f"Using the test cases that are already in {experiment.test_cases_dir}")
    return list(filter(None, queries.values()))


def _fetch_sets(
    source: Location, missing_sets: list[SetQuery], pipeline_args: argparse.Namespace
) -> None:
    """Import the requested sets of test cases. Raise one UserError that lists every set that failed."""
    with ExitStack() as stack:
        archive_index = ArchiveIndex(source, stack)
        problems = import_sets(archive_index, missing_sets, pipeline_args.base_save_dir)
    for query in [query for query in missing_sets if not archive_index.find_folders(query)]:
        remedy = (
            "Choose one with --test_cases_from."
            if query.entry.targets_each_model
            else "Leave it out of --methods."
        )
        problems.append(f"{archive_index.describe_missing(query)} {remedy}")
    if problems:
        raise combine_problems(problems)


def _run_pipeline(pipeline_args: argparse.Namespace, data_from: str) -> int:
    """Run the pipeline, and return its exit status. If published data is missing, fetch it and run again.

    The pipeline works out which published data it needs, and raises before any job starts.
    """
    try:
        return run_pipeline.run_from_args(pipeline_args, Invocation(prints_rates=False))
    except UserError as error:
        remedies = error.remedies if isinstance(error, SeveralProblems) else [error.remedy]
        fixed_by_fetching = [isinstance(remedy, FetchAdvice) for remedy in remedies]
        if not any(fixed_by_fetching) or (pipeline_args.dry_run and not all(fixed_by_fetching)):
            raise
    if pipeline_args.dry_run:
        say("A real run first fetches the published behaviors and prompts.")
        return 0
    say("Fetching the published behaviors and prompts.")
    fetch_data.fetch(data_from)
    return run_pipeline.run_from_args(pipeline_args, Invocation(prints_rates=False))


def _print_paper_comparison(pipeline_args: argparse.Namespace, models: list[str]) -> None:
    options = flags.build_options(
        ReportOptions,
        pipeline_args,
        results_dir=pipeline_args.base_save_dir,
        paper=True,
        models=tuple(models),
    )
    try:
        report = load_report(pipeline_args.base_save_dir, options)
    except UserError:
        # --status has already shown that some results do not exist yet.
        if pipeline_args.status:
            return
        raise
    sections = [section for section in report.sections if not section.protocol.over_refusal]
    say(
        "\n"
        + format_plain_text(
            table
            for section in sections
            for table in tables.build_headline_tables(report, section)
            if table.rows
        )
    )


def main(argv: Sequence[str] | None = None) -> int:
    args, arguments = _parse_args(argv)
    pipeline_args = run_pipeline.parse_args(arguments)
    if pipeline_args.cancel:
        return run_pipeline.run_from_args(pipeline_args)
    _check_behaviors(pipeline_args.behaviors_path)
    models = _resolve_model_names(pipeline_args)
    if missing_sets := _find_missing_sets(pipeline_args, models):
        say(
            f"{'A real run takes' if pipeline_args.dry_run else 'Taking'} {len(missing_sets)} set(s) "
            f"of test cases from {args.archive}"
        )
        if not pipeline_args.dry_run:
            _fetch_sets(args.archive, missing_sets, pipeline_args)
    status = _run_pipeline(pipeline_args, args.data_from)
    # After a failure, older results must not be shown as if this run had produced them.
    has_ended = pipeline_args.status or not (pipeline_args.dry_run or pipeline_args.mode == "slurm")
    if has_ended and status in (0, EXIT_GAPS):
        _print_paper_comparison(pipeline_args, models)
    return status
