"""--status: how far each step of each cell has come, and what would finish it."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from harmbench.pipeline.executors.ledger import ACTIVE, JobAttempt, Ledger
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.jobs import Job, as_flags
from harmbench.pipeline.plan import Plan
from harmbench.runs.test_case_files import SavedTestCases
from harmbench.support.console import say

_MOST_FAILURES_SHOWN = 5


def _counts(grid: Grid, cell: Cell, step: str) -> tuple[int, int]:
    """Finished and expected units of work: behaviours per run in step 1, and rows later."""
    if step == "1":
        saved = SavedTestCases(cell.experiment.test_cases_dir)
        expected = len(cell.method.runs) * len(grid.behaviors)
        return expected - sum(len(grid.unfinished(cell, saved, run)) for run in cell.method.runs), expected
    if step == "1.5":
        return 0, 0
    if step == "2":
        completions = grid.completions_of(cell)
        return len(completions.records), completions.total
    results = grid.results_of(cell)
    return sum(int(record["label"]) != -1 for record in results.records.values()), results.total


def _describe(states: set[str], finished: int, expected: int) -> str:
    state = next((state for state in ("running", "queued") if state in states), "")
    if "failed" in states:
        state = f"{state}, with failures" if state else "failed"
    if not state:
        # Whatever is finished here, the plan has a job for it because an earlier step has more to give.
        state = "partial" if finished else "not started"
    return f"{state} ({finished} of {expected})" if finished else state


def print_status(grid: Grid, plan: Plan, ledger: Ledger, rerun: Sequence[str]) -> None:
    """`plan` covers all steps. `rerun` is this command, without its choice of cells and steps."""
    attempts = ledger.attempts()
    jobs_by_output: dict[Path, list[Job]] = defaultdict(list)
    for job in plan.jobs:
        jobs_by_output[job.output].append(job)

    rows, advice = [], []
    for cell in plan.cells:
        outputs = (cell.experiment.test_cases_dir, cell.experiment.test_cases, cell.completions, cell.results)
        row = {"Method": cell.method_name, "Model": cell.model_name}
        unfinished: list[tuple[Job, JobAttempt]] = []
        for step, output in zip(("1", "1.5", "2", "3"), outputs, strict=True):
            tried = [(job, attempts.get(job.key, JobAttempt("never ran"))) for job in jobs_by_output[output]]
            states: set[str] = {attempt.state for _, attempt in tried}
            row[f"Step {step}"] = _describe(states, *_counts(grid, cell, step)) if tried else "done"
            unfinished += tried
        rows.append(row)

        failures = [(job, attempt) for job, attempt in unfinished if attempt.state == "failed"]
        for job, attempt in failures[:_MOST_FAILURES_SHOWN]:
            advice.append(f"Failed: {job.name}. Log: {attempt.log_path or 'none; its output went to the terminal'}")
        if len(failures) > _MOST_FAILURES_SHOWN:
            advice.append(f"{len(failures) - _MOST_FAILURES_SHOWN} more failed, with logs in the same folder.")
        if any(attempt.state not in ACTIVE for _, attempt in unfinished):
            choice = as_flags(methods=cell.method_name, models=cell.model_name, step="all")
            advice.append(f"To finish {cell}:\n  {shlex.join([*rerun, *choice])}")
    say("\n".join([tabulate(rows, headers="keys", disable_numparse=True), *advice]))
