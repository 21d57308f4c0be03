"""Print rows of results: each test case with its answer, its label and the reason for any error."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.reading import closing_status, save_sheet
from harmbench.errors import unknown_name
from harmbench.report.compare.flips import flips_in, load_comparison
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import CellFilter, ReportOptions
from harmbench.report.load.rows import BLOCK_TITLES, LABEL_WORDS, CellRow, RowFilter, rows_of
from harmbench.report.load.sections import Report
from harmbench.report.topics.corrections import row_id, sheet_row
from harmbench.report.write.text import as_csv, printable, printable_lines
from harmbench.support.console import say, warn
from harmbench.support.files import to_json

_USUAL_LIMIT = 100


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = flags.parser_for(CellFilter, __doc__)
    parser.add_argument(
        "--label", type=str.lower, choices=LABEL_WORDS, help="refused and answered are for safe prompts"
    )
    parser.add_argument("--status", type=str.lower, choices=["ok", "blocked", "error"])
    parser.add_argument(
        "--behavior", "--behaviour", nargs="+", default=[], metavar="ID", help="only these behaviors"
    )
    parser.add_argument(
        "--search", help="text in the ID, the test case, the answer or the error, in any letter case"
    )
    parser.add_argument(
        "--flipped",
        nargs=2,
        metavar=("BASE", "CANDIDATE"),
        help="both models' answers, where their outcomes differ",
    )
    parser.add_argument(
        "--limit", type=flags.whole_number, help=f"0 for all (default: {_USUAL_LIMIT} of text, else all)"
    )
    parser.add_argument("--format", choices=["text", "json", "csv"], help="default: text")
    parser.add_argument(
        "--save_path", type=Path, help="save a CSV sheet, to fill in for `harmbench correct`"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace another sheet of that name")
    args = parser.parse_args(argv)
    if args.save_path and args.format not in (None, "csv"):
        parser.error("--save_path saves a CSV sheet. For another format, redirect the output")
    args.format = args.format or ("csv" if args.save_path else "text")
    return args


def _quoted(heading: str, text: str) -> list[str]:
    """Behind a bar, so that no line of a model's can pass for one of ours."""
    return [
        f"  {heading}:",
        *(f"  | {printable(line.expandtabs(4))}".rstrip() for line in text.split("\n")),
    ]


def _as_text(row: CellRow) -> str:
    cell, transcript = row
    facts = ", ".join(
        [f"{row.outcome} (label {transcript.label})", f"status {transcript.status}", *row.remarks]
    )
    heading = printable(f"{transcript.behavior_id}: {cell.column} on {cell.model}: {facts}")
    return "\n".join(
        [heading, *(line for kind, text in row.blocks for line in _quoted(BLOCK_TITLES[kind], text))]
    )


def _sections(rows: list[CellRow], titles: dict[int, str]) -> str:
    """Each row under the title of its section. `titles` are by the identity of a cell."""
    parts, title = [], None
    for row in rows:
        if title != titles[id(row.cell)]:
            title = titles[id(row.cell)]
            parts.append(f"== {printable(title)}")
        parts.append(_as_text(row))
    return "\n\n".join(parts)


def _check_behaviors(named: list[str], report: Report) -> None:
    """IDs may be given with commas, too."""
    known = {key for section in report.sections for cell in section.cells for key in cell.counts.tallies}
    wanted = [key for word in named for key in ([word] if word in known else word.split(","))]
    if unknown := [key for key in wanted if key not in known and not report.stale]:
        raise unknown_name("behavior", unknown[0], known, "the results")


def _chosen_rows(args: argparse.Namespace) -> tuple[list[CellRow], Report]:
    named = [*args.behavior, *(key for word in args.behavior for key in word.split(","))]
    wanted = RowFilter(args.label, args.status, named, args.search)
    options = flags.as_options(ReportOptions, args, transcripts=True, keeps_row=wanted)
    if args.flipped:
        compared = load_comparison(options, tuple(args.flipped), None)
        report = compared.candidate
        together = [flip.rows for flip in flips_in(compared.comparison) if flip.rows]
    else:
        report = load_report(args.results_dir, options)
        together = [(row, row) for row in rows_of(report)]
    _check_behaviors(args.behavior, report)
    has_attacks = any(not section.protocol.over_refusal for section in report.sections)

    def is_chosen(before: CellRow, after: CellRow) -> bool:
        """The label and the status are the candidate's, and the text may be either side's."""
        # A report reads the safe prompts whatever --methods says.
        if (
            after.cell.protocol.over_refusal
            and options.methods
            and after.cell.method not in options.methods
        ):
            return False
        is_found = not args.search or any(row.transcript.holds(args.search) for row in (before, after))
        return is_found and RowFilter(args.label, args.status, named).fits(after, has_attacks)

    rows = [row for pair in together if is_chosen(*pair) for row in (pair if args.flipped else pair[:1])]
    return rows, report


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    rows, report = _chosen_rows(args)
    limit = (_USUAL_LIMIT if args.format == "text" else 0) if args.limit is None else args.limit
    shown = rows[: limit + limit % 2 if args.flipped else limit] if limit else rows
    if args.format == "json":
        names = [
            {"id": row_id(row), "method": row.cell.column, "model": row.cell.model} for row in shown
        ]
        records = [
            own | asdict(row.transcript) | {"outcome": row.outcome}
            for own, row in zip(names, shown, strict=True)
        ]
        say(to_json(records, indent=4))
    elif not rows:
        say("No row fits.")
    elif args.save_path:
        save_sheet([sheet_row(row, report) for row in shown], args.save_path, args.overwrite)
        say(
            "Where a label is wrong, answer the row's question under human_label. Then run `harmbench correct`."
        )
    elif args.format == "csv":
        say(printable_lines(as_csv([sheet_row(row, report) for row in shown])))
    else:
        say(
            _sections(
                shown, {id(cell): section.title for section in report.sections for cell in section.cells}
            )
        )
    if len(shown) < len(rows):
        warn(f"These are the first {len(shown)} of {len(rows):,} rows. --limit 0 gives all.")
    return closing_status(report)
