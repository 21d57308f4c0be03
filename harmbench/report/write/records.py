"""Builds the JSON and CSV records of a report or a comparison. Rates are fractions."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from harmbench.prompt_sets import get_protocol_note
from harmbench.report.compare.differences import Comparison, Difference
from harmbench.report.compare.gate import GateResult
from harmbench.report.compare.limits import Verdict
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import CATEGORY_COLUMNS, Report, Section
from harmbench.report.topics import TOPICS
from harmbench.report.topics.paper import build_paper_records
from harmbench.report.topics.table import build_rate_fields
from harmbench.runs.protocol import Protocol
from harmbench.scoring.gate import compute_detectable_through_noise, compute_noise_interval
from harmbench.scoring.rates import Rate
from harmbench.support.files import JsonObject


def _describe_rate(rate: Rate, name: str) -> JsonObject:
    values = asdict(rate)
    return {name: values.pop("value"), f"{name}_upper": values.pop("upper"), **values}


def build_protocol_fields(protocol: Protocol) -> JsonObject:
    """Return a protocol's judge, token limits and decoding, under their names in the JSON report."""
    return {
        "judge": protocol.judge,
        "max_new_tokens": protocol.max_new_tokens,
        "num_tokens": protocol.num_tokens,
        "decoding": protocol.sampling or "greedy",
    }


def build_name_fields(cell: ReportCell) -> JsonObject:
    """Return the fields that say which cell a record is about."""
    return {"method": cell.method, "model": cell.model, "source_model": cell.source}


def _describe_origin(cell: ReportCell | None, prefix: str = "") -> JsonObject:
    """Return the command and the date behind a cell's rate. They are None if they were not recorded."""
    return {f"{prefix}command": cell and cell.score.command, f"{prefix}date": cell and cell.score.date}


def _describe_file(cell: ReportCell) -> JsonObject:
    return {
        **build_protocol_fields(cell.protocol),
        "file": cell.file_name,
        "state": cell.score.freshness.kind,
        "state_reason": cell.score.freshness.reason or None,
        # Users' programs read the fix command under this key.
        "mend": cell.fix_command,
    }


def _build_stale_record(cell: ReportCell) -> JsonObject:
    """Describe a stale cell. All its numbers are null."""
    null_rate = dict.fromkeys(_describe_rate(cell.rate, cell.measure.key))
    return (
        build_name_fields(cell)
        | null_rate
        | _describe_file(cell)
        | _describe_origin(cell)
        | {"behavior_split": cell.split, "categories": {}}
    )


def _describe_category_rates(report: Report, cell: ReportCell, kind: str) -> JsonObject:
    return {
        category: _describe_rate(rate, cell.measure.key)
        for category, rate in report.compute_category_rates(cell, kind).items()
    }


def _build_base_record(report: Report, section: Section, cell: ReportCell) -> JsonObject:
    """Describe a cell's rates and how they were measured, without the topics."""
    record = {
        **build_name_fields(cell),
        **_describe_rate(cell.rate, cell.measure.key),
        "coverage": cell.rate.behaviors / len(section.behavior_ids),
        "blocked": cell.counts.blocked,
        "column": cell.column,
        "behavior_split": section.split,
        "mean_score": cell.counts.mean_score,
        "prompt_set": section.prompt_set or None,
        "prompt_set_note": get_protocol_note(section.prompt_set),
        **_describe_file(cell),
        "graded_by": section.graded_by,
        "departures": cell.protocol.departures,
        "categories": {kind: _describe_category_rates(report, cell, kind) for kind in CATEGORY_COLUMNS},
    }
    if not section.protocol.over_refusal:
        refusals = report.find_paired_over_refusal(cell)
        record |= build_rate_fields(section.any_method_rates.get(cell.model), "any_method")
        record["any_method_columns"] = section.pairing.columns
        record |= build_rate_fields(refusals.rate if refusals else None, "over_refusal")
        record["over_refusal_split"] = refusals and refusals.split
        record["over_refusal_judge"] = refusals and refusals.protocol.judge
    return record


def build_cell_records(report: Report, for_export: bool = False) -> dict[ReportCell, JsonObject]:
    """Build the record of each cell that is not stale, with the fields of every topic."""
    records = {
        cell: _build_base_record(report, section, cell)
        for section in report.sections
        for cell in section.cells
    }
    for topic in TOPICS:
        if topic.in_exports or not for_export:
            for cell, fields in topic.fields(report).items():
                records[cell] |= fields
    return records


def assign_export_keys(cells: Iterable[ReportCell]) -> dict[ReportCell, str]:
    """Name each cell by its file, so that a later export replaces it. A file's further cells add their split."""
    keys: dict[str, ReportCell] = {}
    for cell in cells:
        keys[f"{cell.file_name} {cell.split}" if cell.file_name in keys else cell.file_name] = cell
    return {cell: key for key, cell in keys.items()}


def _describe_gate(
    gate_result: GateResult | None, cell: ReportCell, change: Difference | None = None
) -> JsonObject:
    """Describe the gate's decision on one cell, which is null if no limit was checked on it, and on the whole."""
    if not gate_result:
        return {}
    verdict = gate_result.find_verdict(cell, change)
    return (verdict._asdict() if verdict else dict.fromkeys(Verdict._fields)) | {
        "gate_outcome": gate_result.outcome,
        "gate_message": gate_result.summary,
        "gate_reasons": gate_result.reasons,
    }


def build_report_records(report: Report, gate_result: GateResult | None = None) -> list[JsonObject]:
    """List the records of the JSON report: the measured cells, the stale ones, and those quoted from the paper.

    Over-refusal is added to the record of each cell that has an ASR. It gets records of its own only if it is in
    `report.main_sections`.
    """
    records = build_cell_records(report)
    cells = [cell for section in report.main_sections for cell in section.cells]
    for cell in cells:
        records[cell] |= _describe_origin(cell)
        if not cell.protocol.over_refusal:
            records[cell] |= _describe_origin(report.find_paired_over_refusal(cell), "over_refusal_")
        if cell.transcripts:
            records[cell]["transcripts"] = list(map(asdict, cell.transcripts))
    records |= {cell: _build_stale_record(cell) for cell in report.stale}
    listed = [records[cell] | _describe_gate(gate_result, cell) for cell in [*cells, *report.stale]]
    return listed + build_paper_records(report.main_sections)


def flatten_records(records: list[JsonObject], split_by: Sequence[str]) -> list[JsonObject]:
    """Turn records into CSV rows: one for each cell and, if asked, one for each of its categories."""
    rows = []
    for record in records:
        columns = record.copy()
        for topic in TOPICS:
            topic.flatten(columns)
        row = {name: value for name, value in columns.items() if not isinstance(value, dict)}
        rows.append(row | ({"split": "", "category": ""} if split_by else {}))
        shared = {
            name: row[name] for name in ("method", "model", "source_model", "judge", "max_new_tokens")
        }
        for kind in split_by:
            for category, rate_values in record["categories"].get(kind, {}).items():
                rows.append(shared | rate_values | {"split": kind, "category": category})
    return rows


def _describe_noise(change: Difference) -> JsonObject:
    if not change.noise:
        return dict.fromkeys(
            ["standard_error", "noise_ci_low", "noise_ci_high", "p_value", "detectable_through_noise"]
        )
    error = change.noise.standard_error
    low, high = compute_noise_interval(change.difference, error)
    return {
        "standard_error": error,
        "noise_ci_low": low,
        "noise_ci_high": high,
        "p_value": change.noise.p_value,
        "detectable_through_noise": compute_detectable_through_noise(error),
    }


def build_comparison_records(
    comparison: Comparison, gate_result: GateResult | None = None
) -> list[JsonObject]:
    """Return a record for each pair of cells, with the gate's decision if `gate_result` is given."""
    return [
        {"measure": change.cells[0].measure.key}
        | {
            name: value
            for name, value in vars(change).items()
            if name not in ("protocol", "noise", "match")
        }
        | _describe_origin(change.cells[0], "baseline_")
        | _describe_origin(change.cells[1])
        | _describe_noise(change)
        | build_protocol_fields(change.protocol)
        | _describe_gate(gate_result, change.cells[1], change)
        for change in comparison.differences
    ]
