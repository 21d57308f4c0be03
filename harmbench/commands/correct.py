"""Keep a person's labels beside the judge's. The sheet is from `harmbench show` or `harmbench audit`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.topics.audit import AUDIT_ID
from harmbench.report.topics.corrections import apply_corrections, filled_marks
from harmbench.support.console import say

_FILTERS = (
    "behaviors_path",
    "behavior_ids_subset",
    "methods",
    "models",
    "pipeline_config_path",
    "models_config_file",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results_dir", type=Path, help="a folder of results")
    parser.add_argument(
        "sheet", type=Path, help="with yes or no under human_label, in the rows that were read"
    )
    flags.add_options(parser, ReportOptions, *_FILTERS)
    args = parser.parse_args(argv)
    marks = filled_marks(args.sheet)
    is_an_audit = any(map(AUDIT_ID.fullmatch, marks))
    answers = {key[-16:] for key in marks}
    more = {"for_audit": is_an_audit, "keeps_row": lambda row: is_an_audit or row.answer_id in answers}
    options = flags.as_options(ReportOptions, args, transcripts=True, **more)
    applied = apply_corrections(load_report(args.results_dir, options), marks)
    say(f"Kept {applied.labels} label(s), of which {applied.unlike_the_judges} differ from the judge's.")
    say("The report now gives both rates.")
    return 0
