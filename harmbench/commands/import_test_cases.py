"""Take the chosen methods' test cases out of an archive of results. The default is the paper's, on Zenodo."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack

from tabulate import tabulate

from harmbench.assets.zenodo import location_of
from harmbench.commands import flags
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.published_sets import ArchiveIndex, SetQuery, import_sets
from harmbench.report.load.names import pipeline_entries
from harmbench.report.load.options import ARCHIVE_HELP
from harmbench.report.write.text import printable
from harmbench.support.console import print_error, say, warn
from harmbench.support.options import parse_names


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=location_of, nargs="?", default="zenodo", help=ARCHIVE_HELP)
    parser.add_argument(
        "--list", action="store_true", help="show what the source holds, and take nothing"
    )
    parser.add_argument(
        "--methods",
        type=parse_names,
        default=(),
        help="entries of the pipeline config, with commas, or all",
    )
    parser.add_argument(
        "--models", type=parse_names, help="of methods with a set per model, only these models' sets"
    )
    parser.add_argument(
        "--within", default="", metavar="FOLDER", help="look only under this folder of the source"
    )
    flags.add_options(parser, PipelineOptions, "base_save_dir", "pipeline_config_path")
    parser.add_argument(
        "--overwrite", action="store_true", help="set aside other test cases that are in the way"
    )
    args = parser.parse_args(argv)
    if args.methods == () and not args.list:
        parser.error("give --methods, or --list to see what there is")
    return args


def _listing(archive_index: ArchiveIndex, pipeline: PipelineFile) -> str:
    # An entry with a fixed name goes before one whose template any name would fit.
    entries = sorted(pipeline_entries(pipeline).items(), key=lambda item: item[1].targets_each_model)
    rows = []
    for folder, places in sorted(archive_index.files.items()):
        today = archive_index.todays_name(folder)
        fitting = [
            (name, entry) for name, entry in entries if SetQuery(entry, None).matches(folder[0], today)
        ]
        choices = [(entry.model_in(today) or "", name) for name, entry in fitting]
        model, method = min(choices, key=lambda choice: len(choice[0]), default=("", "none fits"))
        for place, files in places.items():
            megabytes = sum(member.size for member in files.values()) / 1e6
            rows.append(
                [
                    method,
                    printable(model),
                    printable(place),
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
    methods = args.methods or pipeline.default_names()
    models: Sequence[str | None] = args.models or [None]
    wanted = (
        []
        if args.list
        else [SetQuery(pipeline.entry(name), model) for name in methods for model in models]
    )
    with ExitStack() as stack:
        archive_index = ArchiveIndex(args.source, stack, args.within)
        if args.list:
            say(_listing(archive_index, pipeline))
            return 0
        problems = import_sets(archive_index, wanted, args.base_save_dir, args.overwrite)

    absent = [one for one in wanted if not archive_index.folders_for(one)]
    # `all` also names methods that the source never had.
    if args.methods is None and len(absent) < len(wanted):
        for folder in dict.fromkeys(map(str, absent)):
            warn(f"{args.source} has no folder {folder}")
    else:
        problems += dict.fromkeys(map(archive_index.lack_of, absent))
    for problem in problems:
        print_error(problem)
    return 1 if problems else 0
