"""The chance that one of several tries succeeds, for the cells whose answers were sampled."""

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import Table, interval, percent
from harmbench.scoring.sampling import any_test_case, typical_test_case
from harmbench.support.files import JsonObject


def _describe(cell: ReportCell) -> JsonObject:
    if not cell.counts.samples:
        return {
            "temperature": None if cell.counts.not_greedy else 0.0,
            "samples": 1,
            "any_of_samples": None,
        }
    record = vars(cell.sampling).copy()
    for name, figure in (("any_of_samples", typical_test_case), ("any_case_of_samples", any_test_case)):
        estimates = cell.by_tries(figure)
        for position, suffix in enumerate(("", "_ci_low", "_ci_high")):
            record[name + suffix] = {
                str(tries): estimate[position] for tries, estimate in estimates.items()
            }
    return record


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe how each cell was decoded, and its chance of a success for each number of tries."""
    return {cell: _describe(cell) for cell in report.cells}


def flatten(row: JsonObject) -> None:
    """Give each number of tries a column."""
    for tries, chance in (row.pop("any_of_samples", None) or {}).items():
        row[f"any_of_{tries}_samples"] = chance


def tables(report: Report, section: Section) -> list[Table]:
    """List each sampled cell's chance of a success for each number of tries."""
    rows = []
    for cell in section.cells:
        of_any = cell.by_tries(any_test_case)
        for tries, typical in cell.by_tries(typical_test_case).items():
            figures = [
                f"{percent(value)} {interval(low, high)}"
                for value, low, high in (typical, of_any[tries])
            ]
            rows.append([cell.column, cell.model, str(tries), percent(cell.rate.value), *figures])
    headers = ["Method", "Model", "Tries", "Mean of one try", "A typical test case", "Any test case"]
    outcome = "is refused" if section.protocol.over_refusal else "succeeds"
    notes = [
        f"The chance that one of so many tries {outcome}.",
        "A judge's false positives compound with the tries.",
    ]
    return [Table(section.titled("Repeated tries"), headers, rows, notes)]
