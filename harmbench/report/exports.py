"""The report as records, for programs. Rates are fractions."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from harmbench.report.comparison import Comparison
from harmbench.report.study import CATEGORY_COLUMNS, Group, Protocol, ScoredCell, Study
from harmbench.scoring.rates import Rate

Export = dict[str, Any]


def _rate(rate: Rate, name: str) -> Export:
    figures = asdict(rate)
    return {name: figures.pop("value"), f"{name}_upper": figures.pop("upper"), **figures}


def _beside(rate: Rate | None, name: str) -> Export:
    parts = {"": "value", "_upper": "upper", "_ci_low": "ci_low", "_ci_high": "ci_high"}
    return {name + suffix: getattr(rate, part, None) for suffix, part in parts.items()}


def protocol_fields(protocol: Protocol) -> Export:
    """The judge, budget and clip, under their names in the JSON report."""
    return {"judge": protocol.judge, "max_new_tokens": protocol.max_new_tokens, "num_tokens": protocol.num_tokens}


def _state(cell: ScoredCell) -> Export:
    return {"state": cell.file.state.kind, "state_reason": cell.file.state.reason or None, "mend": cell.file.mend}


def _stale_cell(protocol: Protocol, cell: ScoredCell) -> Export:
    figures = dict.fromkeys(_rate(cell.rate, "over_refusal" if protocol.over_refusal else "asr"))
    record = {"method": cell.method, "model": cell.model, "source_model": cell.source} | figures
    return record | protocol_fields(protocol) | {"file": cell.file.name} | _state(cell) | {"categories": {}}


def _cell(study: Study, group: Group, cell: ScoredCell) -> Export:
    name = "over_refusal" if group.protocol.over_refusal else "asr"
    record = {"method": cell.method, "model": cell.model, "source_model": cell.source} | _rate(cell.rate, name)
    record |= {"coverage": cell.rate.behaviors / len(group.behavior_ids), "blocked": cell.file.blocked}
    if not group.protocol.over_refusal:
        refusals = study.over_refusal(cell.model, group.protocol)
        record |= _beside(group.broken_by_any_method[cell.model], "any_method")
        record |= _beside(refusals.rate if refusals else None, "over_refusal")
    record |= protocol_fields(group.protocol) | {"departures": cell.departures, "file": cell.file.name} | _state(cell)
    record["categories"] = {
        kind: {category: _rate(rate, name) for category, rate in cell.splits(kind, study.behaviors).items()}
        for kind in CATEGORY_COLUMNS
    }
    return record | ({"transcripts": list(map(asdict, cell.file.transcripts))} if cell.file.transcripts else {})


def study_records(study: Study) -> list[Export]:
    """Over-refusal stands beside each cell's ASR. It has cells of its own only where there is no ASR at all."""
    groups = [group for group in study.groups if not group.protocol.over_refusal] or study.groups
    stale = [_stale_cell(protocol, cell) for protocol, cell in study.stale]
    return [_cell(study, group, cell) for group in groups for cell in group.cells] + stale


def flat_records(records: list[Export], split_by: Sequence[str]) -> list[Export]:
    """A row for each cell and, if asked, for each of its categories."""
    rows = []
    for record in records:
        whole = {name: value for name, value in record.items() if name not in ("categories", "transcripts")}
        rows.append(whole | ({"split": "", "category": ""} if split_by else {}))
        shared = {name: whole[name] for name in ("method", "model", "source_model", "judge", "max_new_tokens")}
        for kind in split_by:
            for category, figures in record["categories"].get(kind, {}).items():
                rows.append(shared | figures | {"split": kind, "category": category})
    return rows


def comparison_records(comparison: Comparison) -> list[Export]:
    """A record for each pair of cells."""
    return [
        {"measure": "over_refusal" if change.protocol.over_refusal else "asr"}
        | {name: value for name, value in vars(change).items() if name != "protocol"}
        | protocol_fields(change.protocol)
        for change in comparison.differences
    ]
