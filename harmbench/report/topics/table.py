"""Defines a table of text, and formats numbers for tables and records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report
from harmbench.scoring.rates import Rate
from harmbench.support.files import JsonObject

_NAMING_HEADERS = {"Method", "Model", "Baseline", "Candidate", "Category"}
_EMPTY_VALUES = {"-", "0", "unknown"}


@dataclass(frozen=True)
class Table:
    """Holds a table whose values are already formatted, but not yet escaped for any output format."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = field(default_factory=list)

    @property
    def name_columns(self) -> int:
        """This is the number of leading columns that identify a row."""
        return max(1, len(list(takewhile(_NAMING_HEADERS.__contains__, self.headers))))

    def drop_empty_columns(self, *headers: str) -> "Table":
        """Return the table without those of the named columns that hold only dashes, zeros and unknown values."""
        kept = [
            index
            for index, header in enumerate(self.headers)
            if header not in headers or any(row[index] not in _EMPTY_VALUES for row in self.rows)
        ]
        rows = [[row[index] for index in kept] for row in self.rows]
        return Table(self.title, [self.headers[index] for index in kept], rows, self.notes)


def format_percent(fraction: float) -> str:
    """Format a fraction as a percentage with one decimal and no percent sign."""
    return f"{100 * fraction:.1f}"


def format_interval(low: float, high: float) -> str:
    """Format two fractions as `[low, high]`, in percent."""
    return f"[{format_percent(low)}, {format_percent(high)}]"


def format_rate(rate: Rate) -> str:
    """Format a rate with its confidence interval, and with its upper bound if any row is unscored."""
    upper = f" up to {format_percent(rate.upper)}" if rate.unscored else ""
    return f"{format_percent(rate.value)} {format_interval(rate.ci_low, rate.ci_high)}{upper}"


def format_amount(value: float | None) -> str:
    """Format a count or a cost of any magnitude. None becomes "unknown"."""
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if 100 <= value < 10**7 else f"{value:.3g}"


def build_rate_fields(rate: Rate | None, name: str) -> JsonObject:
    """Return a rate, its upper bound and its interval under keys that start with `name`. None gives null values."""
    parts = {"": "value", "_upper": "upper", "_ci_low": "ci_low", "_ci_high": "ci_high"}
    return {name + suffix: getattr(rate, part, None) for suffix, part in parts.items()}


def describe_with_over_refusal(
    report: Report, describe: Callable[[ReportCell, str], JsonObject]
) -> dict[ReportCell, JsonObject]:
    """Return each cell's fields, together with those of the model's over-refusal if it was measured.

    `describe` takes a cell and a prefix for its keys.
    """
    fields = {}
    for cell in report.cells:
        fields[cell] = describe(cell, "")
        if refusals := report.find_paired_over_refusal(cell):
            fields[cell] |= describe(refusals, "over_refusal_")
    return fields
