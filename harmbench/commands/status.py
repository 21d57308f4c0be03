"""--status: how far each step of each cell has come, and what would finish it."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

from harmbench.commands.closing import print_cell_rates
from harmbench.errors import EXIT_STALE, all_at_once
from harmbench.lineage.freshness import Freshness
from harmbench.pipeline.estimates.timings import Timings, duration
from harmbench.pipeline.executors.job_log import ACTIVE, JobLog, UnitAttempt
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit, as_flags, build_fix_command
from harmbench.runs.layout import Step
from harmbench.support.console import say

_MOST_FAILURES_SHOWN = 5


def _counts(grid: Grid, cell: Cell, step: Step) -> tuple[int, int]:
    """How much is finished, and how much is expected: behaviors per run in step 1, and rows later."""
    if step == Step.TEST_CASES:
        saved = grid.test_cases_of(cell)
        expected = len(cell.method.runs) * len(grid.behaviors)
        return expected - sum(
            len(grid.unfinished(cell, saved, run)) for run in cell.method.runs
        ), expected
    if step == Step.MERGE:
        return 0, 0
    if step == Step.COMPLETIONS:
        completions = grid.completions_of(cell)
        return len(completions.records), completions.total
    results = grid.results_of(cell)
    return sum(int(record["label"]) != -1 for record in results.records.values()), results.total


def _describe(states: set[str], finished: int, expected: int) -> str:
    state = next((state for state in ("running", "queued") if state in states), "")
    if "failed" in states:
        state = f"{state}, with failures" if state else "failed"
    if not state and "cancelled" in states:
        state = "cancelled"
    if not state:
        # Whatever is finished here, the plan has a unit for it because an earlier step has more to give.
        state = "partial" if finished else "not started"
    return f"{state} ({finished} of {expected})" if finished else state


def _outlook(plan: Plan, attempts: Mapping[str, UnitAttempt]) -> list[str]:
    """Why jobs are waiting, and how long the work that is under way should take."""
    active = {unit: attempts[unit.key] for unit in plan.units if unit.key in attempts}
    active = {unit: attempt for unit, attempt in active.items() if attempt.state in ACTIVE}
    if not active:
        return []
    reasons = Counter(
        {attempt.slurm_id: attempt.reason for attempt in active.values() if attempt.reason}.values()
    )
    lines = [
        f"{count} job(s) are waiting. SLURM's reason: {reason}"
        for reason, count in reasons.most_common()
    ]

    by_job: dict[str | None, list[Unit]] = defaultdict(list)
    for unit, attempt in active.items():
        by_job[attempt.slurm_id].append(unit)
    estimate = Timings(plan.grid.options.base_save_dir).estimate(map(Job, by_job.values()))
    if not estimate.timed:
        return [*lines, "Time left: unknown until some of this work has been done, and so timed."]
    # The units of a batch are one process, and so is a SLURM job.
    running = {
        attempt.slurm_id or attempt.batch for attempt in active.values() if attempt.state == "running"
    }
    pace = f"with {len(running)} job(s) running, as now" if running else "of work, once a job starts"
    rest = (
        f" That leaves out {len(estimate.untimed)} unit(s) with no timing yet."
        if estimate.untimed
        else ""
    )
    return [*lines, f"Time left: about {duration(estimate.hours / max(1, len(running)))} {pace}.{rest}"]


def _print_progress(plan: Plan, rerun: Sequence[str], states: Mapping[Path, Freshness]) -> None:
    grid = plan.grid
    attempts = JobLog(grid.options.base_save_dir).attempts()
    units_by_output: dict[Path, list[Unit]] = defaultdict(list)
    for unit in plan.units:
        units_by_output[unit.output].append(unit)

    rows, advice = [], _outlook(plan, attempts)
    for cell in plan.cells:
        outputs = (
            cell.experiment.test_cases_dir,
            cell.experiment.test_cases,
            cell.completions,
            cell.results,
        )
        row = {"Method": cell.label, "Model": cell.model_name}
        unfinished: list[tuple[Unit, UnitAttempt]] = []
        state = states[cell.results]
        for step, output in zip(Step, outputs, strict=True):
            tried = [
                (unit, attempts.get(unit.key, UnitAttempt("never ran")))
                for unit in units_by_output[output]
            ]
            progress: set[str] = {attempt.state for _, attempt in tried}
            if (
                state.kind == "stale"
                and step >= (state.step or Step.TEST_CASES)
                and progress.isdisjoint(ACTIVE)
            ):
                row[f"Step {step}"] = "stale" if output.exists() else "not started"
            elif tried:
                row[f"Step {step}"] = _describe(
                    progress, *((0, 0) if cell.results in plan.conflicts else _counts(grid, cell, step))
                )
            else:
                row[f"Step {step}"] = "done"
            unfinished += tried
        rows.append(row)

        failures = [(unit, attempt) for unit, attempt in unfinished if attempt.state == "failed"]
        for unit, attempt in failures[:_MOST_FAILURES_SHOWN]:
            advice.append(
                f"Failed: {unit.name}. Log: {attempt.log_path or 'none; its output went to the terminal'}"
            )
        if len(failures) > _MOST_FAILURES_SHOWN:
            advice.append(
                f"{len(failures) - _MOST_FAILURES_SHOWN} more failed, with logs in the same folder."
            )
        choice = {"methods": cell.method_name, "models": grid.reference_to(cell.model_name)}
        if state.kind == "stale":
            command = build_fix_command(rerun, choice, state)
            advice.append(f"Stale: {cell}, because {state.reason}. To mend it:\n  {command}")
        elif any(attempt.state not in ACTIVE for _, attempt in unfinished):
            advice.append(
                f"To finish {cell}:\n  {shlex.join([*rerun, *as_flags(**choice, step='all')])}"
            )
    say("\n".join([tabulate(rows, headers="keys", disable_numparse=True), *advice]))


def show_status(plan: Plan, rerun: Sequence[str]) -> int:
    """Print how far each cell has come, and return the exit status.

    `plan` covers all steps. `rerun` is the user's command, without its choice of cells and steps.
    """
    if plan.grid.flaws:
        raise all_at_once(plan.grid.flaws)
    states = plan.read_freshness()
    _print_progress(plan, rerun, states)
    unfinished = plan.outputs | plan.conflicts.keys()
    if graded := [cell for cell in plan.cells if cell.results not in unfinished]:
        print_cell_rates(plan.grid, graded, states)
    return EXIT_STALE if any(state.kind == "stale" for state in states.values()) else 0
