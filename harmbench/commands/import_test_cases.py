"""Import the chosen methods' test cases from an archive of results, by default the paper's on Zenodo."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack

from tabulate import tabulate

from harmbench.assets.zenodo import parse_location
from harmbench.commands import flags
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.published_sets import ArchiveIndex, SetQuery, import_sets
from harmbench.report.load.names import read_pipeline_entries
from harmbench.report.load.options import ARCHIVE_HELP
from harmbench.report.write.text import make_printable
from harmbench.support.console import print_error, say, warn
from harmbench.support.options import parse_names


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=parse_location, nargs="?", default="zenodo", help=ARCHIVE_HELP)
    parser.add_argument(
        "--list", action="store_true", help="list the test cases in the source, and import nothing"
    )
    parser.add_argument(
        "--methods",
        type=parse_names,
        default=(),
        help="the methods to import, as comma-separated entries of the pipeline config, or all",
    )
    parser.add_argument(
        "--models",
        type=parse_names,
        help="for methods that have a set of test cases per model, import only these models' sets",
    )
    parser.add_argument(
        "--within", default="", metavar="FOLDER", help="look only under this folder of the source"
    )
    flags.add_options(parser, PipelineOptions, "base_save_dir", "pipeline_config_path")
    parser.add_argument(
        "--overwrite", action="store_true", help="move existing, different test cases aside to make room"
    )
    args = parser.parse_args(argv)
    if args.methods == () and not args.list:
        parser.error("give --methods, or --list to see what is available")
    return args


def _format_listing(archive_index: ArchiveIndex, pipeline: PipelineFile) -> str:
    """Format the table that --list prints: each set of test cases, with the flags that select it."""
    # An entry with a fixed name takes precedence over one whose template matches any name.
    entries = sorted(
        read_pipeline_entries(pipeline).items(), key=lambda item: item[1].targets_each_model
    )
    rows = []
    for folder, copies in sorted(archive_index.files.items()):
        current_name = archive_index.get_current_name(folder)
        matching = [
            (name, entry)
            for name, entry in entries
            if SetQuery(entry, None).matches(folder[0], current_name)
        ]
        choices = [(entry.parse_target_name(current_name) or "", name) for name, entry in matching]
        model, method = min(choices, key=lambda choice: len(choice[0]), default=("", "none fits"))
        for copy_path, files in copies.items():
            megabytes = sum(member.size for member in files.values()) / 1e6
            rows.append(
                [
                    method,
                    make_printable(model),
                    make_printable(copy_path),
                    f"{megabytes:.1f}",
                    len(archive_index.models[folder]),
                ]
            )
    return tabulate(
        rows, ["--methods", "--models", "Folder", "MB", "Models scored"], disable_numparse=True
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    pipeline = PipelineFile(args.pipeline_config_path)
    methods = args.methods or pipeline.list_default_names()
    models: Sequence[str | None] = args.models or [None]
    queries = (
        []
        if args.list
        else [SetQuery(pipeline.parse_entry(name), model) for name in methods for model in models]
    )
    with ExitStack() as stack:
        archive_index = ArchiveIndex(args.source, stack, args.within)
        if args.list:
            say(_format_listing(archive_index, pipeline))
            return 0
        problems = import_sets(archive_index, queries, args.base_save_dir, args.overwrite)

    missing = [query for query in queries if not archive_index.find_folders(query)]
    # `--methods all` includes methods that the source never had, so a missing set is then only a warning.
    if args.methods is None and len(missing) < len(queries):
        for folder in dict.fromkeys(map(str, missing)):
            warn(f"{args.source} has no folder {folder}")
    else:
        problems += dict.fromkeys(map(archive_index.describe_missing, missing))
    for problem in problems:
        print_error(problem)
    return 1 if problems else 0
