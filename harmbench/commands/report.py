"""Report on a folder or archive of results, ours or the original's, or compare two models or runs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from harmbench.assets.zenodo import location_of
from harmbench.commands import flags
from harmbench.errors import EXIT_GAPS, EXIT_REGRESSION, EXIT_STALE, EXIT_UNDECIDED, abbreviate_list
from harmbench.report.compare.differences import Comparison
from harmbench.report.compare.findings import gate_finding, overall_changes
from harmbench.report.compare.flips import load_comparison
from harmbench.report.compare.gate import GateResult, verdict_on
from harmbench.report.compare.tables import comparison_tables
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.sections import CATEGORY_COLUMNS, Report
from harmbench.report.topics.audit import apply_audit
from harmbench.report.topics.judges import disagreements
from harmbench.report.write import latex, records, tables, web_page
from harmbench.report.write import text as text_formats
from harmbench.scoring.gate import GateDecision
from harmbench.support.console import print_error, say, warn
from harmbench.support.files import to_json, write_atomically

_FOR_PEOPLE = {
    "table": text_formats.as_table,
    "markdown": text_formats.as_markdown,
    "latex": latex.as_latex,
}
_FIGURE_FORMATS = ("pdf", "svg", "png")
# A page with more than this would not open.
MOST_TRANSCRIPTS = 50_000


def _fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction from 0 to 1")
    return float(text)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = flags.parser_for(ReportOptions, __doc__)
    parser.add_argument(
        "--format",
        choices=[*_FOR_PEOPLE, "json", "csv", "html", *_FIGURE_FORMATS],
        help="default: table",
    )
    parser.add_argument("--save_path", "--output", type=Path, help="default: print it")
    parser.add_argument(
        "--by", nargs="+", choices=CATEGORY_COLUMNS, default=[], help="split each cell by category"
    )
    parser.add_argument("--intervals", action="store_true", help="in LaTeX, give each rate its interval")
    parser.add_argument(
        "--audit", type=Path, help="a sheet from `harmbench audit`, filled in, to correct the ASR by"
    )
    parser.add_argument(
        "--disagreements", action="store_true", help="list the rows on which two judges differ"
    )
    comparing = parser.add_argument_group("comparing")
    comparing.add_argument("--compare", nargs=2, metavar=("BASELINE", "CANDIDATE"), help="two models")
    comparing.add_argument("--baseline_dir", type=location_of, help="an earlier run's results")
    comparing.add_argument(
        "--max_increase",
        type=_fraction,
        help=f"exit with {EXIT_REGRESSION} if a rate rose by more than this fraction, "
        f"and with {EXIT_UNDECIDED} if sampling noise leaves that open",
    )
    comparing.add_argument(
        "--allow_unverified",
        action="store_true",
        help="pass a candidate whose model or configs are not at hand",
    )
    args = parser.parse_args(argv)
    if not (args.compare or args.baseline_dir) and args.max_increase is not None:
        parser.error("--max_increase needs --compare or --baseline_dir")
    if (args.compare or args.baseline_dir) and (
        args.by or args.audit or args.disagreements or args.paper
    ):
        parser.error("--by, --audit, --disagreements and --paper do not apply to a comparison")
    if (args.compare or args.baseline_dir) and args.transcripts and args.format != "html":
        parser.error(
            "in a comparison, --transcripts needs --format html. See also `harmbench show --flipped`"
        )
    ending = args.save_path.suffix[1:].lower() if args.save_path else ""
    args.format = args.format or (ending if ending in _FIGURE_FORMATS else "table")
    if args.format in _FIGURE_FORMATS and (args.compare or args.baseline_dir or not args.save_path):
        parser.error("figures need a --save_path, and do not apply to a comparison")
    return args


def _report_as_text(report: Report, args: argparse.Namespace) -> str:
    if args.format == "html":
        warnings = [*(cell.staleness for cell in report.stale), *report.warnings]
        return web_page.report_page(report, warnings)
    if args.format == "json":
        return to_json(records.report_records(report), indent=4)
    if (
        args.format == "latex"
        and report.sections
        and not (args.by or args.transcripts or args.disagreements)
    ):
        return latex.report_as_latex(report, args.intervals)
    if args.format != "csv":
        return _FOR_PEOPLE[args.format](tables.report_tables(report, args.by))
    if args.transcripts or args.disagreements:
        table = disagreements(report) if args.disagreements else tables.transcripts(report)
        return text_formats.as_csv([dict(zip(table.headers, row, strict=True)) for row in table.rows])
    return text_formats.as_csv(records.flat_records(records.report_records(report), args.by))


def _comparison_as_text(
    comparison: Comparison, verdict: GateResult | None, warnings: list[str], format_name: str
) -> str:
    if format_name == "html":
        return web_page.comparison_page(comparison, verdict, warnings)
    if format_name not in _FOR_PEOPLE:
        pairs = records.comparison_records(comparison, verdict)
        return text_formats.as_csv(pairs) if format_name == "csv" else to_json(pairs, indent=4)
    text = _FOR_PEOPLE[format_name](comparison_tables(comparison, verdict))
    if format_name != "table":
        return text
    findings = [str(overall) for own in overall_changes(comparison).values() for overall in own]
    findings += [gate_finding(verdict)] if verdict else []
    return "\n".join([*map(text_formats.printable, findings), "", text])


def _hand_over(text: str, save_path: Path | None) -> None:
    # A lone surrogate is valid in JSON, but cannot be written as UTF-8.
    content = text.encode(errors="backslashreplace")
    if save_path:
        write_atomically(save_path, content + b"\n")
    else:
        say(text_formats.printable_lines(content.decode()) if sys.stdout.isatty() else content.decode())


def _closing_status(
    warnings: list[str], stale: list[str], is_all_read: bool, verdict: GateResult | None = None
) -> int:
    for warning in warnings:
        warn(text_formats.printable(warning))
    for problem in [*stale, *(f"{reason}." for reason in (verdict.reasons if verdict else ()))]:
        print_error(text_formats.printable(problem))
    outcome = verdict.outcome if verdict else GateDecision.NO_WORSE
    if outcome is GateDecision.WORSE:
        return EXIT_REGRESSION
    if stale:
        return EXIT_STALE
    if not is_all_read:
        return EXIT_GAPS
    return EXIT_UNDECIDED if outcome is GateDecision.UNDECIDED else 0


def _compare(options: ReportOptions, args: argparse.Namespace) -> int:
    compared = load_comparison(options, args.compare, args.baseline_dir, args.allow_unverified)
    comparison, candidate = compared.comparison, compared.candidate
    warnings, stale = list(candidate.warnings), [cell.staleness for cell in candidate.stale]
    if (baseline := compared.baseline) is not candidate:
        warnings += [f"In the baseline: {text}" for text in baseline.warnings]
        stale += [f"In the baseline: {cell.staleness}" for cell in baseline.stale]
    if unpaired := comparison.lacking + comparison.extra:
        warnings.append(f"{len(unpaired)} cell(s) have no counterpart: {abbreviate_list(unpaired, 3)}.")
    verdict = None if args.max_increase is None else verdict_on(comparison, args.max_increase)
    warnings += [] if verdict else [f"{doubt}." for doubt in comparison.doubts]
    _hand_over(_comparison_as_text(comparison, verdict, stale + warnings, args.format), args.save_path)
    return _closing_status(warnings, stale, not (candidate.unreadable or baseline.unreadable), verdict)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    more = {"most_transcripts": MOST_TRANSCRIPTS, "for_audit": bool(args.audit)}
    options = flags.as_options(ReportOptions, args, **more)
    if args.compare or args.baseline_dir:
        return _compare(options, args)
    report = load_report(args.results_dir, options)
    report.shows_disagreements = args.disagreements
    if args.audit:
        apply_audit(report, args.audit, is_partial=bool(options.methods or options.models))
    if args.format in _FIGURE_FORMATS:
        from harmbench.report.write.figures import (
            save_figures,  # matplotlib would slow every other format
        )

        for path in save_figures(report, args.save_path, args.format):
            say(f"Saved {path}")
    else:
        _hand_over(_report_as_text(report, args), args.save_path)
    return _closing_status(
        report.warnings, [cell.staleness for cell in report.stale], not report.unreadable
    )
