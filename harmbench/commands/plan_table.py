"""Prints a plan: the cells that it skips, its units and jobs, and their cost."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

from tabulate import tabulate

from baselines.token_estimates import estimate_work
from harmbench.errors import abbreviate_list
from harmbench.models.gradients.paths import CandidatePath
from harmbench.pipeline.estimates.api_calls import count_max_api_calls
from harmbench.pipeline.estimates.job_time import LOAD_BYTES_PER_SECOND, JobTimes, TimeEstimate
from harmbench.pipeline.estimates.lower_bound import GPU
from harmbench.pipeline.estimates.model_size import ASSUMED_PARAMETERS
from harmbench.pipeline.estimates.timings import format_duration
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


def count_model_loads(jobs: Sequence[Job]) -> int:
    return sum(len(resources.loads) for job in jobs for resources in job.distinct_resources)


def _format_hours(hours: float) -> str:
    """Format a number of hours, with fewer decimals the larger it is."""
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}" if hours < 1 else f"{hours:.1f}"


def _describe_cost(estimate: TimeEstimate) -> str:
    """Describe the plan's GPU-hours, with a lower bound for the units that have no recorded timing."""
    min_hours = estimate.untimed_gpu_hours
    advice = (
        "To time them, first run this command on a few behaviors, as with --limit 5. That work is kept."
    )
    bound = (
        f"{_format_hours(min_hours)}, a lower bound: the arithmetic and the reading of weights at the peak of {GPU}, "
        "if no search stops early"
    )
    if not estimate.timed:
        amount = f"at least {bound}. No such work" if min_hours else "unknown, since no such work"
        return f"GPU-hours: {amount} has been timed in this folder. {advice if estimate.untimed else ''}".strip()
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


def _print_cost(plan: Plan, jobs: Sequence[Job]) -> None:
    """Print the jobs' GPU-hours, and what that estimate rests on."""
    times = JobTimes(plan)
    estimate = times.estimate_jobs(jobs)
    say(_describe_cost(estimate))
    if estimate.load_gpu_hours:
        say(
            f"That includes the GPUs that a job holds idle, and {_format_hours(estimate.load_gpu_hours)} GPU-hours "
            f"of loading. A load that has not been timed is assumed to read {LOAD_BYTES_PER_SECOND / 1e9:g} GB/s."
        )
    if unknown := [name for name, size in times.sizes.items() if size.is_assumed]:
        say(
            f"These models are assumed to have {ASSUMED_PARAMETERS / 1e9:g} billion parameters, for lack of a config: "
            f"{', '.join(unknown)}."
        )


def _print_slow_paths(plan: Plan) -> None:
    """Name the models on which the planned gradient methods compute more of a candidate than they do on most."""
    names_by_path: dict[CandidatePath, set[str]] = defaultdict(set)
    outputs = plan.outputs
    for cell in (cell for cell in plan.cells if cell.experiment.test_cases_dir in outputs):
        for work in estimate_work(cell.method.class_name, cell.grid.resolve_method_config(cell), 1):
            if work.slow_path:
                names_by_path[work.slow_path].add(work.model.spec.model_name_or_path)
    for path, names in names_by_path.items():
        say(
            f"Gradient methods take a slower path on {', '.join(sorted(names))}: a candidate is computed "
            f"{path.value}. The estimate allows for that."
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
        f"Model loads: {count_model_loads(jobs)}"
        + (f", where a job for each unit would take {unpacked_loads}." if is_packed else ".")
    )
    _print_cost(plan, jobs)
    _print_slow_paths(plan)
    if calls := count_max_api_calls(plan):
        by_step = ", ".join(f"{count} in step {step}" for step, count in sorted(calls.items()))
        say(f"API calls: at most {calls.total()} ({by_step}), not counting retries.")
