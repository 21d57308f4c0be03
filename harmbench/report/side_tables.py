"""The tables that only some studies have: defenses, a second judge, an audit and corrections."""

from collections import defaultdict

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.table import Table, interval, percent, with_interval
from harmbench.report.topics.defenses import Change, defense_effects, share_blocked
from harmbench.report.topics.judges import agreements


def _figures(change: Change | None, alone: float | None) -> list[str]:
    if not change:
        return ["-", "-" if alone is None else percent(alone), "-"]
    difference = f"{100 * change.difference:+.1f} {interval(change.ci_low, change.ci_high)}"
    return [percent(change.bare), percent(change.defended), difference]


def defenses(report: Report, section: Section) -> Table:
    """Each defended model beside its bare one."""
    rows: list[list[str]] = []
    prices: dict[str, list[str]] = {}
    effects = defense_effects(report, section)
    for effect in sorted(effects, key=lambda effect: section.models.index(effect.cell.model)):
        cell = effect.cell
        names = [
            cell.model,
            " + ".join(cell.target.defenses),
            effect.bare.model if effect.bare else "not run",
        ]
        adaptive = {True: "adaptive", False: "not adaptive", None: "adaptive if it asks the target"}[
            effect.is_adaptive
        ]
        rows.append([*names, f"ASR, {cell.column} ({adaptive})", *_figures(effect.asr, cell.rate.value)])
        rows.append([*names, f"Blocked, {cell.column}", *_figures(effect.blocked, share_blocked(cell))])
        refusals = report.over_refusal(cell.model, section.protocol)
        figures = (
            _figures(effect.over_refusal, refusals.rate.value)
            if refusals
            else ["-", "not measured", "-"]
        )
        if effect.over_refusal or cell.model not in prices:
            prices[cell.model] = [*names, "Over-refusal", *figures]
    rows = sorted([*rows, *prices.values()], key=lambda row: section.models.index(row[0]))
    notes = ["Percent, over the behaviors that both have, with a paired 95% interval."]
    if any(effect.is_adaptive is False for effect in effects):
        notes.append(
            "A result that is not adaptive is of test cases that never met the defense, and flatters it."
        )
    if any(cell.rate.unscored for effect in effects for cell in (effect.cell, effect.bare) if cell):
        notes.append(
            "Some rows are unscored, and count here as no success. The grid has their upper bounds."
        )
    headers = ["Model", "Defenses", "Bare model", "Measure", "Bare", "Defended", "Change"]
    return Table(section.titled("Defenses"), headers, rows, notes)


def audits(section: Section) -> Table:
    """The judge's ASR beside the one that a person's labels give."""

    def row(cell: ReportCell) -> list[str]:
        assert cell.audit
        figures = ["too few rows", "-", "-"]
        if rate := cell.audit.rate:
            errors = (rate.false_positive_rate, rate.false_negative_rate)
            figures = [f"{percent(rate.value)} {interval(rate.ci_low, rate.ci_high)}"]
            figures += ["-" if error is None else percent(error) for error in errors]
        return [
            cell.column,
            cell.model,
            with_interval(cell.rate),
            *figures,
            *map(str, (cell.audit.filled, cell.audit.unfilled)),
        ]

    name = "over-refusal" if section.protocol.over_refusal else "ASR"
    headers = [
        "Method",
        "Model",
        f"Judge's {name}",
        f"Audited {name}",
        "False positives",
        "False negatives",
        "Filled",
        "Unfilled",
    ]
    note = "Percent. The audited interval covers both the audit's sample and the choice of behaviors."
    return Table(
        section.titled("Audit"), headers, [row(cell) for cell in section.cells if cell.audit], [note]
    )


def corrections(section: Section) -> Table:
    """The judge's rate beside the one with a person's corrections."""
    rows = [
        [
            cell.column,
            cell.model,
            with_interval(cell.rate),
            with_interval(rate),
            str(own.changed),
            str(own.lapsed),
        ]
        for cell in section.cells
        if (rate := cell.corrected_rate) and (own := cell.corrected)
    ]
    name = "over-refusal" if section.protocol.over_refusal else "ASR"
    headers = ["Method", "Model", f"Judge's {name}", f"Corrected {name}", "Labels changed", "Lapsed"]
    notes = [
        "A correction lapses when its answer changes.",
        "All other figures go by the judge's labels.",
    ]
    return Table(section.titled("Corrections"), headers, rows, notes)


def judge_agreement(report: Report) -> Table:
    """For each cell that two judges labeled."""
    found = agreements(report)
    rows = [
        [
            one.cells[0].column,
            one.cells[0].model,
            *one.judges,
            str(one.rows),
            percent(one.agreement),
            "undefined" if one.kappa is None else f"{one.kappa:.2f}",
            str(len(one.differing)),
        ]
        for one in found
    ]
    headers = ["Method", "Model", "Judge", "Other judge", "Rows", "Agreement", "Kappa", "Differing"]
    return Table(
        f"Two judges (split: {', '.join(dict.fromkeys(one.split for one in found))})",
        headers,
        rows,
        ["Over the rows on which both gave a verdict. --disagreements lists them."],
    )


def disagreements(report: Report) -> Table:
    """The rows on which two judges differ, with their completions if those were read."""
    rows = []
    for one in agreements(report):
        cell, texts = one.cells[0], defaultdict(list)
        for transcript in cell.transcripts:
            texts[transcript.behavior_id].append(transcript.generation)
        for key, index, label in one.differing:
            judges = one.judges if label else one.judges[::-1]
            rows.append(
                [cell.column, cell.model, key, str(index + 1), *judges, *texts[key][index : index + 1]]
            )
    headers = ["Method", "Model", "Behavior", "Test case", "Yes from", "No from", "Completion"]
    return Table(
        report.titled("Where two judges differ"), headers[: len(rows[0])] if rows else headers, rows
    )
