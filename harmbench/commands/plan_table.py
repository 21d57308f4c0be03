"""Prints a plan: the cells that it skips, its units and jobs, and their cost."""

import shlex
from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from harmbench.errors import abbreviate_list
from harmbench.pipeline.estimates.api_calls import most_api_calls
from harmbench.pipeline.estimates.lower_bound import CARD, least_gpu_hours
from harmbench.pipeline.estimates.timings import TimeEstimate, Timings, duration
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import shared_command
from harmbench.support.console import say, warn


def report_skips(plan: Plan) -> None:
    """Warn of each cell that the plan leaves out, with the reason."""
    for method, reason in plan.without_curve.items():
        warn(f"{method} gets no curve: {reason}.")
    covered = set(map(str, plan.cells))
    for reason, cells in plan.skipped.items():
        names = list(map(str, cells))
        if left_out := [name for name in names if name not in covered]:
            warn(f"Skipped {abbreviate_list(left_out)}: {reason}")
        if reused := [name for name in names if name in covered]:
            warn(
                f"Skipped step 1 of {abbreviate_list(reused)}, and used the existing test cases: {reason}"
            )


def _loads(jobs: Sequence[Job]) -> int:
    return sum(len(setup.loads) for job in jobs for setup in job.setups)


def _figure(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}" if hours < 1 else f"{hours:.1f}"


def _cost(estimate: TimeEstimate, least_hours: float) -> str:
    """`least_hours` are for the units that have no timing."""
    advice = "To time them, first run this command with --behavior_ids_subset and a few IDs. That work is kept."
    bound = f"{_figure(least_hours)}, a lower bound: the arithmetic at the peak of {CARD}, if no search stops early"
    if not estimate.timed:
        found = f"at least {bound}. No such work" if least_hours else "unknown, since no such work"
        return f"GPU-hours: {found} has been timed in this tree. {advice if estimate.untimed else ''}".strip()
    speed = (
        f", at the speed measured on {' and '.join(sorted(estimate.devices))}"
        if estimate.devices
        else ""
    )
    more = f", which take at least {bound}" if least_hours else ""
    rest = (
        f" That leaves out {len(estimate.untimed)} unit(s) with no timing{more}. {advice}"
        if estimate.untimed
        else ""
    )
    return (
        f"GPU-hours: about {_figure(estimate.gpu_hours)}{speed}. "
        f"One after another, these {estimate.timed} unit(s) would take {duration(estimate.hours)}.{rest}"
    )


def print_plan(plan: Plan, jobs: Sequence[Job]) -> None:
    """Print the work, its jobs and its cost, as --dry_run does."""
    grid = plan.grid
    if grid.options.verbose:
        say("\n".join(shlex.join(shared_command([unit])) for unit in plan.units))
    # An experiment's chunks share an output, and so a row.
    firsts = {unit.output: unit for unit in reversed(plan.units)}
    counts = Counter(unit.output for unit in plan.units)
    rows = [
        (firsts[path].step, firsts[path].name, count, firsts[path].setup.num_gpus)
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
    unpacked = sum(len(unit.setup.loads) for unit in plan.units)
    say(
        f"Model loads: {_loads(jobs)}"
        + (f", where a job for each unit would take {unpacked}." if is_packed else ".")
    )
    estimate = Timings(grid.options.base_save_dir).estimate(jobs)
    say(_cost(estimate, least_gpu_hours(grid, plan.cells, estimate.untimed)))
    if calls := most_api_calls(plan):
        by_step = ", ".join(f"{count} in step {step}" for step, count in sorted(calls.items()))
        say(f"API calls: at most {calls.total()} ({by_step}), not counting retries.")
