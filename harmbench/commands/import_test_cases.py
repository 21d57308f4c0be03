"""Take the chosen methods' test cases out of an archive of results, such as the one on Zenodo (record 10714577)."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.errors import UserError
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.published_sets import Wanted, install, staged_sets
from harmbench.runs.records import read_test_cases
from harmbench.support.console import complain, say, warn


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a zip, a tar or a folder")
    parser.add_argument("--methods", required=True, help="entries of the pipeline config, with commas, or all")
    parser.add_argument("--models", default="all", help="of methods with a set per model, only these models' sets")
    parser.add_argument("--within", default="", metavar="FOLDER", help="look only under this folder of the source")
    flags.add_pipeline_paths(parser)
    parser.add_argument("--overwrite", action="store_true", help="set aside other test cases that are in the way")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    pipeline = PipelineFile(args.pipeline_config_path)
    method_names = pipeline.default_names() if args.methods == "all" else flags.names(args.methods, "--methods")
    model_names = [None] if args.models == "all" else flags.names(args.models, "--models")
    wanted = [Wanted(pipeline.entry(name), model_name) for name in method_names for model_name in model_names]

    problems = []
    with staged_sets(args.source, wanted, args.base_save_dir, args.within) as found:
        for experiment, copies in found.items():
            try:
                install(experiment, copies, args.overwrite)
            except UserError as error:
                problems.append(str(error))
                continue
            test_cases = read_test_cases(experiment.test_cases)
            count = sum(map(len, test_cases.values()))
            say(f"{experiment.test_cases}: {count} test case(s) for {len(test_cases)} behaviour(s)")

    absent = (str(one) for one in wanted if not any(one.matches(each.class_name, each.name) for each in found))
    for folder in dict.fromkeys(absent):
        # `all` also names methods that the source never had.
        if args.methods == "all" and found:
            warn(f"{args.source} has no folder {folder}")
        else:
            problems.append(f"{args.source} has no folder {folder}")
    for problem in problems:
        complain(problem)
    return 1 if problems else 0
