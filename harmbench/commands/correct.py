"""Save a person's labels alongside the judge's, from a sheet made by `harmbench show` or `harmbench audit`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.topics.audit import AUDIT_ID
from harmbench.report.topics.corrections import apply_corrections, read_filled_labels
from harmbench.support.console import say

_FILTER_OPTIONS = (
    "behaviors_path",
    "behavior_ids_subset",
    "methods",
    "models",
    "pipeline_config_path",
    "models_config_file",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results_dir", type=Path, help="the results folder that the sheet was made from")
    parser.add_argument(
        "sheet", type=Path, help="the CSV sheet, with yes or no under human_label in each reviewed row"
    )
    flags.add_options(parser, ReportOptions, *_FILTER_OPTIONS)
    args = parser.parse_args(argv)
    marks = read_filled_labels(args.sheet)
    is_audit = any(map(AUDIT_ID.fullmatch, marks))
    # A row's ID ends with the 16-character ID of its answer.
    answer_ids = {key[-16:] for key in marks}
    row_options = {
        "for_audit": is_audit,
        "keeps_row": lambda row: is_audit or row.answer_id in answer_ids,
    }
    options = flags.build_options(ReportOptions, args, transcripts=True, **row_options)
    applied = apply_corrections(load_report(args.results_dir, options), marks)
    say(f"Saved {applied.labels} label(s), of which {applied.changed} differ from the judge's.")
    say("The report now shows both the judge's rate and the corrected rate.")
    return 0
