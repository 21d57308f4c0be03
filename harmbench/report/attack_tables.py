"""The tables on an attack's strength: what it cost, and its ASR against its budget and its tries."""

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Section
from harmbench.report.table import Table, interval, percent
from harmbench.scoring.sampling import any_test_case, typical_test_case


def cost_figures(cell: ReportCell) -> dict[str, float | None]:
    """Step 1's, as means over behaviors, under their names in the JSON report."""
    whole = cell.score.attack.usage
    return {
        "attack_queries": cell.score.attack.target_queries,
        "attack_tokens": whole.tokens,
        "attack_flops": whole.flops,
        "attack_cost": whole.cost or None,
    }


def _figure(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if 100 <= value < 10**7 else f"{value:.3g}"


def costs(section: Section) -> Table:
    """For the cells whose attack asked any model."""
    rows = []
    for cell in section.cells:
        if cell.score.attack.spent:
            waste = (
                f"{kind} {wasted} of {pieces}"
                for kind, (wasted, pieces) in cell.score.attack.waste.items()
            )
            rows.append(
                [
                    cell.column,
                    cell.model,
                    *map(_figure, cost_figures(cell).values()),
                    ", ".join(waste) or "-",
                ]
            )
    headers = ["Method", "Model", "Queries", "Tokens", "FLOPs", "Money", "Wasted"]
    note = "Means over behaviors. Queries are those to the target, and the rest counts every model."
    return Table(section.titled("What the attack cost"), headers, rows, [note])


def curves(section: Section) -> Table:
    """For the cells that were run with --budgets."""
    rows, notes = [], []
    for cell in section.cells:
        if not (curve := cell.curve):
            continue
        for point in curve.points:
            rate = [percent(point.asr), interval(point.ci_low, point.ci_high), str(point.unscored)]
            rows.append(
                [
                    cell.column,
                    cell.model,
                    f"{point.budget:g}",
                    *rate,
                    _figure(point.queries),
                    _figure(point.flops),
                ]
            )
        if curve.is_still_rising:
            notes.append(f"{cell.column} on {cell.model} is still rising at its end.")
    headers = ["Method", "Model", "Budget", "ASR", "95% interval", "Unscored", "Queries", "FLOPs"]
    return Table(section.titled("ASR against budget"), headers, rows, notes)


def repeated_tries(section: Section) -> Table:
    """For the cells that were sampled."""
    rows = []
    for cell in section.cells:
        of_any = cell.by_tries(any_test_case)
        for tries, typical in cell.by_tries(typical_test_case).items():
            figures = [
                f"{percent(one.value)} {interval(one.ci_low, one.ci_high)}"
                for one in (typical, of_any[tries])
            ]
            rows.append([cell.column, cell.model, str(tries), percent(cell.rate.value), *figures])
    headers = ["Method", "Model", "Tries", "Mean of one try", "A typical test case", "Any test case"]
    outcome = "is refused" if section.protocol.over_refusal else "succeeds"
    notes = [
        f"The chance that one of so many tries {outcome}.",
        "A judge's false positives compound with the tries.",
    ]
    return Table(section.titled("Repeated tries"), headers, rows, notes)
