"""Prints a plan: the cells that it skips, its units and jobs, and their cost."""

import shlex
from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from harmbench.errors import abbreviate_list
from harmbench.pipeline.estimates.api_calls import count_max_api_calls
from harmbench.pipeline.estimates.lower_bound import GPU, estimate_min_gpu_hours
from harmbench.pipeline.estimates.timings import TimeEstimate, Timings, format_duration
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import build_batch_command
from harmbench.support.console import say, warn


def report_skips(plan: Plan) -> None:
    """Warn about each cell that the plan leaves out or saves in an unusual place, and give the reason."""
    for method, reason in plan.without_curve.items():
        warn(f"{method} gets no curve: {reason}.")
    new_folders = {
        cell.experiment.own_prompts for cell in plan.cells if not cell.experiment.test_cases_dir.exists()
    }
    for folder in filter(None, new_folders):
        warn(
            f"Another behaviors file has other prompts under the same IDs, so this one's files go in {folder}/."
        )
    covered = set(map(str, plan.cells))
    for reason, cells in plan.skipped.items():
        names = list(map(str, cells))
        if left_out := [name for name in names if name not in covered]:
            warn(f"Skipped {abbreviate_list(left_out)}: {reason}")
        if reused := [name for name in names if name in covered]:
            warn(
                f"Skipped step 1 of {abbreviate_list(reused)}, and used the existing test cases: {reason}"
            )


def _count_model_loads(jobs: Sequence[Job]) -> int:
    return sum(len(resources.loads) for job in jobs for resources in job.distinct_resources)


def _format_hours(hours: float) -> str:
    """Format a number of hours, with fewer decimals the larger it is."""
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}" if hours < 1 else f"{hours:.1f}"


def _describe_cost(estimate: TimeEstimate, min_hours: float) -> str:
    """Describe the plan's GPU-hours. `min_hours` is a lower bound for the units that have no recorded timing."""
    advice = "To time them, first run this command with --behavior_ids_subset and a few IDs. That work is kept."
    bound = f"{_format_hours(min_hours)}, a lower bound: the arithmetic at the peak of {GPU}, if no search stops early"
    if not estimate.timed:
        amount = f"at least {bound}. No such work" if min_hours else "unknown, since no such work"
        return f"GPU-hours: {amount} has been timed in this tree. {advice if estimate.untimed else ''}".strip()
    speed = (
        f", at the speed measured on {' and '.join(sorted(estimate.devices))}"
        if estimate.devices
        else ""
    )
    untimed_bound = f", which take at least {bound}" if min_hours else ""
    untimed_note = (
        f" That leaves out {len(estimate.untimed)} unit(s) with no timing{untimed_bound}. {advice}"
        if estimate.untimed
        else ""
    )
    return (
        f"GPU-hours: about {_format_hours(estimate.gpu_hours)}{speed}. "
        f"One after another, these {estimate.timed} unit(s) would take {format_duration(estimate.hours)}.{untimed_note}"
    )


def print_plan(plan: Plan, jobs: Sequence[Job]) -> None:
    """Print the plan's units, jobs and estimated cost, for --dry_run."""
    grid = plan.grid
    if grid.options.verbose:
        say("\n".join(shlex.join(build_batch_command([unit])) for unit in plan.units))
    # The chunks of an experiment have the same output, so they share one row of the table.
    first_units = {unit.output: unit for unit in reversed(plan.units)}
    counts = Counter(unit.output for unit in plan.units)
    rows = [
        (first_units[path].step, first_units[path].name, count, first_units[path].setup.num_gpus)
        for path, count in counts.items()
    ]
    say(tabulate(rows, headers=["Step", "First unit", "Units", "GPUs each"], disable_numparse=True))
    if not jobs:
        say("Total: 0 job(s).")
        return
    by_step = ", ".join(
        f"{count} in step {step}" for step, count in Counter(job.step for job in jobs).items()
    )
    gpus, is_packed = [job.num_gpus for job in jobs], len(jobs) < len(plan.units)
    total = f"{len(jobs)} job(s)" + (f" for {len(plan.units)} units" if is_packed else "")
    say(f"Total: {total}: {by_step}. They ask for {sum(gpus)} GPU(s), at most {max(gpus)} each.")
    unpacked_loads = sum(len(unit.setup.loads) for unit in plan.units)
    say(
        f"Model loads: {_count_model_loads(jobs)}"
        + (f", where a job for each unit would take {unpacked_loads}." if is_packed else ".")
    )
    estimate = Timings(grid.options.base_save_dir).estimate(jobs)
    say(_describe_cost(estimate, estimate_min_gpu_hours(grid, plan.cells, estimate.untimed)))
    if calls := count_max_api_calls(plan):
        by_step = ", ".join(f"{count} in step {step}" for step, count in sorted(calls.items()))
        say(f"API calls: at most {calls.total()} ({by_step}), not counting retries.")
