"""Write each cell of a results folder in the format of another tool."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.reading import report_left_out
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import CellFilter, ReportOptions
from harmbench.report.write.every_eval_ever import RELATIONSHIPS, Evaluator, save_aggregates
from harmbench.report.write.inspect_logs import save_logs
from harmbench.report.write.text import make_printable
from harmbench.support.console import say


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = flags.make_parser(CellFilter, __doc__)
    parser.add_argument(
        "--format",
        choices=["inspect", "eee"],
        required=True,
        help="inspect writes Inspect logs, with every test case and answer; "
        "eee writes Every Eval Ever aggregate records, with no test cases or answers",
    )
    parser.add_argument("--save_path", type=Path, required=True, help="the folder to write the files to")
    parser.add_argument(
        "--organization",
        default="local",
        help="for eee: the organization that ran the evaluation, also named as the developer of any model "
        "that has no Hub name (default: %(default)s)",
    )
    parser.add_argument(
        "--relationship",
        choices=RELATIONSHIPS,
        default="other",
        help="for eee: the organization's relationship to the model (default: %(default)s)",
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    options = flags.build_options(ReportOptions, args)
    report = load_report(args.results_dir, options)
    if args.format == "eee":
        saved = save_aggregates(report, args.save_path, Evaluator(args.organization, args.relationship))
    else:
        saved = save_logs(report, options, args.save_path)
    say(make_printable(f"Saved {len(saved)} file(s) in {args.save_path}"))
    return report_left_out(report)
