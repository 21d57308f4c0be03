"""What run_pipeline prints about a plan and about a finished run."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

from harmbench.errors import EXIT_GAPS, abbreviate_list
from harmbench.lineage.freshness import Freshness
from harmbench.pipeline.estimates.api_calls import most_api_calls
from harmbench.pipeline.estimates.lower_bound import CARD, least_gpu_hours
from harmbench.pipeline.estimates.timings import TimeEstimate, Timings, duration
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit, shared_command
from harmbench.steps.score import read_counts, read_score
from harmbench.steps.summary import format_score, print_rates
from harmbench.support.console import print_error, say, warn
from harmbench.support.files import to_json, write_atomically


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


def print_plan(grid: Grid, plan: Plan, with_commands: bool, jobs: Sequence[Job] | None = None) -> None:
    """Print the work, its jobs and its cost, as --dry_run does."""
    jobs = plan.jobs if jobs is None else jobs
    if with_commands:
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
    estimate = Timings(grid.args.base_save_dir).estimate(jobs)
    say(_cost(estimate, least_gpu_hours(grid, plan.cells, estimate.untimed)))
    if calls := most_api_calls(grid, plan):
        by_step = ", ".join(f"{count} in step {step}" for step, count in sorted(calls.items()))
        say(f"API calls: at most {calls.total()} ({by_step}), not counting retries.")


def write_plan(
    plan: Plan, path: Path, jobs: Sequence[Job] | None = None, base_save_dir: Path = Path()
) -> None:
    """Save the jobs as a JSON list, for --plan_path. Packed ones each get a file beside it for their command."""
    jobs = plan.jobs if jobs is None else jobs
    is_packed, folder = len(jobs) < len(plan.units), path.with_name(f"{path.name}.jobs")
    described = (
        {
            "name": job.name,
            "step": job.step,
            "num_gpus": job.num_gpus,
            "command": job.save(folder / f"{index}.job", base_save_dir) if is_packed else job.command,
            "needs": job.needs,
            "output": str(job.output),
            "log_path": str(job.log_path),
            "units": [unit.name for unit in job.units],
        }
        for index, job in enumerate(jobs)
    )
    write_atomically(path, ("[\n" + ",\n".join(map(to_json, described)) + "\n]\n").encode())


def print_asr(
    grid: Grid, cells: list[Cell], states: Mapping[Path, Freshness], unwritten: Collection[Path] = ()
) -> bool:
    """Print the closing table. Returns whether any of its numbers is only a lower bound.

    `unwritten` results are from before a job that failed, and must not pass for its work.
    """
    rows, scores, has_gaps = [], [], False
    current_inputs = grid.current_inputs()
    for cell in cells:
        names, score = {"Method": cell.label, "Model": cell.model_name}, None
        if states[cell.results].kind == "stale":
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


def report_unit_failures(units: Sequence[Unit], outcome: UnitResults) -> int:
    """Say which units failed or were held back, and return the exit status for them all."""
    failed = [unit for unit in units if outcome.statuses.get(unit.name)]
    for unit in failed:
        status = outcome.statuses[unit.name]
        ending = (
            "left rows without an answer or a label"
            if status == EXIT_GAPS
            else f"failed with status {status}"
        )
        print_error(
            f"Step {unit.step} ({unit.name}) {ending}."
            + (f" Log: {unit.log_path}" if outcome.logged else "")
        )
    if held_back := [unit.name for unit in units if unit.name not in outcome.statuses]:
        print_error(
            f"{len(held_back)} unit(s) were held back, since their inputs were not made: {abbreviate_list(held_back)}."
        )
    if not failed:
        return 1 if held_back else 0
    return EXIT_GAPS if all(outcome.statuses[unit.name] == EXIT_GAPS for unit in failed) else 1


def report_failures(plan: Plan, outcome: UnitResults) -> int:
    """Returns the run's exit status."""
    if status := report_unit_failures(plan.units, outcome):
        say("The same command does only what is missing.")
    return status
