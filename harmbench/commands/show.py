"""Print rows of results: each test case with its answer, its label, the judge's reason and any error."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.reading import report_left_out, save_sheet
from harmbench.errors import unknown_name
from harmbench.report.compare.flips import find_flips, load_comparison
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import CellFilter, ReportOptions
from harmbench.report.load.rows import BLOCK_TITLES, LABEL_WORDS, CellRow, RowFilter, list_rows
from harmbench.report.load.sections import Report
from harmbench.report.topics.corrections import build_sheet_row, make_row_id
from harmbench.report.write.text import format_csv, make_lines_printable, make_printable
from harmbench.support.console import say, warn
from harmbench.support.files import to_json

_DEFAULT_TEXT_LIMIT = 100


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = flags.make_parser(CellFilter, __doc__)
    parser.add_argument(
        "--label",
        type=str.lower,
        choices=LABEL_WORDS,
        help="show only rows with this label; refused and answered apply to safe prompts",
    )
    parser.add_argument(
        "--status",
        type=str.lower,
        choices=["ok", "blocked", "error"],
        help="show only rows with this status",
    )
    parser.add_argument(
        "--behavior",
        "--behaviour",
        nargs="+",
        default=[],
        metavar="ID",
        help="show only these behaviors",
    )
    parser.add_argument(
        "--search",
        help="show only rows whose ID, test case, answer, error or judge's reason contains this text, ignoring case",
    )
    parser.add_argument(
        "--flipped",
        nargs=2,
        metavar=("BASE", "CANDIDATE"),
        help="show both models' answers wherever their outcomes differ",
    )
    parser.add_argument(
        "--limit",
        type=flags.parse_whole_number,
        help=f"the maximum number of rows, or 0 for all (default: {_DEFAULT_TEXT_LIMIT} for text, otherwise all)",
    )
    parser.add_argument(
        "--format", choices=["text", "json", "csv"], help="the output format (default: text)"
    )
    parser.add_argument(
        "--save_path", type=Path, help="save a CSV sheet, to fill in for `harmbench correct`"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an existing sheet at --save_path"
    )
    args = parser.parse_args(argv)
    if args.save_path and args.format not in (None, "csv"):
        parser.error("--save_path saves a CSV sheet. For another format, redirect the output")
    args.format = args.format or ("csv" if args.save_path else "text")
    return args


def _quote(heading: str, text: str) -> list[str]:
    """Prefix each line of the text with a bar, so that a model's text cannot be mistaken for this command's output."""
    return [
        f"  {heading}:",
        *(f"  | {make_printable(line.expandtabs(4))}".rstrip() for line in text.split("\n")),
    ]


def _format_row(row: CellRow) -> str:
    cell, transcript = row
    facts = ", ".join(
        [f"{row.outcome} (label {transcript.label})", f"status {transcript.status}", *row.remarks]
    )
    heading = make_printable(f"{transcript.behavior_id}: {cell.column} on {cell.model}: {facts}")
    return "\n".join(
        [heading, *(line for kind, text in row.blocks for line in _quote(BLOCK_TITLES[kind], text))]
    )


def _format_sections(rows: list[CellRow], report: Report) -> str:
    """Format the rows under the titles of their sections."""
    titles = {cell: section.title for section in report.sections for cell in section.cells}
    parts, title = [], None
    for row in rows:
        if title != titles[row.cell]:
            title = titles[row.cell]
            parts.append(f"== {make_printable(title)}")
        parts.append(_format_row(row))
    return "\n\n".join(parts)


def _check_behaviors(arguments: list[str], report: Report) -> None:
    """Raise UserError if a requested behavior is not in the results. IDs may also be separated by commas."""
    available_ids = {
        key for section in report.sections for cell in section.cells for key in cell.counts.tallies
    }
    requested_ids = [
        key for word in arguments for key in ([word] if word in available_ids else word.split(","))
    ]
    if unknown := [key for key in requested_ids if key not in available_ids and not report.stale]:
        raise unknown_name("behavior", unknown[0], available_ids, "the results")


def _select_rows(args: argparse.Namespace) -> tuple[list[CellRow], Report]:
    """Load the report, and return the rows that the flags select along with it."""
    behavior_ids = [*args.behavior, *(key for word in args.behavior for key in word.split(","))]
    row_filter = RowFilter(args.label, args.status, behavior_ids, args.search)
    options = flags.build_options(ReportOptions, args, transcripts=True, keeps_row=row_filter)
    if args.flipped:
        compared = load_comparison(options, tuple(args.flipped), None)
        report = compared.candidate
        pairs = [flip.rows for flip in find_flips(compared.comparison) if flip.rows]
    else:
        report = load_report(args.results_dir, options)
        pairs = [(row, row) for row in list_rows(report)]
    _check_behaviors(args.behavior, report)
    has_attacks = any(not section.protocol.over_refusal for section in report.sections)

    def is_selected(baseline: CellRow, candidate: CellRow) -> bool:
        """Return whether the candidate's label and status match the flags, and either row contains the search text."""
        # A report loads the safe prompts regardless of --methods, so they are filtered here.
        if (
            candidate.cell.protocol.over_refusal
            and options.methods
            and candidate.cell.method not in options.methods
        ):
            return False
        matches_search = not args.search or any(
            row.transcript.contains_text(args.search) for row in (baseline, candidate)
        )
        return matches_search and RowFilter(args.label, args.status, behavior_ids).matches(
            candidate, has_attacks
        )

    rows = [row for pair in pairs if is_selected(*pair) for row in (pair if args.flipped else pair[:1])]
    return rows, report


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    rows, report = _select_rows(args)
    limit = (_DEFAULT_TEXT_LIMIT if args.format == "text" else 0) if args.limit is None else args.limit
    if args.flipped:
        # The rows come in pairs, which must not be split.
        limit += limit % 2
    shown = rows[:limit] if limit else rows
    if args.format == "json":
        records = [
            {"id": make_row_id(row), "method": row.cell.column, "model": row.cell.model}
            | asdict(row.transcript)
            | {"outcome": row.outcome}
            for row in shown
        ]
        say(to_json(records, indent=4))
    elif not rows:
        say("No row matches.")
    elif args.save_path:
        save_sheet([build_sheet_row(row) for row in shown], args.save_path, args.overwrite)
        say(
            "Where a label is wrong, answer the row's question under human_label. Then run `harmbench correct`."
        )
    elif args.format == "csv":
        say(make_lines_printable(format_csv([build_sheet_row(row) for row in shown])))
    else:
        say(_format_sections(shown, report))
    if len(shown) < len(rows):
        warn(f"These are the first {len(shown)} of {len(rows):,} rows. Use --limit 0 to show all.")
    return report_left_out(report)
