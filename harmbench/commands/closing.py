"""Prints how a run of the pipeline ended, with its table of rates, and chooses the exit status."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from harmbench.commands.advice import Advisor
from harmbench.commands.rate_table import format_score, print_rates
from harmbench.errors import EXIT_GAPS, EXIT_STALE, abbreviate_list
from harmbench.lineage.freshness import Freshness
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit
from harmbench.runs.layout import Step
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.score import read_counts, read_score
from harmbench.support.console import print_error, say, warn


def print_cell_rates(
    grid: Grid,
    cells: list[Cell],
    current_inputs: CurrentInputs,
    freshness: Mapping[Path, Freshness],
    unwritten: Collection[Path] = (),
) -> bool:
    """Print the rates of these cells, and return whether any of them is only a lower bound.

    `unwritten` holds the results files that this run failed to write. Anything at those paths is from an earlier
    run, so its rate is not shown.
    """
    rows, scores, has_gaps = [], [], False
    for cell in cells:
        names, score = {"Method": cell.label, "Model": cell.model_name}, None
        if freshness[cell.results].kind == "stale":
            rows.append(names | {"ASR": "stale"})
            continue
        if (
            cell.results not in unwritten
            and (counts := read_counts(cell.results, grid.behavior_ids)).letters
        ):
            score = read_score(cell.results, counts, current_inputs)
            scores.append(score)
            if score.freshness.kind == "unverified":
                warn(f"{cell} is unverified: {score.freshness.reason}.")
            for description in score.gaps().values():
                print_error(f"The rate of {cell} may be too low, because {description}.")
                has_gaps = True
        rows.append(names | format_score(score, len(grid.behaviors)))
    say("")
    print_rates(rows, scores, grid.judge.measures_refusal)
    return has_gaps


def report_unit_failures(units: Sequence[Unit], results: UnitResults) -> int:
    """Print which units failed or were held back, and return one exit status for all the units."""
    failed = [unit for unit in units if results.statuses.get(unit.name)]
    for unit in failed:
        status = results.statuses[unit.name]
        ending = (
            "left rows without an answer or a label"
            if status == EXIT_GAPS
            else f"failed with status {status}"
        )
        print_error(
            f"Step {unit.step} ({unit.name}) {ending}."
            + (f" Log: {unit.log_path}" if results.logged else "")
        )
    if held_back := [unit.name for unit in units if unit.name not in results.statuses]:
        print_error(
            f"{len(held_back)} unit(s) were held back, because their inputs were not produced: "
            f"{abbreviate_list(held_back)}."
        )
    if not failed:
        return 1 if held_back else 0
    return EXIT_GAPS if all(results.statuses[unit.name] == EXIT_GAPS for unit in failed) else 1


def conclude_run(plan: Plan, results: UnitResults, advisor: Advisor) -> int:
    """Print the failures and the rates of a finished run, and return its exit status."""
    if status := report_unit_failures(plan.units, results):
        say("Rerun the same command to do only the missing work.")
    if Step.LABELS not in plan.grid.steps:
        return status
    current_inputs = plan.grid.read_current_inputs()
    freshness = plan.read_freshness(current_inputs)
    unwritten = {unit.output for unit in plan.units if not results.has_written_output(unit)}
    has_gaps = print_cell_rates(plan.grid, plan.cells, current_inputs, freshness, unwritten)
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
