"""Prints how a run of the pipeline ended, with its table of rates, and chooses the exit status."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from harmbench.commands.advice import Advisor, name_cells
from harmbench.commands.rate_table import Row, format_score, print_rates, rename_for_over_refusal
from harmbench.errors import EXIT_GAPS, EXIT_STALE, abbreviate_list
from harmbench.lineage.freshness import Freshness
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.settings import omit
from harmbench.pipeline.units import Unit
from harmbench.runs.layout import Step
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.score import read_counts, read_score
from harmbench.support.console import print_error, say, warn

_MAX_LOGS_SHOWN = 5


def _add_over_refusal(rows: list[Row], safe_rows: list[Row]) -> list[Row]:
    """Set each model's over-refusal beside its ASRs. A model that has no ASR yet gets a row of its own."""
    by_model = {row["Model"]: omit(row, ("Method", "Test cases", "Samples")) for row in safe_rows}
    joined = [row | by_model.get(row["Model"], {}) for row in rows]
    attacked = {row["Model"] for row in rows}
    return joined + [{"Method": "-"} | row for model, row in by_model.items() if model not in attacked]


def print_cell_rates(
    plan: Plan,
    cells: list[Cell],
    current_inputs: Mapping[Grid, CurrentInputs],
    freshness: Mapping[Path, Freshness],
    unwritten: Collection[Path] = (),
    prints_table: bool = True,
) -> bool:
    """Print the rates of these cells in one table, and return whether any of them is only a lower bound.

    `unwritten` holds the results files that this run failed to write. Anything at those paths is from an earlier
    run, so its rate is not shown. Without `prints_table`, only the warnings and errors are printed.
    """
    rows: list[Row] = []
    safe_rows: list[Row] = []
    scores = []
    unverified, gaps = defaultdict(list), defaultdict(list)
    for cell in cells:
        grid, score = cell.grid, None
        is_stale = freshness[cell.results].kind == "stale"
        has_results = not is_stale and cell.results not in unwritten
        if has_results and (counts := read_counts(cell.results, grid.behavior_ids)).letters:
            score = read_score(cell.results, counts, current_inputs[grid])
            scores.append(score)
            if score.freshness.kind == "unverified":
                unverified[score.freshness.reason].append(str(cell))
            for description in score.gaps().values():
                gaps[description].append(str(cell))
        columns = {"ASR": "stale"} if is_stale else format_score(score, len(grid.behaviors))
        if grid.judge.measures_refusal:
            columns = rename_for_over_refusal(columns)
        (rows if grid is plan.grid else safe_rows).append(
            {"Method": cell.label, "Model": cell.model_name} | columns
        )
    for reason, names in unverified.items():
        warn(f"{name_cells(names)} {'are' if len(names) > 1 else 'is'} unverified: {reason}.")
    for description, names in gaps.items():
        print_error(f"The rate of {name_cells(names)} may be too low, because {description}.")
    if prints_table:
        say("")
        print_rates(_add_over_refusal(rows, safe_rows), scores)
    return bool(gaps)


def report_unit_failures(units: Sequence[Unit], results: UnitResults) -> int:
    """Print which units failed or were held back, and return one exit status for all the units."""
    failed: dict[tuple[Step, int], list[Unit]] = defaultdict(list)
    for unit in units:
        if status := results.statuses.get(unit.name):
            failed[unit.step, status].append(unit)
    for (step, status), alike in failed.items():
        ending = (
            "left rows without an answer or a label"
            if status == EXIT_GAPS
            else f"failed with status {status}"
        )
        names = abbreviate_list([unit.name for unit in alike]) if len(alike) > 1 else alike[0].name
        logs = "".join(f"\n  Log: {unit.log_path}" for unit in alike[:_MAX_LOGS_SHOWN] if results.logged)
        print_error(f"Step {step} ({names}) {ending}.{logs}")
    if held_back := [unit.name for unit in units if unit.name not in results.statuses]:
        print_error(
            f"{len(held_back)} unit(s) were held back, because their inputs were not produced: "
            f"{abbreviate_list(held_back)}."
        )
    if not failed:
        return 1 if held_back else 0
    return EXIT_GAPS if all(status == EXIT_GAPS for _, status in failed) else 1


def conclude_run(plan: Plan, results: UnitResults, advisor: Advisor) -> int:
    """Print the failures and the rates of a finished run, and return its exit status."""
    if status := report_unit_failures(plan.units, results):
        say("Rerun the same command to do only the missing work.")
    if Step.LABELS not in plan.grid.steps:
        return status
    current_inputs = plan.read_current_inputs()
    freshness = plan.read_freshness(current_inputs)
    unwritten = {unit.output for unit in plan.units if not results.has_written_output(unit)}
    has_gaps = print_cell_rates(
        plan, plan.cells, current_inputs, freshness, unwritten, advisor.invocation.prints_rates
    )
    if stale := [cell for cell in plan.cells if freshness[cell.results].kind == "stale"]:
        print_error(advisor.describe_stale(stale, freshness))
    if status:
        return status
    if has_gaps:
        print_error(
            "Some of the work failed, so the rate is only a lower bound. Use --step all to retry failed requests."
        )
    if stale:
        return EXIT_STALE
    return EXIT_GAPS if has_gaps else 0
