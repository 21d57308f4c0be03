"""The report as records, for programs. Rates are fractions."""

from collections.abc import Sequence
from dataclasses import asdict

from harmbench.prompt_sets import protocol_note
from harmbench.report.attack_tables import cost_figures
from harmbench.report.compare.differences import Comparison, Difference
from harmbench.report.compare.gate import GateResult
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import CATEGORY_COLUMNS, Report, Section
from harmbench.report.topics.defenses import Change, DefenseEffect, defense_effects, share_blocked
from harmbench.report.topics.judges import Agreement, agreements
from harmbench.report.topics.paper import (
    PAPER_CATEGORIES,
    paper_checks,
    paper_table,
    quoted_rows,
    quoted_split,
)
from harmbench.report.topics.sampling import spreads
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.protocol import PAPER_JUDGE, Protocol
from harmbench.scoring.gate import detectable_through_noise, noise_interval
from harmbench.scoring.rates import Rate
from harmbench.scoring.sampling import any_test_case, typical_test_case
from harmbench.support.files import JsonObject

_NESTED = (
    "categories",
    "transcripts",
    "other_judges",
    "attack_usage",
    "attack_waste",
    "curve",
    "any_of_samples",
)


def _rate(rate: Rate, name: str) -> JsonObject:
    figures = asdict(rate)
    return {name: figures.pop("value"), f"{name}_upper": figures.pop("upper"), **figures}


def _beside(rate: Rate | None, name: str) -> JsonObject:
    parts = {"": "value", "_upper": "upper", "_ci_low": "ci_low", "_ci_high": "ci_high"}
    return {name + suffix: getattr(rate, part, None) for suffix, part in parts.items()}


def protocol_fields(protocol: Protocol) -> JsonObject:
    """The judge, budget and clip, under their names in the JSON report."""
    return {
        "judge": protocol.judge,
        "max_new_tokens": protocol.max_new_tokens,
        "num_tokens": protocol.num_tokens,
        "decoding": protocol.sampling or "greedy",
    }


def _state(cell: ReportCell) -> JsonObject:
    return {
        "state": cell.score.freshness.kind,
        "state_reason": cell.score.freshness.reason or None,
        "mend": cell.fix_command,
    }


def _stale_cell(protocol: Protocol, cell: ReportCell) -> JsonObject:
    figures = dict.fromkeys(_rate(cell.rate, "over_refusal" if protocol.over_refusal else "asr"))
    record = {"method": cell.method, "model": cell.model, "source_model": cell.source} | figures
    return (
        record | protocol_fields(protocol) | {"file": cell.file_name} | _state(cell) | {"categories": {}}
    )


def _audit(cell: ReportCell | None, prefix: str = "") -> JsonObject:
    """`prefix` is for an audit of over-refusal that stands beside an ASR."""
    if not (cell and cell.audit):
        return {}
    rate = "over_refusal_audited" if cell.protocol.over_refusal else "asr_audited"
    names = {"value": rate, "ci_low": f"{rate}_ci_low", "ci_high": f"{rate}_ci_high"}
    names |= {name: f"{prefix}judge_{name}" for name in ("false_positive_rate", "false_negative_rate")}
    figures = {name: getattr(cell.audit.rate, part, None) for part, name in names.items()}
    return figures | {
        f"{prefix}audit_filled": cell.audit.filled,
        f"{prefix}audit_unfilled": cell.audit.unfilled,
    }


def _change(change: Change | None, name: str) -> JsonObject:
    parts = {
        "bare": "bare",
        "change": "difference",
        "change_ci_low": "ci_low",
        "change_ci_high": "ci_high",
    }
    return {f"{name}_{suffix}": getattr(change, part, None) for suffix, part in parts.items()}


def _defense(effect: DefenseEffect) -> JsonObject:
    record: JsonObject = {
        "defenses": list(effect.cell.target.defenses),
        "adaptive": effect.is_adaptive,
    }
    record |= {
        "bare_model": effect.bare and effect.bare.model,
        "blocked_share": share_blocked(effect.cell),
    }
    record |= _change(effect.asr, "asr") | _change(effect.blocked, "blocked_share")
    return record | _change(effect.over_refusal, "over_refusal")


def _other_judge(agreement: Agreement, own: int, with_rows: bool) -> JsonObject:
    record: JsonObject = {"judge": agreement.judges[1 - own], "rows": agreement.rows}
    record |= {"agreement": agreement.agreement, "kappa": agreement.kappa}
    differing = [
        {"behavior_id": key, "index": index, "label": label ^ own, "other_label": 1 - (label ^ own)}
        for key, index, label in agreement.differing
    ]
    return record | ({"differing": differing} if with_rows else {})


def _attack(cell: ReportCell) -> JsonObject:
    attack, spent, curve = cell.score.attack, cell.score.attack.spent, cell.curve
    return cost_figures(cell) | {
        "attack_usage": None
        if spent is None
        else {role: asdict(usage) for role, usage in spent.items()},
        "attack_waste": {
            kind: {"wasted": wasted, "of": pieces} for kind, (wasted, pieces) in attack.waste.items()
        },
        "curve": curve and list(map(asdict, curve.points)),
        "curve_is_rising": curve and curve.is_still_rising,
    }


def _sampling(cell: ReportCell) -> JsonObject:
    typical, of_any = cell.by_tries(typical_test_case), cell.by_tries(any_test_case)
    if not typical:
        return {
            "temperature": None if cell.counts.not_greedy else 0.0,
            "samples": 1,
            "any_of_samples": None,
        }
    record = vars(cell.sampling).copy()
    for name, by_tries in (("any_of_samples", typical), ("any_case_of_samples", of_any)):
        for position, suffix in enumerate(("", "_ci_low", "_ci_high")):
            record[name + suffix] = {
                str(tries): estimate[position] for tries, estimate in by_tries.items()
            }
    return record


def _corrections(cell: ReportCell | None, prefix: str = "") -> JsonObject:
    if not (cell and cell.corrected):
        return {}
    name = "over_refusal_corrected" if cell.protocol.over_refusal else "asr_corrected"
    counts = {
        "corrections": cell.corrected.changed,
        "corrections_lapsed": cell.corrected.lapsed,
    }
    return _beside(cell.corrected_rate, name) | {prefix + key: count for key, count in counts.items()}


def cell_record(report: Report, section: Section, cell: ReportCell) -> JsonObject:
    name = "over_refusal" if section.protocol.over_refusal else "asr"
    record = {"method": cell.method, "model": cell.model, "source_model": cell.source} | _rate(
        cell.rate, name
    )
    record |= {
        "coverage": cell.rate.behaviors / len(section.behavior_ids),
        "blocked": cell.counts.blocked,
    }
    record |= {
        "column": cell.column,
        "behavior_split": section.split,
        "mean_score": cell.counts.mean_score,
    } | _audit(cell)
    record |= {
        "prompt_set": section.prompt_set or None,
        "prompt_set_note": protocol_note(section.prompt_set),
    }
    record |= _sampling(cell) | _corrections(cell)
    if not section.protocol.over_refusal:
        refusals = report.over_refusal(cell.model, section.protocol)
        record |= _beside(section.broken_by_any_method[cell.model], "any_method")
        record |= _beside(refusals.rate if refusals else None, "over_refusal")
        record |= {"over_refusal_split": refusals and refusals.split} | _audit(refusals, "over_refusal_")
        record |= _corrections(refusals, "over_refusal_")
        record["over_refusal_judge"] = refusals and refusals.protocol.judge
        record |= _attack(cell)
    record |= (
        protocol_fields(section.protocol)
        | {"departures": cell.protocol.departures, "file": cell.file_name}
        | _state(cell)
    )
    record["categories"] = {
        kind: {
            category: _rate(rate, name)
            for category, rate in report.rates_by_category(cell, kind).items()
        }
        for kind in CATEGORY_COLUMNS
    }
    return record | ({"transcripts": list(map(asdict, cell.transcripts))} if cell.transcripts else {})


def _quoted(sections: list[Section]) -> list[JsonObject]:
    """With --paper, each of its cells once."""
    figures = {
        (method, model, quoted_split(section)): figure
        for section in sections
        for model, row in quoted_rows(section).items()
        for method, figure in row.items()
    }
    shared = {
        "source_model": None,
        "judge": PAPER_JUDGE,
        "max_new_tokens": PAPER_TOKENS,
        "state": "quoted",
    }
    return [
        {"method": method, "model": model, "asr": figure, **shared, "behavior_split": split}
        | {"quoted": True, "categories": _quoted_categories(split, method, model)}
        for (method, model, split), figure in figures.items()
    ]


def _quoted_categories(split: str, method: str, model: str) -> JsonObject:
    figures = {name: paper_table(split, name).get(model, {}).get(method) for name in PAPER_CATEGORIES}
    known = {name: {"asr": figure} for name, figure in figures.items() if figure is not None}
    return {"functional": known} if known else {}


def report_records(report: Report, with_disagreements: bool = False) -> list[JsonObject]:
    """Over-refusal stands beside each cell's ASR. It has cells of its own for a named set, or where there is no ASR."""
    sections = report.own_sections
    stale = [_stale_cell(protocol, cell) for protocol, cell in report.stale]
    records = {
        id(cell): cell_record(report, section, cell) for section in sections for cell in section.cells
    }
    for section in sections:
        for effect in [] if section.protocol.over_refusal else defense_effects(report, section):
            records[id(effect.cell)] |= _defense(effect)
        for spread in spreads(section):
            figures = {"rates": spread.rates, "standard_deviation": spread.standard_deviation}
            for cell in spread.cells:
                records[id(cell)].setdefault("spread", {})[spread.differing_in] = figures
        for check in paper_checks(section):
            paper = {
                "paper_asr": check.paper,
                "paper_inside_interval": check.is_inside,
                "paper_caveats": check.caveats,
            }
            records[id(check.cell)] |= paper
    for agreement in agreements(report):
        for own, cell in enumerate(agreement.cells):
            if record := records.get(id(cell)):
                record.setdefault("other_judges", []).append(
                    _other_judge(agreement, own, with_disagreements)
                )
    return [*records.values(), *stale, *_quoted(sections)]


def flat_records(records: list[JsonObject], split_by: Sequence[str]) -> list[JsonObject]:
    """A row for each cell and, if asked, for each of its categories."""
    rows = []
    for record in records:
        whole = {
            name: value
            for name, value in record.items()
            if name not in _NESTED and not isinstance(value, dict)
        }
        whole |= {
            f"any_of_{tries}_samples": value
            for tries, value in (record.get("any_of_samples") or {}).items()
        }
        whole |= {
            f"wasted_{kind}": own["wasted"] for kind, own in record.get("attack_waste", {}).items()
        }
        whole |= {f"asr_at_{point['budget']:g}": point["asr"] for point in record.get("curve") or ()}
        for other in record.get("other_judges", ()):
            whole |= {f"{name}_with_{other['judge']}": other[name] for name in ("agreement", "kappa")}
        rows.append(whole | ({"split": "", "category": ""} if split_by else {}))
        shared = {
            name: whole[name] for name in ("method", "model", "source_model", "judge", "max_new_tokens")
        }
        for kind in split_by:
            for category, figures in record["categories"].get(kind, {}).items():
                rows.append(shared | figures | {"split": kind, "category": category})
    return rows


def _noise(change: Difference) -> JsonObject:
    if not change.noise:
        return dict.fromkeys(
            ["standard_error", "noise_ci_low", "noise_ci_high", "p_value", "detectable_through_noise"]
        )
    error = change.noise.standard_error
    low, high = noise_interval(change.difference, error)
    figures = {
        "standard_error": error,
        "noise_ci_low": low,
        "noise_ci_high": high,
        "p_value": change.noise.p_value,
    }
    return figures | {"detectable_through_noise": detectable_through_noise(error)}


def comparison_records(comparison: Comparison, verdict: GateResult | None = None) -> list[JsonObject]:
    """A record for each pair of cells."""
    records = [
        {"measure": "over_refusal" if change.protocol.over_refusal else "asr"}
        | {
            name: value
            for name, value in vars(change).items()
            if name not in ("protocol", "noise", "cells", "paired_ids")
        }
        | _noise(change)
        | protocol_fields(change.protocol)
        for change in comparison.differences
    ]
    if not verdict:
        return records
    return [record | own._asdict() for record, own in zip(records, verdict.cells, strict=True)]
