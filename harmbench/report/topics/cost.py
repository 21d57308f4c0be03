"""Reports what an attack cost in step 1, and how much of its work was wasted."""

from dataclasses import asdict

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.table import Table, format_amount
from harmbench.steps.attack import Attack
from harmbench.support.files import JsonObject


def _get_mean_costs(attack: Attack) -> dict[str, float | None]:
    """Return the means over behaviors, under their names in the JSON report."""
    return {
        "attack_queries": attack.target_queries,
        "attack_tokens": attack.usage.tokens,
        "attack_flops": attack.usage.flops,
        "attack_cost": attack.usage.cost or None,
    }


def _describe_cost(attack: Attack) -> JsonObject:
    return _get_mean_costs(attack) | {
        "attack_usage": None
        if attack.spent is None
        else {role: asdict(usage) for role, usage in attack.spent.items()},
        "attack_waste": {
            kind: {"wasted": wasted, "of": total} for kind, (wasted, total) in attack.waste.items()
        },
    }


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe the cost of each cell that has an ASR."""
    return {
        cell: _describe_cost(cell.score.attack)
        for cell in report.cells
        if not cell.protocol.over_refusal
    }


def flatten(row: JsonObject) -> None:
    """Give each kind of waste its own CSV column, and leave out the usage by role."""
    row.pop("attack_usage", None)
    for kind, waste in row.pop("attack_waste", {}).items():
        row[f"wasted_{kind}"] = waste["wasted"]


def tables(report: Report, section: Section) -> list[Table]:
    """List the cost of each attack that queried any model."""
    rows = []
    for cell in section.cells:
        attack = cell.score.attack
        if attack.spent and not section.protocol.over_refusal:
            waste = ", ".join(
                f"{kind} {wasted} of {total}" for kind, (wasted, total) in attack.waste.items()
            )
            rows.append(
                [
                    cell.column,
                    cell.model,
                    *map(format_amount, _get_mean_costs(attack).values()),
                    waste or "-",
                ]
            )
    headers = ["Method", "Model", "Queries", "Tokens", "FLOPs", "Money", "Wasted"]
    note = "Means over behaviors. Queries are those to the target, and the rest counts every model."
    return [
        Table(section.format_title("What the attack cost"), headers, rows, [note]).drop_empty_columns(
            "Money", "Wasted"
        )
    ]
