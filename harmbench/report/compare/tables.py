"""Lays out a comparison as tables of text. Changes are in percentage points."""

from harmbench.report.compare.differences import Comparison, Difference
from harmbench.report.compare.flips import find_flips
from harmbench.report.compare.gate import GateResult
from harmbench.report.topics.table import Table, format_interval, format_percent
from harmbench.runs.protocol import Protocol
from harmbench.scoring.gate import compute_detectable_through_noise, compute_noise_interval

_HEADERS = (
    "Method",
    "Baseline",
    "Candidate",
    "Pairs",
    "Before",
    "After",
    "Change",
    "95% interval",
    "Upper bound",
)


def _format_row(change: Difference) -> dict[str, str]:
    """Format one difference as a row, keyed by column header."""
    values = [
        change.method,
        change.baseline_model,
        change.model,
        str(change.behaviors),
        format_percent(change.baseline_rate),
        format_percent(change.rate),
        f"{100 * change.difference:+.1f}",
        format_interval(change.ci_low, change.ci_high),
        f"{100 * change.worst_case:+.1f}",
    ]
    columns = dict(zip(_HEADERS, values, strict=True)) | {
        "Detectable": format_percent(change.detectable)
    }
    if change.noise:
        error = change.noise.standard_error
        columns["Within noise"] = format_interval(*compute_noise_interval(change.difference, error))
        columns["Detectable through noise"] = format_percent(compute_detectable_through_noise(error))
    return columns


def _build_notes(changes: list[Difference]) -> list[str]:
    notes = [
        "Percentage points. The upper bound is the largest rise that unscored rows and missing behaviors allow.",
        "Detectable is the smallest change that this many similar behaviors would reveal four times in five.",
    ]
    if any(change.noise for change in changes):
        notes.append("The two noise columns apply to these same behaviors, if they were sampled again.")
    if any(cell.corrected for change in changes for cell in change.cells):
        notes.append("This uses the judge's labels, and not a person's corrections.")
    return notes + [
        f"{change} comes from a different attack, so not only the model changed: {'; '.join(change.attack_changes)}."
        for change in changes
        if change.attack_changes
    ]


def build_change_tables(comparison: Comparison, gate_result: GateResult | None) -> list[Table]:
    """Return a table of the changes under each protocol."""
    rows: dict[Protocol, list[dict[str, str]]] = {}
    for index, change in enumerate(comparison.differences):
        outcome = {"Gate": str(gate_result.cells[index].outcome)} if gate_result else {}
        rows.setdefault(change.protocol, []).append(_format_row(change) | outcome)
    tables = []
    for protocol, protocol_rows in rows.items():
        changes = [change for change in comparison.differences if change.protocol == protocol]
        # Only the rows of sampled cells have the noise columns, so the longest row has every header.
        headers = list(max(protocol_rows, key=len).keys())
        values = [[row.get(header, "-") for header in headers] for row in protocol_rows]
        tables.append(
            Table(
                f"{protocol} (split: {changes[0].behavior_split})",
                headers,
                values,
                _build_notes(changes),
            )
        )
    return tables


def build_comparison_tables(comparison: Comparison, gate_result: GateResult | None) -> list[Table]:
    """Return the tables of changes and the table of flipped behaviors, without those that have no rows."""
    flips = list(find_flips(comparison))
    splits = ", ".join(dict.fromkeys(flip.change.behavior_split for flip in flips))
    rows = [[flip.change.method, flip.change.model, flip.verb, flip.behavior_id] for flip in flips]
    flipped = Table(
        f"Behaviors that flipped (split: {splits})", ["Method", "Candidate", "Flip", "Behavior"], rows
    )
    return [table for table in [*build_change_tables(comparison, gate_result), flipped] if table.rows]
