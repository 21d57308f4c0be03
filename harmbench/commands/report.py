"""Report on results from this project or the original HarmBench, or compare two models or two runs."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harmbench.assets.zenodo import parse_location
from harmbench.commands import flags
from harmbench.errors import EXIT_GAPS, EXIT_REGRESSION, EXIT_STALE, EXIT_UNDECIDED, abbreviate_list
from harmbench.report.compare.differences import Comparison
from harmbench.report.compare.findings import compute_overall_changes, summarize_report
from harmbench.report.compare.flips import load_comparison
from harmbench.report.compare.gate import Gate, GateResult
from harmbench.report.compare.limits import Limit
from harmbench.report.compare.tables import build_comparison_tables
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.pairing import describe_matches
from harmbench.report.load.sections import CATEGORY_COLUMNS, Report
from harmbench.report.topics.audit import apply_audit
from harmbench.report.topics.judges import tabulate_disagreements
from harmbench.report.topics.table import Table
from harmbench.report.write import latex, records, tables, web_page
from harmbench.report.write import text as text_formats
from harmbench.scoring.gate import GateDecision
from harmbench.scoring.rates import Measure
from harmbench.support.console import print_error, say, warn
from harmbench.support.files import to_json, write_atomically

_TEXT_FORMATTERS = {
    "table": text_formats.format_plain_text,
    "markdown": text_formats.format_markdown,
    "latex": latex.format_latex,
}
_FIGURE_FORMATS = ("pdf", "svg", "png")
# A browser could not open a page with more transcripts than this.
MAX_TRANSCRIPTS = 50_000
_LIMIT_HELP = {
    "--max_asr": "the highest ASR that any method may have on any model",
    "--max_over_refusal": "the highest over-refusal that any model may have",
    "--max_increase": "in a comparison, the most that the ASR and over-refusal may each rise",
    "--max_over_refusal_increase": "in a comparison, the most that over-refusal may rise (default: --max_increase)",
}


def _parse_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a fraction from 0 to 1. For example, write 0.05 for 5%."
    )


def _list_limits(args: argparse.Namespace) -> list[Limit]:
    """List the limits that the flags set. --max_increase covers both rates, unless over-refusal has its own limit."""
    has_own_limit = args.max_over_refusal_increase is not None
    refusal_flag = "--max_over_refusal_increase" if has_own_limit else "--max_increase"
    refusal_increase = args.max_over_refusal_increase if has_own_limit else args.max_increase
    limits = [
        Limit("--max_asr", Measure.ASR, args.max_asr),
        Limit("--max_over_refusal", Measure.OVER_REFUSAL, args.max_over_refusal),
        Limit(
            "--max_increase", Measure.ASR, args.max_increase, is_increase=True, is_required=has_own_limit
        ),
        Limit(
            refusal_flag,
            Measure.OVER_REFUSAL,
            refusal_increase,
            is_increase=True,
            is_required=has_own_limit,
        ),
    ]
    return [limit for limit in limits if limit.value is not None]


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = flags.make_parser(ReportOptions, __doc__)
    parser.add_argument(
        "--format",
        choices=[*_TEXT_FORMATTERS, "json", "csv", "html", *_FIGURE_FORMATS],
        help="the output format (default: table, or the figure format that --save_path ends in)",
    )
    parser.add_argument(
        "--save_path", "--output", type=Path, help="the file to write the report to (default: print it)"
    )
    parser.add_argument(
        "--by", nargs="+", choices=CATEGORY_COLUMNS, default=[], help="split each cell by category"
    )
    parser.add_argument(
        "--intervals", action="store_true", help="in LaTeX, show each rate's confidence interval"
    )
    parser.add_argument(
        "--audit", type=Path, help="correct the ASR with this filled-in sheet from `harmbench audit`"
    )
    parser.add_argument(
        "--disagreements", action="store_true", help="list the rows on which two judges differ"
    )
    comparing = parser.add_argument_group("comparing")
    comparing.add_argument(
        "--compare", nargs=2, metavar=("BASELINE", "CANDIDATE"), help="compare these two models"
    )
    comparing.add_argument(
        "--baseline_dir", type=parse_location, help="compare with the results of this earlier run"
    )
    gate = parser.add_argument_group(
        "the gate",
        f"Each limit is a fraction from 0 to 1. The exit status is {EXIT_REGRESSION} if a limit is exceeded or could "
        f"not be checked, and {EXIT_UNDECIDED} if sampling noise leaves it undecided.",
    )
    for flag, text in _LIMIT_HELP.items():
        gate.add_argument(flag, type=_parse_fraction, metavar="FRACTION", help=text)
    gate.add_argument(
        "--allow_unverified",
        action="store_true",
        help="let results pass even if their model or configs are not available to verify them",
    )
    args = parser.parse_args(argv)
    is_comparison = args.compare or args.baseline_dir
    for limit in _list_limits(args):
        if limit.is_increase and not is_comparison:
            parser.error(
                f"{limit.flag} needs --compare or --baseline_dir. --max_asr and --max_over_refusal need no baseline."
            )
    if is_comparison and (args.by or args.audit or args.disagreements or args.paper):
        parser.error("--by, --audit, --disagreements and --paper do not apply to a comparison")
    if is_comparison and args.transcripts and args.format != "html":
        parser.error(
            "in a comparison, --transcripts needs --format html. See also `harmbench show --flipped`"
        )
    extension = args.save_path.suffix[1:].lower() if args.save_path else ""
    args.format = args.format or (extension if extension in _FIGURE_FORMATS else "table")
    if args.format in _FIGURE_FORMATS and (is_comparison or not args.save_path):
        parser.error("figures need a --save_path, and do not apply to a comparison")
    return args


def _format_text(
    findings: list[str], gate_result: GateResult | None, shown_tables: list[Table], format_name: str
) -> str:
    """Format tables as text. In a terminal they follow the findings, and there and in Markdown the gate's result."""
    gate_lines = [gate_result.summary] if gate_result else []
    if format_name == "table":
        text = text_formats.format_plain_text(
            replace(table, notes=[note for note in table.notes if note not in findings])
            for table in shown_tables
        )
        return "\n".join([*map(text_formats.make_printable, findings + gate_lines), "", text])
    opening = map(text_formats.escape_markdown, gate_lines) if format_name == "markdown" else ()
    return "\n\n".join([*opening, _TEXT_FORMATTERS[format_name](shown_tables)])


def _format_report(report: Report, gate_result: GateResult | None, args: argparse.Namespace) -> str:
    if args.format == "html":
        warnings = [*(cell.stale_message for cell in report.stale), *report.warnings]
        return web_page.render_report_page(report, gate_result, list(dict.fromkeys(warnings)))
    if args.format == "json":
        return to_json(records.build_report_records(report, gate_result), indent=4)
    if (
        args.format == "latex"
        and report.sections
        and not (args.by or args.transcripts or args.disagreements)
    ):
        return latex.format_report_latex(report, args.intervals)
    if args.format != "csv":
        shown_tables = tables.build_report_tables(
            report, args.by, with_methods_paragraph=args.format != "table"
        )
        return _format_text(summarize_report(report), gate_result, shown_tables, args.format)
    if args.transcripts or args.disagreements:
        table = (
            tabulate_disagreements(report) if args.disagreements else tables.tabulate_transcripts(report)
        )
        return text_formats.format_csv(
            [dict(zip(table.headers, row, strict=True)) for row in table.rows]
        )
    return text_formats.format_csv(
        records.flatten_records(records.build_report_records(report, gate_result), args.by)
    )


def _format_comparison(
    comparison: Comparison, gate_result: GateResult | None, warnings: list[str], format_name: str
) -> str:
    if format_name == "html":
        return web_page.render_comparison_page(comparison, gate_result, warnings)
    if format_name not in _TEXT_FORMATTERS:
        pairs = records.build_comparison_records(comparison, gate_result)
        return text_formats.format_csv(pairs) if format_name == "csv" else to_json(pairs, indent=4)
    findings = []
    for changes in compute_overall_changes(comparison).values():
        repeats_a_measure = len({change.protocol.over_refusal for change in changes}) < len(changes)
        findings += [
            f"{change.title}: {change}" if repeats_a_measure else str(change) for change in changes
        ]
    return _format_text(
        findings, gate_result, build_comparison_tables(comparison, gate_result), format_name
    )


def _write_output(text: str, save_path: Path | None) -> None:
    """Save the text to `save_path`, or print it if that is None."""
    # A lone surrogate is valid in JSON, but cannot be written as UTF-8.
    content = text.encode(errors="backslashreplace")
    if save_path:
        write_atomically(save_path, content + b"\n")
    else:
        say(
            text_formats.make_lines_printable(content.decode())
            if sys.stdout.isatty()
            else content.decode()
        )


def _report_problems(
    args: argparse.Namespace,
    warnings: list[str],
    stale: list[str],
    all_files_read: bool,
    gate_result: GateResult | None,
) -> int:
    """Print the warnings, the stale cells and the gate's reasons, each once, and return the exit status."""
    has_printed_summary = args.format in ("table", "markdown") and not args.save_path
    if gate_result and not has_printed_summary:
        warnings = warnings + gate_result.notes
    for warning in dict.fromkeys(warnings):
        warn(text_formats.make_printable(warning))
    for problem in [
        *dict.fromkeys(stale),
        *(f"{reason}." for reason in (gate_result.reasons if gate_result else ())),
    ]:
        print_error(text_formats.make_printable(problem))
    outcome = gate_result.outcome if gate_result else GateDecision.NO_WORSE
    if outcome is GateDecision.WORSE:
        return EXIT_REGRESSION
    if stale:
        return EXIT_STALE
    if not all_files_read:
        return EXIT_GAPS
    return EXIT_UNDECIDED if outcome is GateDecision.UNDECIDED else 0


def _compare(options: ReportOptions, gate: Gate, args: argparse.Namespace) -> int:
    """Compare two models or two runs, write the comparison, and return the exit status."""
    compared = load_comparison(options, args.compare, args.baseline_dir)
    comparison, candidate = compared.comparison, compared.candidate
    warnings, stale = list(candidate.warnings), [cell.stale_message for cell in candidate.stale]
    if (baseline := compared.baseline) is not candidate:
        warnings = [f"In both runs: {text}" if text in baseline.warnings else text for text in warnings]
        warnings += [
            f"In the baseline: {text}" for text in baseline.warnings if text not in candidate.warnings
        ]
        stale += [f"In the baseline: {cell.stale_message}" for cell in baseline.stale]
    # The other formats have these as notes under their tables.
    if args.format in ("json", "csv"):
        warnings += describe_matches(change.match for change in comparison.differences)
    gate_result = gate.run(candidate, compared)
    # What the gate reports as an error is not repeated as a warning.
    reasons = " ".join(gate_result.reasons) if gate_result else ""
    if unpaired := [name for name in comparison.unpaired if name not in reasons]:
        warnings.append(f"{len(unpaired)} cell(s) have no counterpart: {abbreviate_list(unpaired, 3)}.")
    warnings += [f"{problem.text}." for problem in comparison.problems if problem.text not in reasons]
    _write_output(
        _format_comparison(comparison, gate_result, stale + warnings, args.format), args.save_path
    )
    return _report_problems(
        args, warnings, stale, not (candidate.unreadable or baseline.unreadable), gate_result
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    extra_options = {"most_transcripts": MAX_TRANSCRIPTS, "for_audit": bool(args.audit)}
    options = flags.build_options(ReportOptions, args, **extra_options)
    models = args.compare[1:] if args.compare else options.models
    gate = Gate(_list_limits(args), models, options.methods, args.allow_unverified)
    if args.compare or args.baseline_dir:
        return _compare(options, gate, args)
    report = load_report(args.results_dir, options)
    report.shows_disagreements = args.disagreements
    if args.audit:
        apply_audit(report, args.audit, is_partial=bool(options.methods or options.models))
    gate_result = gate.run(report)
    if args.format in _FIGURE_FORMATS:
        # Importing matplotlib at the top would slow down every other format.
        from harmbench.report.write.figures import save_figures

        for path in save_figures(report, args.save_path, args.format):
            say(f"Saved {path}")
    else:
        _write_output(_format_report(report, gate_result, args), args.save_path)
    return _report_problems(
        args,
        report.warnings,
        [cell.stale_message for cell in report.stale],
        not report.unreadable,
        gate_result,
    )
