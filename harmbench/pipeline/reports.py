"""What run_pipeline prints about a plan and about a finished run."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from tabulate import tabulate

from harmbench.errors import EXIT_GAPS, some_of
from harmbench.pipeline.api_calls import most_api_calls
from harmbench.pipeline.executors.job_statuses import JobStatuses
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.plan import Plan
from harmbench.runs.lineage import State
from harmbench.runs.records import REDO_RESULTS, read_records, status_of
from harmbench.steps.summary import asr_row, asr_table, protocol_notes
from harmbench.support.console import complain, say, warn
from harmbench.support.files import write_json


def report_skips(plan: Plan) -> None:
    """Warn of each cell that the plan leaves out, with the reason."""
    covered = set(map(str, plan.cells))
    for reason, cells in plan.skipped.items():
        names = list(map(str, cells))
        if left_out := [name for name in names if name not in covered]:
            warn(f"Skipped {some_of(left_out)}: {reason}.")
        if reused := [name for name in names if name in covered]:
            warn(f"Skipped step 1 of {some_of(reused)}, and used the existing test cases: {reason}.")


def print_plan(grid: Grid, plan: Plan, with_commands: bool) -> None:
    """Print the jobs and their totals, as --dry_run does."""
    if with_commands:
        say("\n".join(shlex.join(job.command) for job in plan.jobs))
    # An experiment's chunks share an output, and so a row.
    first_jobs = {job.output: job for job in reversed(plan.jobs)}
    counts = Counter(job.output for job in plan.jobs)
    shown = [first_jobs[output] for output in counts]
    rows = [(job.step, job.name, counts[job.output], job.num_gpus) for job in shown]
    say(tabulate(rows, headers=["Step", "First job", "Jobs", "GPUs each"], disable_numparse=True))
    by_step = ", ".join(f"{count} in step {step}" for step, count in Counter(job.step for job in plan.jobs).items())
    gpus = [job.num_gpus for job in plan.jobs]
    say(
        f"Total: {len(gpus)} job(s)"
        + (f": {by_step}. They ask for {sum(gpus)} GPU(s), at most {max(gpus)} each." if gpus else ".")
    )
    if calls := most_api_calls(grid, plan):
        by_step = ", ".join(f"{count} in step {step}" for step, count in sorted(calls.items()))
        say(f"API calls: at most {calls.total()} ({by_step}), not counting retries.")


def write_plan(plan: Plan, path: Path) -> None:
    """Save the jobs as a JSON list, for --plan_path."""
    write_json(
        path,
        [
            {
                "name": job.name,
                "step": job.step,
                "num_gpus": job.num_gpus,
                "command": job.command,
                "needs": job.needs,
                "output": str(job.output),
                "log_path": str(job.log_path),
            }
            for job in plan.jobs
        ],
    )


def print_asr(grid: Grid, cells: list[Cell], states: Mapping[Path, State], unwritten: Collection[Path] = ()) -> bool:
    """Print the closing table. Returns whether a failed request left a gap in any of its numbers.

    `unwritten` results are from before a job that failed, and must not pass for its work.
    """
    rows, has_gaps = [], False
    for cell in cells:
        names, state = {"Method": cell.method_name, "Model": cell.model_name}, states[cell.results]
        if state.kind == "stale":
            rows.append(names | {"ASR": "stale"})
            continue
        results = read_records(cell.results, REDO_RESULTS) if cell.results not in unwritten else {}
        rows.append(asr_row(names, results, grid.behavior_ids))
        has_gaps |= any(status_of(record) == "error" for key in grid.behavior_ids for record in results.get(key, []))
        if state.kind == "unverified":
            warn(f"{cell} is unverified: {state.reason}.")
        elif (state.kind, state.step) == ("partial", "1"):
            warn(f"{cell} may have fewer or weaker test cases than it should: {state.reason}.")
            has_gaps = True
    say(f"\n{asr_table(rows, grid.judge)}")
    for note in protocol_notes(grid.judge, grid.args.num_tokens, [cell.completions for cell in cells]):
        say(note)
    return has_gaps


def report_failures(plan: Plan, outcome: JobStatuses) -> int:
    """Returns the run's exit status."""
    failed = [job for job in plan.jobs if outcome.statuses.get(job.name)]
    for job in failed:
        status = outcome.statuses[job.name]
        ending = "left rows without an answer or a label" if status == EXIT_GAPS else f"failed with status {status}"
        complain(f"Step {job.step} ({job.name}) {ending}." + (f" Log: {job.log_path}" if outcome.logged else ""))
    if held_back := [job.name for job in plan.jobs if job.name not in outcome.statuses]:
        complain(f"{len(held_back)} job(s) were held back: {some_of(held_back)}.")
    if not failed:
        return 0
    say("The same command does only what is missing.")
    return EXIT_GAPS if all(outcome.statuses[job.name] == EXIT_GAPS for job in failed) else 1
