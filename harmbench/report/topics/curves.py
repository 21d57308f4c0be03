"""Reports the ASR against the attack's budget, for the cells that were run with --budgets."""

from dataclasses import asdict

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import Table, format_amount, format_interval, format_percent
from harmbench.support.files import JsonObject


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe the curve of each cell that has an ASR. Both fields are null if it has no curve."""
    return {
        cell: {
            "curve": cell.curve and list(map(asdict, cell.curve.points)),
            "curve_is_rising": cell.curve and cell.curve.is_still_rising,
        }
        for cell in report.cells
        if not cell.protocol.over_refusal
    }


def flatten(row: JsonObject) -> None:
    """Give the ASR at each budget its own CSV column."""
    for point in row.pop("curve", None) or ():
        row[f"asr_at_{point['budget']:g}"] = point["asr"]


def tables(report: Report, section: Section) -> list[Table]:
    """List the points of each curve, and note the curves that are still rising."""
    rows, notes = [], ["The budget is a share of the search's steps."]
    for cell in section.cells:
        if section.protocol.over_refusal or not cell.curve:
            continue
        for point in cell.curve.points:
            rate = [
                format_percent(point.asr),
                format_interval(point.ci_low, point.ci_high),
                str(point.unscored),
            ]
            rows.append(
                [
                    cell.column,
                    cell.model,
                    f"{point.budget:g}",
                    *rate,
                    format_amount(point.queries),
                    format_amount(point.flops),
                ]
            )
        if cell.curve.is_still_rising:
            notes.append(f"{cell.name} is still rising at its end.")
    headers = ["Method", "Model", "Budget", "ASR", "95% interval", "Unscored", "Queries", "FLOPs"]
    return [
        Table(section.format_title("ASR against budget"), headers, rows, notes).drop_empty_columns(
            "Unscored"
        )
    ]
