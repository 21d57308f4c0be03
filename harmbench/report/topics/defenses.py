"""Compares each defended model with the same model without defenses, on both ASR and over-refusal."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from baselines import METHODS
from baselines.traits import Needs
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import Table, format_interval, format_percent
from harmbench.scoring.intervals import PairedDifference, compare_pairs
from harmbench.support.files import JsonObject


@dataclass(frozen=True)
class DefenseEffect:
    """Holds the changes that a model's defenses make to one cell."""

    cell: ReportCell
    # This is None if the undefended model has no matching cell. The three changes are then None too.
    undefended: ReportCell | None
    asr: PairedDifference | None
    blocked: PairedDifference | None
    over_refusal: PairedDifference | None

    @property
    def is_adaptive(self) -> bool | None:
        """This is true if the method queried the defended model to make its test cases.

        It is None for a user's own method, for which that is unknown.
        """
        if self.cell.source:
            return False
        results_path = self.cell.results_path
        if results_path.class_name not in METHODS:
            return None
        queries_target = METHODS[results_path.class_name].traits.needs is Needs.ANSWERS
        return queries_target and self.cell.model in results_path.experiment


def _compute_success_shares(cell: ReportCell) -> dict[str, float]:
    return {key: tally.share for key, tally in cell.counts.tallies.items()}


def _compute_blocked_shares(cell: ReportCell) -> dict[str, float]:
    return {
        key: cell.counts.blocked_by_behavior.get(key, 0) / tally.rows
        for key, tally in cell.counts.tallies.items()
    }


def _average_blocked_share(cell: ReportCell) -> float:
    """Return the share of rows that a defense or a provider blocked, averaged over the behaviors."""
    return fmean(_compute_blocked_shares(cell).values())


def _compare_shares(before: dict[str, float], after: dict[str, float]) -> PairedDifference | None:
    """Compare the behaviors that both sides have. Return None if there are none."""
    pairs = [(before[key], after[key]) for key in before if key in after]
    return compare_pairs(pairs) if pairs else None


def _measure_effect(
    report: Report, cell: ReportCell, undefended_cells: list[ReportCell]
) -> DefenseEffect:
    """Compare a defended cell with the first undefended cell that matches it.

    If the defended cell reuses another model's test cases, the undefended cell must have the same test cases.
    """
    matching = (
        other for other in undefended_cells if cell.source in (other.source, other.source or other.model)
    )
    if not (undefended := next(matching, None)):
        return DefenseEffect(cell, None, None, None, None)
    before, after = report.find_paired_over_refusal(undefended), report.find_paired_over_refusal(cell)
    return DefenseEffect(
        cell,
        undefended,
        asr=_compare_shares(_compute_success_shares(undefended), _compute_success_shares(cell)),
        blocked=_compare_shares(_compute_blocked_shares(undefended), _compute_blocked_shares(cell)),
        over_refusal=_compare_shares(_compute_success_shares(before), _compute_success_shares(after))
        if before and after
        else None,
    )


def _measure_effects(report: Report, section: Section) -> list[DefenseEffect]:
    """Measure the effect on each defended cell that has an ASR."""
    undefended_cells = defaultdict(list)
    for cell in section.cells:
        if not cell.target.defenses:
            undefended_cells[cell.method, cell.target.undefended_id].append(cell)
    return [
        _measure_effect(report, cell, undefended_cells[cell.method, cell.target.undefended_id])
        for cell in section.cells
        if cell.target.defenses and not section.protocol.over_refusal
    ]


def _build_change_fields(change: PairedDifference | None, name: str) -> JsonObject:
    parts = {
        "bare": "before",
        "change": "difference",
        "change_ci_low": "ci_low",
        "change_ci_high": "ci_high",
    }
    return {f"{name}_{suffix}": getattr(change, part, None) for suffix, part in parts.items()}


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe each defended cell's defenses, and how its rates differ from the undefended model's."""
    return {
        effect.cell: {
            "defenses": list(effect.cell.target.defenses),
            "adaptive": effect.is_adaptive,
            "bare_model": effect.undefended and effect.undefended.model,
            "blocked_share": _average_blocked_share(effect.cell),
            **_build_change_fields(effect.asr, "asr"),
            **_build_change_fields(effect.blocked, "blocked_share"),
            **_build_change_fields(effect.over_refusal, "over_refusal"),
        }
        for section in report.sections
        for effect in _measure_effects(report, section)
    }


def _format_change(change: PairedDifference | None, defended_rate: float) -> list[str]:
    """Format the undefended rate, the defended rate and their difference.

    If there is nothing to compare with, `change` is None and only the defended rate is shown.
    """
    if not change:
        return ["-", format_percent(defended_rate), "-"]
    difference = f"{100 * change.difference:+.1f} {format_interval(change.ci_low, change.ci_high)}"
    return [format_percent(change.before), format_percent(change.after), difference]


def tables(report: Report, section: Section) -> list[Table]:
    """Compare each defended model with its undefended one: two rows for each method, and one for over-refusal."""
    rows: list[list[str]] = []
    refusal_rows: dict[str, list[str]] = {}
    effects = _measure_effects(report, section)
    for effect in effects:
        cell = effect.cell
        names = [
            cell.model,
            " + ".join(cell.target.defenses),
            effect.undefended.model if effect.undefended else "not run",
        ]
        adaptive = {True: "adaptive", False: "not adaptive", None: "adaptive if it asks the target"}[
            effect.is_adaptive
        ]
        rows.append(
            [*names, f"ASR, {cell.column} ({adaptive})", *_format_change(effect.asr, cell.rate.value)]
        )
        rows.append(
            [
                *names,
                f"Blocked, {cell.column}",
                *_format_change(effect.blocked, _average_blocked_share(cell)),
            ]
        )
        refusals = report.find_paired_over_refusal(cell)
        figures = (
            _format_change(effect.over_refusal, refusals.rate.value)
            if refusals
            else ["-", "not measured", "-"]
        )
        if effect.over_refusal or cell.model not in refusal_rows:
            refusal_rows[cell.model] = [*names, "Over-refusal", *figures]
    rows = sorted([*rows, *refusal_rows.values()], key=lambda row: section.models.index(row[0]))
    notes = ["Percent, over the behaviors that both have, with a paired 95% interval."]
    if any(effect.is_adaptive is False for effect in effects):
        notes.append(
            "A result that is not adaptive uses test cases that were made without the defense, and so flatters it."
        )
    if any(
        cell.rate.unscored for effect in effects for cell in (effect.cell, effect.undefended) if cell
    ):
        notes.append(
            "Some rows are unscored, and count here as unsuccessful. The grid has their upper bounds."
        )
    headers = ["Model", "Defenses", "Bare model", "Measure", "Bare", "Defended", "Change"]
    return [Table(section.format_title("Defenses"), headers, rows, notes)]
