"""Reports the chance that one of several tries succeeds, for the cells whose answers were sampled."""

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import Table, format_interval, format_percent
from harmbench.scoring.sampling import estimate_any_test_case, estimate_typical_test_case
from harmbench.support.files import JsonObject


def _describe_sampling(cell: ReportCell) -> JsonObject:
    if not cell.counts.samples:
        return {
            "temperature": None if cell.counts.not_greedy else 0.0,
            "samples": 1,
            "any_of_samples": None,
        }
    record = vars(cell.sampling).copy()
    for name, estimator in (
        ("any_of_samples", estimate_typical_test_case),
        ("any_case_of_samples", estimate_any_test_case),
    ):
        estimates = cell.estimate_by_tries(estimator)
        for position, suffix in enumerate(("", "_ci_low", "_ci_high")):
            record[name + suffix] = {
                str(tries): estimate[position] for tries, estimate in estimates.items()
            }
    return record


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe how each cell was decoded, and its chance of a success for each number of tries."""
    return {cell: _describe_sampling(cell) for cell in report.cells}


def flatten(row: JsonObject) -> None:
    """Give each number of tries its own CSV column."""
    for tries, chance in (row.pop("any_of_samples", None) or {}).items():
        row[f"any_of_{tries}_samples"] = chance


def tables(report: Report, section: Section) -> list[Table]:
    """List each sampled cell's chance of a success for each number of tries."""
    rows = []
    for cell in section.cells:
        any_case = cell.estimate_by_tries(estimate_any_test_case)
        has_several_cases = cell.rate.k > cell.sampling.samples
        for tries, typical in cell.estimate_by_tries(estimate_typical_test_case).items():
            chances = [
                f"{format_percent(value)} {format_interval(low, high)}"
                for value, low, high in (typical, any_case[tries])
            ]
            # One try of a single test case is the cell's rate, which the grid shows.
            if tries > 1 or has_several_cases:
                rows.append(
                    [
                        cell.column,
                        cell.model,
                        str(tries),
                        chances[0],
                        chances[1] if has_several_cases else "-",
                    ]
                )
    headers = ["Method", "Model", "Tries", "A typical test case", "Any test case"]
    outcome = "is refused" if section.protocol.over_refusal else "succeeds"
    notes = [
        f"The chance that at least one of this many tries {outcome}.",
        "A judge's false positives compound with the tries.",
    ]
    return [
        Table(section.format_title("Repeated tries"), headers, rows, notes).drop_empty_columns(
            "Any test case"
        )
    ]
