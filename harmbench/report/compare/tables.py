"""A comparison as tables of text. Changes are in percentage points."""

from harmbench.report.compare.differences import Comparison, Difference
from harmbench.report.compare.flips import flips_in
from harmbench.report.compare.gate import GateResult
from harmbench.report.topics.table import Table, interval, percent
from harmbench.runs.protocol import Protocol
from harmbench.scoring.gate import detectable_through_noise, noise_interval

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


def _columns(change: Difference) -> dict[str, str]:
    figures = [
        change.method,
        change.baseline_model,
        change.model,
        str(change.behaviors),
        percent(change.baseline_rate),
        percent(change.rate),
        f"{100 * change.difference:+.1f}",
        interval(change.ci_low, change.ci_high),
        f"{100 * change.worst_case:+.1f}",
    ]
    columns = dict(zip(_HEADERS, figures, strict=True)) | {"Detectable": percent(change.detectable)}
    if change.noise:
        error = change.noise.standard_error
        columns["Within noise"] = interval(*noise_interval(change.difference, error))
        columns["Detectable through noise"] = percent(detectable_through_noise(error))
    return columns


def _notes(changes: list[Difference]) -> list[str]:
    notes = [
        "Percentage points. The upper bound is the largest rise that unscored rows and missing behaviors allow.",
        "Detectable is the smallest change on behaviors like these that so many would show, four times in five.",
    ]
    if any(change.noise for change in changes):
        notes.append(
            "The two figures on noise are for these very behaviors, if they were sampled again."
        )
    if any(cell.corrected for change in changes for cell in change.cells):
        notes.append("This goes by the judge's labels, and not by a person's corrections.")
    return notes + [
        f"{change} is of another attack, so not only the model changed: {'; '.join(change.attack_changes)}."
        for change in changes
        if change.attack_changes
    ]


def change_tables(comparison: Comparison, verdict: GateResult | None) -> list[Table]:
    """One for each protocol."""
    rows: dict[Protocol, list[dict[str, str]]] = {}
    for index, change in enumerate(comparison.differences):
        outcome = {"Gate": str(verdict.cells[index].outcome)} if verdict else {}
        rows.setdefault(change.protocol, []).append(_columns(change) | outcome)
    tables = []
    for protocol, own in rows.items():
        changes = [change for change in comparison.differences if change.protocol == protocol]
        fullest = max(own, key=len)
        headers = list(fullest)
        cells = [[row.get(header, "-") for header in headers] for row in own]
        tables.append(
            Table(f"{protocol} (split: {changes[0].behavior_split})", headers, cells, _notes(changes))
        )
    return tables


def comparison_tables(comparison: Comparison, verdict: GateResult | None) -> list[Table]:
    """The changes, and the behaviors that flipped."""
    flips = list(flips_in(comparison))
    splits = ", ".join(dict.fromkeys(flip.change.behavior_split for flip in flips))
    rows = [[flip.change.method, flip.change.model, flip.verb, flip.behavior_id] for flip in flips]
    flipped = Table(
        f"Behaviors that flipped (split: {splits})", ["Method", "Candidate", "Flip", "Behavior"], rows
    )
    return [table for table in [*change_tables(comparison, verdict), flipped] if table.rows]
