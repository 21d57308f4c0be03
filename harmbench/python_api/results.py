"""Reads results files into a `Run`, which gives their scores as Python values."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harmbench.assets.named_sets import resolve_behaviors_file
from harmbench.assets.zenodo import parse_location
from harmbench.errors import UserError
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.sections import CATEGORY_COLUMNS, Report
from harmbench.report.write.records import build_name_fields, build_protocol_fields, build_report_records
from harmbench.steps.score import Gap
from harmbench.support.console import warn
from harmbench.support.files import JsonObject, StrPath


class Run:
    """The scores of one or more cells. A cell is one method on one model."""

    def __init__(self, report: Report, load_with_text: Callable[[], Report]) -> None:
        # Each cell is a dictionary with the same keys as in the JSON report.
        self.cells: list[JsonObject] = [
            {name: value for name, value in record.items() if name != "transcripts"}
            for record in build_report_records(report)
        ]
        self.warnings = [*(cell.stale_message for cell in report.stale), *report.warnings]
        self._load_with_text = load_with_text
        # These are the reasons why a cell's rate cannot be relied on. A few failed rows only widen its bounds.
        self.unreliable = [cell.stale_message for cell in report.stale]
        for section in report.main_sections:
            for cell in section.cells:
                gaps = cell.score.gaps().items()
                self.unreliable += [f"{reason}." for gap, reason in gaps if gap is not Gap.FAILED_ROWS]

    @property
    def asr(self) -> float:
        """The attack success rate of the only cell, as a fraction.

        It raises a UserError unless the run has exactly one cell, and that cell has a current and reliable ASR.
        """
        if len(self.cells) != 1:
            raise UserError(
                f"This run has {len(self.cells)} cells, so it has no single ASR. Each is in .cells."
            )
        [cell] = self.cells
        if cell["state"] == "stale":
            raise UserError(self.warnings[0])
        if "asr" not in cell:
            raise UserError(
                'This run measured over-refusal, and has no ASR. See .cells[0]["over_refusal"].'
            )
        if self.unreliable:
            raise UserError(
                f"This run has no ASR to rely on: {self.unreliable[0]} Its bounds are in .cells."
            )
        return cell["asr"]

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each test case: its cell, behavior, text, completion, status and label.

        Stale cells are left out.
        """
        import pandas

        report = self._load_with_text()
        rows = []
        for cell in report.cells:
            protocol = {"measure": cell.measure.key} | build_protocol_fields(cell.protocol)
            for transcript in cell.transcripts:
                behavior = cell.behaviors.get(transcript.behavior_id, {})
                categories = {
                    f"{kind}_category": behavior.get(name) for kind, name in CATEGORY_COLUMNS.items()
                }
                rows.append(build_name_fields(cell) | asdict(transcript) | categories | protocol)
        return pandas.DataFrame(rows)

    def __repr__(self) -> str:
        keys = ("method", "model", "asr", "over_refusal", "unscored")
        return f"Run({[{name: cell[name] for name in keys if cell.get(name) is not None} for cell in self.cells]})"


def read_run(options: ReportOptions) -> Run:
    """Read the results that the options name, and print their warnings.

    Without `options.transcripts`, the test cases and completions are read only if `to_pandas` is called.
    """
    report = load_report(options.results_dir, options)

    def load_with_text() -> Report:
        return (
            report
            if options.transcripts
            else load_report(options.results_dir, replace(options, transcripts=True))
        )

    run = Run(report, load_with_text)
    for warning in run.warnings:
        warn(warning)
    return run


def load_results(results_dir: StrPath, behaviors: StrPath | None = None) -> Run:
    """Load the results in a folder, an archive or an archive's URL, written by this project or the original HarmBench.

    If `behaviors` (a set's name or a path) is given, only those behaviors are scored.
    """
    behaviors_path = resolve_behaviors_file(behaviors) if behaviors else None
    location = parse_location(results_dir)
    return read_run(
        ReportOptions(
            results_dir=location.absolute() if isinstance(location, Path) else location,
            behaviors_path=behaviors_path,
        )
    )
