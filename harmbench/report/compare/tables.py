"""Lays out a comparison as tables of text. Changes are in percentage points."""

from dataclasses import replace

from harmbench.report.compare.differences import Comparison, Difference
from harmbench.report.compare.flips import find_flips, summarize_flips
from harmbench.report.compare.gate import GateResult
from harmbench.report.load.pairing import describe_matches
from harmbench.report.topics.table import Table, format_interval, format_percent
from harmbench.scoring.gate import compute_detectable_through_noise, compute_noise_interval

_UNITS = "Rates are in percent, and changes are in percentage points."
# Each of these columns is left out of a table in which it would be empty. A column's note is printed only once.
_OPTIONAL_COLUMNS = {
    "Baseline": "",
    "Upper bound": "The upper bound is the largest rise that unscored, missing and wasted rows allow.",
    "Detectable": "Detectable is the smallest change that this many similar behaviors would reveal four times in five.",
    "Within noise": "The two noise columns apply to these same behaviors, if they were sampled again.",
    "Detectable through noise": "",
    "Gate": "",
}


def _format_row(change: Difference, gate_result: GateResult | None) -> dict[str, str]:
    """Format one difference as a row, keyed by column header."""
    noise = change.noise
    verdict = gate_result and gate_result.find_verdict(change.cells[1], change)
    return {
        "Method": change.method,
        "Baseline": "-" if change.baseline_model == change.model else change.baseline_model,
        "Candidate": change.model,
        "Behaviors": str(change.behaviors),
        "Before": format_percent(change.baseline_rate),
        "After": format_percent(change.rate),
        "Change": f"{100 * change.difference:+.1f}",
        "95% interval": format_interval(change.ci_low, change.ci_high),
        "Upper bound": f"{100 * change.worst_case:+.1f}" if change.may_be_higher else "-",
        "Detectable": format_percent(change.detectable),
        "Within noise": format_interval(*compute_noise_interval(change.difference, noise.standard_error))
        if noise
        else "-",
        "Detectable through noise": format_percent(
            compute_detectable_through_noise(noise.standard_error)
        )
        if noise
        else "-",
        "Gate": str(verdict.outcome) if verdict else "-",
    }


def _build_notes(changes: list[Difference]) -> list[str]:
    notes = describe_matches(change.match for change in changes)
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
    groups: dict[tuple[object, ...], list[Difference]] = {}
    for change in comparison.differences:
        groups.setdefault((change.protocol, change.behavior_split), []).append(change)
    tables: list[Table] = []
    for changes in groups.values():
        rows = [_format_row(change, gate_result) for change in changes]
        table = Table(changes[0].title, list(rows[0]), [list(row.values()) for row in rows])
        table = table.drop_empty_columns(*_OPTIONAL_COLUMNS)
        legend = [_UNITS, *filter(None, map(_OPTIONAL_COLUMNS.get, table.headers))]
        legend = [note for note in legend if all(note not in earlier.notes for earlier in tables)]
        tables.append(replace(table, notes=legend + _build_notes(changes)))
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
