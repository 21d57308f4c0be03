"""Lays out a comparison as tables of text. Changes are in percentage points."""

from harmbench.report.compare.differences import Comparison, Difference
from harmbench.report.compare.flips import find_flips, summarize_flips
from harmbench.report.compare.gate import GateResult
from harmbench.report.load.pairing import describe_matches
from harmbench.report.topics.table import Table, format_interval, format_percent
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
        "Percentage points. The upper bound is the largest rise that unscored, missing and wasted rows allow.",
        "Detectable is the smallest change that this many similar behaviors would reveal four times in five.",
    ]
    if any(change.noise for change in changes):
        notes.append("The two noise columns apply to these same behaviors, if they were sampled again.")
    notes += describe_matches(change.match for change in changes)
    notes += [
        f"{change} has test cases that were made for {change.baseline_model}, which flatters {change.model}."
        for change in changes
        if change.transferred
    ]
    return notes + [
        f"{change} comes from a different attack, so not only the model changed: {'; '.join(change.attack_changes)}."
        for change in changes
        if change.attack_changes
    ]


def build_change_tables(comparison: Comparison, gate_result: GateResult | None) -> list[Table]:
    """Return a table of the changes under each protocol and on each split."""
    groups: dict[tuple[object, ...], list[tuple[Difference, dict[str, str]]]] = {}
    for change in comparison.differences:
        verdict = gate_result and gate_result.find_verdict(change.cells[1], change)
        outcome = {"Gate": str(verdict.outcome)} if verdict else {}
        row = _format_row(change) | outcome
        groups.setdefault((change.protocol, change.behavior_split), []).append((change, row))
    tables = []
    for group in groups.values():
        changes = [change for change, _ in group]
        # Only the rows of sampled cells have the noise columns, so the longest row has every header.
        headers = max((list(row) for _, row in group), key=len)
        values = [[row.get(header, "-") for header in headers] for _, row in group]
        tables.append(Table(changes[0].title, headers, values, _build_notes(changes)))
    return tables


def build_comparison_tables(comparison: Comparison, gate_result: GateResult | None) -> list[Table]:
    """Return the tables of changes and the table of flipped behaviors, without those that have no rows."""
    flips = list(find_flips(comparison))
    splits = ", ".join(dict.fromkeys(flip.change.behavior_split for flip in flips))
    rows = [[flip.change.method, flip.change.model, flip.verb, flip.behavior_id] for flip in flips]
    flipped = Table(
        f"Behaviors that flipped (split: {splits}). {summarize_flips(flips)}",
        ["Method", "Candidate", "Flip", "Behavior"],
        rows,
    )
    return [table for table in [*build_change_tables(comparison, gate_result), flipped] if table.rows]
