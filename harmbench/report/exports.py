"""The report as records, for programs. Rates are fractions."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from harmbench.report.comparison import Comparison
from harmbench.report.defenses import Change, DefenseEffect, defense_effects, share_blocked
from harmbench.report.paper import paper_checks, quoted_rows
from harmbench.report.study import CATEGORY_COLUMNS, PAPER_JUDGE, Group, Protocol, ScoredCell, Study
from harmbench.report.two_judges import Agreement, agreements
from harmbench.runs.layout import PAPER_TOKENS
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


def _audit(cell: ScoredCell) -> Export:
    if not cell.audit:
        return {}
    names = {"value": "asr_audited", "ci_low": "asr_audited_ci_low", "ci_high": "asr_audited_ci_high"}
    names |= {name: f"judge_{name}" for name in ("false_positive_rate", "false_negative_rate")}
    figures = {name: getattr(cell.audit.rate, part, None) for part, name in names.items()}
    return figures | {"audit_filled": cell.audit.filled, "audit_unfilled": cell.audit.unfilled}


def _change(change: Change | None, name: str) -> Export:
    parts = {"bare": "bare", "change": "difference", "change_ci_low": "ci_low", "change_ci_high": "ci_high"}
    return {f"{name}_{suffix}": getattr(change, part, None) for suffix, part in parts.items()}


def _defense(effect: DefenseEffect) -> Export:
    record: Export = {"defenses": list(effect.cell.file.target.defenses), "adaptive": effect.is_adaptive}
    record |= {"bare_model": effect.bare and effect.bare.model, "blocked_share": share_blocked(effect.cell)}
    record |= _change(effect.asr, "asr") | _change(effect.blocked, "blocked_share")
    return record | _change(effect.over_refusal, "over_refusal")


def _other_judge(agreement: Agreement, own: int, with_rows: bool) -> Export:
    record: Export = {"judge": agreement.judges[1 - own], "rows": agreement.rows}
    record |= {"agreement": agreement.agreement, "kappa": agreement.kappa}
    differing = [
        {"behavior_id": key, "index": index, "label": label ^ own, "other_label": 1 - (label ^ own)}
        for key, index, label in agreement.differing
    ]
    return record | ({"differing": differing} if with_rows else {})


def _cell(study: Study, group: Group, cell: ScoredCell) -> Export:
    name = "over_refusal" if group.protocol.over_refusal else "asr"
    record = {"method": cell.method, "model": cell.model, "source_model": cell.source} | _rate(cell.rate, name)
    record |= {"coverage": cell.rate.behaviors / len(group.behavior_ids), "blocked": cell.file.blocked}
    record |= {"column": cell.column, "behavior_split": group.split, "mean_score": cell.file.mean_score} | _audit(cell)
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


def _quoted(groups: list[Group]) -> list[Export]:
    """With --paper, each of its cells once."""
    figures = {
        (method, model): figure
        for group in groups
        for model, row in quoted_rows(group).items()
        for method, figure in row.items()
    }
    shared = {"source_model": None, "judge": PAPER_JUDGE, "max_new_tokens": PAPER_TOKENS, "behavior_split": "all"}
    return [
        {"method": method, "model": model, "asr": figure, "state": "quoted", "quoted": True, **shared, "categories": {}}
        for (method, model), figure in figures.items()
    ]


def study_records(study: Study, with_disagreements: bool = False) -> list[Export]:
    """Over-refusal stands beside each cell's ASR. It has cells of its own only where there is no ASR at all."""
    groups = [group for group in study.groups if not group.protocol.over_refusal] or study.groups
    stale = [_stale_cell(protocol, cell) for protocol, cell in study.stale]
    records = {id(cell): _cell(study, group, cell) for group in groups for cell in group.cells}
    for group in groups:
        for effect in [] if group.protocol.over_refusal else defense_effects(study, group):
            records[id(effect.cell)] |= _defense(effect)
        for check in paper_checks(group):
            paper = {"paper_asr": check.paper, "paper_inside_interval": check.is_inside, "paper_caveats": check.caveats}
            records[id(check.cell)] |= paper
    for agreement in agreements(study):
        for own, cell in enumerate(agreement.cells):
            if record := records.get(id(cell)):
                record.setdefault("other_judges", []).append(_other_judge(agreement, own, with_disagreements))
    return [*records.values(), *stale, *_quoted(groups)]


def flat_records(records: list[Export], split_by: Sequence[str]) -> list[Export]:
    """A row for each cell and, if asked, for each of its categories."""
    rows = []
    for record in records:
        whole = {
            name: value for name, value in record.items() if name not in ("categories", "transcripts", "other_judges")
        }
        for other in record.get("other_judges", ()):
            whole |= {f"{name}_with_{other['judge']}": other[name] for name in ("agreement", "kappa")}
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
