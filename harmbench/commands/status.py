"""Implements --status, which prints the progress of each cell's steps and the command that would finish them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from tabulate import tabulate

from harmbench.commands.advice import Advisor
from harmbench.commands.closing import print_cell_rates
from harmbench.errors import EXIT_STALE, combine_problems
from harmbench.lineage.freshness import Freshness
from harmbench.pipeline.estimates.job_time import JobTimes
from harmbench.pipeline.estimates.timings import format_duration
from harmbench.pipeline.executors.job_log import ACTIVE, JobLog, UnitAttempt
from harmbench.pipeline.grid import Cell
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit
from harmbench.runs.layout import Step
from harmbench.support.console import say

_MAX_FAILURES_SHOWN = 5


def _count_progress(cell: Cell, step: Step) -> tuple[int, int]:
    """Return how many items of a step are finished, and how many are expected.

    An item is one behavior of one run in step 1, and one row in steps 2 and 3. Merging has no items.
    """
    grid = cell.grid
    if step == Step.TEST_CASES:
        saved = grid.open_test_cases(cell)
        expected = len(cell.method.runs) * len(grid.behaviors)
        remaining = sum(len(grid.list_unfinished(cell, saved, run)) for run in cell.method.runs)
        return expected - remaining, expected
    if step == Step.MERGE:
        return 0, 0
    if step == Step.COMPLETIONS:
        completions = grid.open_completions(cell)
        return len(completions.records), completions.total
    results = grid.open_results(cell)
    return sum(int(record["label"]) != -1 for record in results.records.values()), results.total


def _describe_progress(states: set[str], finished: int, expected: int) -> str:
    """Summarize the states of a step's units, as in "running (3 of 10)"."""
    state = next((state for state in ("running", "queued") if state in states), "")
    if "failed" in states:
        state = f"{state}, with failures" if state else "failed"
    if not state and "cancelled" in states:
        state = "cancelled"
    if not state:
        # Even if every current row is finished, the plan has a unit here because an earlier step will add rows.
        state = "partial" if finished else "not started"
    return f"{state} ({finished} of {expected})" if finished else state


def _describe_active_jobs(plan: Plan, attempts: Mapping[str, UnitAttempt]) -> list[str]:
    """Return lines that say why jobs are waiting, and how long the queued and running work should take."""
    active = {unit: attempts[unit.key] for unit in plan.units if unit.key in attempts}
    active = {unit: attempt for unit, attempt in active.items() if attempt.state in ACTIVE}
    if not active:
        return []
    reasons = {attempt.slurm_id: attempt.reason for attempt in active.values() if attempt.reason}
    lines = [
        f"{count} job(s) are waiting. SLURM's reason: {reason}"
        for reason, count in Counter(reasons.values()).most_common()
    ]

    by_job: dict[str | None, list[Unit]] = defaultdict(list)
    for unit, attempt in active.items():
        by_job[attempt.slurm_id].append(unit)
    estimate = JobTimes(plan).estimate_jobs(map(Job, by_job.values()))
    if not estimate.timed:
        return [*lines, "Time left: unknown until some of this work has finished and been timed."]
    # A SLURM job counts as one process. Without SLURM, each batch does.
    running = {
        attempt.slurm_id or attempt.batch for attempt in active.values() if attempt.state == "running"
    }
    pace = f"with {len(running)} job(s) running, as now" if running else "of work, once a job starts"
    untimed_note = (
        f" That leaves out {len(estimate.untimed)} unit(s) with no timing yet."
        if estimate.untimed
        else ""
    )
    return [
        *lines,
        f"Time left: about {format_duration(estimate.hours / max(1, len(running)))} {pace}.{untimed_note}",
    ]


def _print_progress(plan: Plan, advisor: Advisor, freshness_by_path: Mapping[Path, Freshness]) -> None:
    """Print a table with the state of each cell's steps, followed by the failures and the commands to run."""
    attempts = JobLog(plan.grid.options.base_save_dir).read_attempts()
    units_by_output: dict[Path, list[Unit]] = defaultdict(list)
    for unit in plan.units:
        units_by_output[unit.output].append(unit)

    def list_attempts(*outputs: Path) -> list[tuple[Unit, UnitAttempt]]:
        units = (unit for output in outputs for unit in units_by_output[output])
        return [(unit, attempts.get(unit.key, UnitAttempt("never ran"))) for unit in units]

    rows, advice = [], _describe_active_jobs(plan, attempts)
    stale_cells, unfinished_cells = [], []
    for cell in plan.cells:
        row = {"Method": cell.label, "Model": cell.model_name}
        unfinished: list[tuple[Unit, UnitAttempt]] = []
        freshness = freshness_by_path[cell.results]
        for step, output in zip(Step, cell.outputs, strict=True):
            unit_attempts = list_attempts(output)
            unit_states: set[str] = {attempt.state for _, attempt in unit_attempts}
            is_stale = freshness.kind == "stale" and step >= (freshness.step or Step.TEST_CASES)
            if is_stale and unit_states.isdisjoint(ACTIVE):
                row[f"Step {step}"] = "stale" if output.exists() else "not started"
            elif unit_attempts:
                counts = (0, 0) if cell.results in plan.conflicts else _count_progress(cell, step)
                row[f"Step {step}"] = _describe_progress(unit_states, *counts)
            else:
                row[f"Step {step}"] = "done"
            unfinished += unit_attempts
        if curve := plan.curves.get(cell.results):
            unit_attempts = list_attempts(curve.completions, curve.results)
            unit_states = {attempt.state for _, attempt in unit_attempts}
            row["Curve"] = _describe_progress(unit_states, 0, 0) if unit_attempts else "done"
            unfinished += unit_attempts
        rows.append(row)

        failures = [(unit, attempt) for unit, attempt in unfinished if attempt.state == "failed"]
        for unit, attempt in failures[:_MAX_FAILURES_SHOWN]:
            advice.append(
                f"Failed: {unit.name}. Log: {attempt.log_path or 'none; its output went to the terminal'}"
            )
        if len(failures) > _MAX_FAILURES_SHOWN:
            advice.append(
                f"{len(failures) - _MAX_FAILURES_SHOWN} more failed, with logs in the same folder."
            )
        if freshness.kind == "stale":
            stale_cells.append(cell)
        elif any(attempt.state not in ACTIVE for _, attempt in unfinished):
            unfinished_cells.append(cell)
    if stale_cells:
        advice.append(advisor.describe_stale(stale_cells, freshness_by_path, max_reasons=None))
    advice += advisor.describe_unfinished(unfinished_cells)
    say("\n".join([tabulate(rows, headers="keys", disable_numparse=True), *advice]))


def show_status(plan: Plan, advisor: Advisor) -> int:
    """Print the progress of each cell, and return the exit status. `plan` covers all steps."""
    if plan.config_errors:
        raise combine_problems(plan.config_errors)
    current_inputs = plan.read_current_inputs()
    freshness_by_path = plan.read_freshness(current_inputs)
    _print_progress(plan, advisor, freshness_by_path)
    unfinished = plan.outputs | plan.conflicts.keys()
    if graded := [cell for cell in plan.cells if cell.results not in unfinished]:
        print_cell_rates(
            plan, graded, current_inputs, freshness_by_path, (), advisor.invocation.prints_rates
        )
    return (
        EXIT_STALE if any(freshness.kind == "stale" for freshness in freshness_by_path.values()) else 0
    )
