"""Results as Python objects."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harmbench.assets.named_sets import behaviors_file
from harmbench.assets.zenodo import location_of
from harmbench.errors import UserError
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.sections import CATEGORY_COLUMNS, Report
from harmbench.report.write.records import name_fields, protocol_fields, report_records
from harmbench.steps.score import Gap
from harmbench.support.console import warn
from harmbench.support.files import JsonObject, StrPath


class Run:
    """The scores of one or more cells. A cell is one method on one model."""

    def __init__(self, report: Report, with_text: Callable[[], Report]) -> None:
        # A dictionary for each cell, as in the JSON report.
        self.cells: list[JsonObject] = [
            {name: value for name, value in record.items() if name != "transcripts"}
            for record in report_records(report)
        ]
        self.warnings = [*(cell.staleness for cell in report.stale), *report.warnings]
        self._with_text = with_text
        # Why any cell has no rate to rely on. A few failed rows only widen its bounds.
        self.unreliable = [cell.staleness for cell in report.stale]
        for section in report.own_sections:
            for cell in section.cells:
                gaps = cell.score.gaps().items()
                self.unreliable += [f"{reason}." for gap, reason in gaps if gap is not Gap.FAILED_ROWS]

    @property
    def asr(self) -> float:
        """The attack success rate of the only cell, as a fraction."""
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
        """A DataFrame with a row for each test case: its cell, behavior, text, completion, status and label.

        Stale cells are left out.
        """
        import pandas

        report = self._with_text()
        rows = []
        for cell in report.cells:
            protocol = {"measure": cell.measure.key} | protocol_fields(cell.protocol)
            for transcript in cell.transcripts:
                behavior = report.behaviors.get(transcript.behavior_id, {})
                categories = {
                    f"{kind}_category": behavior.get(name) for kind, name in CATEGORY_COLUMNS.items()
                }
                rows.append(name_fields(cell) | asdict(transcript) | categories | protocol)
        return pandas.DataFrame(rows)

    def __repr__(self) -> str:
        shown = ("method", "model", "asr", "over_refusal", "unscored")
        return f"Run({[{name: cell[name] for name in shown if cell.get(name) is not None} for cell in self.cells]})"


def read_run(options: ReportOptions) -> Run:
    """Without `options.transcripts`, the texts are read only if `to_pandas` is called."""
    report = load_report(options.results_dir, options)

    def with_text() -> Report:
        return (
            report
            if options.transcripts
            else load_report(options.results_dir, replace(options, transcripts=True))
        )

    run = Run(report, with_text)
    for warning in run.warnings:
        warn(warning)
    return run


def load_results(results_dir: StrPath, behaviors: StrPath | None = None) -> Run:
    """The run in a folder, an archive or the URL of one, ours or the original's.

    With `behaviors` (a set's name or a path), only those count.
    """
    behaviors_path = behaviors_file(behaviors) if behaviors else None
    location = location_of(results_dir)
    return read_run(
        ReportOptions(
            results_dir=location.absolute() if isinstance(location, Path) else location,
            behaviors_path=behaviors_path,
        )
    )
