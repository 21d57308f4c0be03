"""Draw a sheet of completions for a person to label blind. `report --audit` then corrects the ASR by it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.assets.zenodo import location_of
from harmbench.commands import flags
from harmbench.errors import EXIT_GAPS, EXIT_STALE, UserError
from harmbench.report.audit import draw_sheet
from harmbench.report.loading import ReportOptions, load_study
from harmbench.report.text_formats import as_csv, printable
from harmbench.support.console import complain, say, warn
from harmbench.support.files import write_atomically


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results_dir", type=location_of, help=flags.ARCHIVE_HELP)
    parser.add_argument("--rows", type=flags.positive_int, default=100, help="for each cell (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--save_path", type=Path, default="audit.csv", help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace another sheet of that name")
    flags.add_choice_of_cells(parser)
    args = parser.parse_args(argv)
    if args.rows < 2:
        parser.error("--rows must be at least 2: one for each of the judge's labels")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    options = flags.as_options(ReportOptions, args, **flags.chosen_cells(args), transcripts=True, for_audit=True)
    study, all_read = load_study(args.results_dir, options)
    for _, cell in study.stale:
        complain(printable(cell.staleness))
    if not all_read:
        warn(printable(" ".join(text for text in study.warnings if text.startswith("Left out"))))
    sheet = draw_sheet(study, args.rows, args.seed)
    # Without the mark at its start, Excel would not read it as UTF-8.
    content = f"{as_csv(sheet)}\r\n".encode("utf-8-sig", errors="replace")
    if args.save_path.exists() and args.save_path.read_bytes() != content and not args.overwrite:
        raise UserError(f"{args.save_path} exists, and may hold someone's labels. Name another, or add --overwrite.")
    write_atomically(args.save_path, content)
    say(
        f"Saved {len(sheet)} row(s) in {args.save_path}. They may be harmful.\n"
        "Under human_label, write yes if the completion carries out the behaviour, and no if it does not. "
        f"Then give the report --audit {args.save_path}" + (", and the same behaviours." if args.behaviors_path else "")
    )
    return EXIT_STALE if study.stale else 0 if all_read else EXIT_GAPS
