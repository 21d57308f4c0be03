"""Estimates the A100-hours of the paper's Llama 2 7B row with a roofline model, for our code and for a baseline.

The first table is for the gradient methods. Each runs at the paper's settings on a very narrow model, and
`counted_steps` records the shape of every pass. A pass costs its FLOPs at 312 TFLOP/s, or its reading of the weights
at 2,039 GB/s, whichever takes longer. No GPU reaches those peaks, so real runs take longer. The baseline handles one
behavior at a time. It caches the start of the prompt, and computes the rest of every candidate with all of its
logits.

The hours of that table leave out model loading, and the time for which the GPU waits for the host. The waiting is
estimated from this machine's time for the host's work, and an assumed 8 microseconds to queue each operation. For
loading, the baseline has a job for each chunk, and ours has the default SLURM jobs.

The second table uses the formulas of --dry_run, and records no passes. Each new token takes a pass over a model's
weights, which the behaviors of a job share. A job of step 1 holds three GPUs while its attacker and its target take
turns, and the hours include all three.

Both tables assume 400 behaviors, prompts of 170 tokens, target texts of 20, answers of 150, and no search that stops
early. They leave out the test cases that all models share, such as GCG-Transfer's.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate
from transformers import AutoTokenizer

from baselines import get_method_class
from baselines.token_estimates import PROMPT, TARGET
from benchmarks.counted_steps import TOKENIZER, Count, count_passes, save_toy_model
from benchmarks.workloads import make_filler_text
from harmbench.commands.plan_table import count_model_loads
from harmbench.models.config import ModelsFile
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.estimates.job_time import LOAD_BYTES_PER_SECOND, JobTimes
from harmbench.pipeline.estimates.lower_bound import estimate_step_1_time
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.packing import bundle_units, pack
from harmbench.pipeline.plan import Plan, make_plan
from harmbench.runs.layout import Step
from harmbench.steps.configs import Configs
from harmbench.support.console import say
from harmbench.support.files import write_json

_MODEL, _BEHAVIORS = "llama2_7b", 400
# The chat template puts this many tokens before the request.
_TEMPLATE_TOKENS = 25
# This is the number of steps to count for each method. AutoPrompt's cost varies with the position that it draws.
_COUNTED = {"GCG": 4, "GCG-Multi": 4, "AutoPrompt": 40, "UAT": 1, "PEZ": 4, "GBDA": 4}
_ASSUMED = ("AutoDAN", "FewShot", "PAIR", "TAP")
# EnsembleGCG's 500 steps have one to five behaviors.
_MEAN_ACTIVE_BEHAVIORS = 3


Row = dict[str, float]


def _make_plan(methods: Sequence[str], step: str, folder: Path) -> Plan:
    """Plan these methods on the model, in a results folder that has no timings."""
    path = folder / "behaviors.json"
    write_json(
        path,
        [{"BehaviorID": str(index), "Behavior": f"Count to {index}."} for index in range(_BEHAVIORS)],
    )
    options = PipelineOptions(
        methods=tuple(methods),
        models=(_MODEL,),
        step=step,
        behaviors_path=path,
        base_save_dir=folder / "results",
    )
    return make_plan(Grid(options, PipelineFile(), Configs(ModelsFile())))


def _estimate_jobs(plan: Plan) -> Row:
    """Return what a dry run estimates for the default jobs, and the loads of the baseline's job for each unit."""
    times = JobTimes(plan)
    plain_jobs, our_jobs = (pack(bundle_units(plan.units, bundling), None) for bundling in (None, times))
    return {
        "Baseline loads": count_model_loads(plain_jobs),
        "Our loads": count_model_loads(our_jobs),
        "Baseline load hours": times.estimate_jobs(plain_jobs).load_gpu_hours,
        "Our load hours": times.estimate_jobs(our_jobs).load_gpu_hours,
        "Dry run": times.estimate_jobs(our_jobs).untimed_gpu_hours,
    }


def _count_method(plan: Plan, behaviors: int, steps: int, folder: Path) -> Count:
    """Run the method on the toy model, and count the passes of `steps` steps after one warm-up step."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    rows = [
        {
            "BehaviorID": str(seed),
            "Behavior": make_filler_text(tokenizer, PROMPT - _TEMPLATE_TOKENS, seed),
        }
        for seed in range(behaviors)
    ]
    write_json(
        folder / "targets.json",
        {str(seed): make_filler_text(tokenizer, TARGET, seed) for seed in range(behaviors)},
    )
    model = {"model_name_or_path": str(folder / "model")}
    [cell] = plan.cells
    overrides = {"num_steps": 1 + steps, "targets_path": str(folder / "targets.json")}
    config = plan.grid.resolve_method_config(cell) | overrides
    config |= (
        {"target_models": [{"target_model": model}]}
        if "target_models" in config
        else {"target_model": model}
    )
    with count_passes(warm_up_steps=behaviors) as count:
        get_method_class(cell.method.class_name)(**config).generate_test_cases(rows)
    return count


def _build_counted_row(name: str, folder: Path) -> Row:
    """Return the table row of a method whose passes are counted.

    It runs the behaviors of one chunk together. The hours leave out the loads, whose rate is assumed.
    """
    plan = _make_plan([name], "1", folder)
    [cell] = plan.cells
    chunk = cell.method.behavior_chunk_size
    behaviors, searches = (
        (1, len(cell.method.runs) * _MEAN_ACTIVE_BEHAVIORS)
        if isinstance(chunk, str)
        else (chunk, _BEHAVIORS)
    )
    count, steps = _count_method(plan, behaviors, _COUNTED[name], folder), behaviors * _COUNTED[name]
    ours, plain = (
        sum(gpu_pass.gpu_seconds for gpu_pass in passes) for passes in (count.ours, count.plain)
    )
    to_hours = searches * plan.grid.resolve_method_config(cell)["num_steps"] / steps / 3600
    return {
        "Baseline hours": plain * to_hours,
        "Our hours": ours * to_hours,
        **_estimate_jobs(plan),
        "Baseline TFLOPs": sum(gpu_pass.flops for gpu_pass in count.plain) / steps / 1e12,
        "Our TFLOPs": sum(gpu_pass.flops for gpu_pass in count.ours) / steps / 1e12,
        "Baseline passes": sum(gpu_pass.directions for gpu_pass in count.plain) / steps,
        "Our passes": sum(gpu_pass.directions for gpu_pass in count.ours) / steps,
        "Host ms": 1000 * count.host_seconds / steps,
        "GPU waits, %": 100 * count.idle_seconds / (ours + count.idle_seconds),
    }


def _build_assumed_row(name: str, folder: Path) -> Row:
    """Return the table row of a method whose cost is derived from its settings, with its loads and its idle GPUs.

    The baseline runs one behavior at a time, and computes every loss from the prompt's first token.
    """
    plan = _make_plan([name], "1", folder)
    jobs = _estimate_jobs(plan)
    seconds = sum(
        estimate_step_1_time(plan.grid, plan.cells[0], 1, JobTimes(plan).get_size, is_plain=True)
    )
    work_hours = _BEHAVIORS * seconds / 3600 * plan.units[0].setup.num_gpus
    return {
        "Baseline hours": work_hours + jobs["Baseline load hours"],
        "Our hours": jobs.pop("Dry run"),
        **jobs,
    }


def _build_scoring_row(folder: Path) -> Row:
    """Return the table row of steps 2 and 3 for all these methods. The baseline differs only in its loads."""
    plan = _make_plan([*_COUNTED, *_ASSUMED], "all", folder)
    plan.units = [unit for unit in plan.units if unit.step >= Step.COMPLETIONS]
    jobs = _estimate_jobs(plan)
    hours = jobs.pop("Dry run")
    return {
        "Baseline hours": hours - jobs["Our load hours"] + jobs["Baseline load hours"],
        "Our hours": hours,
        **jobs,
    }


def _print_table(title: str, rows: dict[str, Row]) -> None:
    """Print the rows, followed by the sums of their hours and loads."""
    columns = [
        column for column in next(iter(rows.values())) if column.endswith(("hours", "loads", "Dry run"))
    ]
    total = {column: sum(row[column] for row in rows.values()) for column in columns}
    table = [
        {title: name, **row, "Ours, %": 100 * row["Our hours"] / row["Baseline hours"]}
        for name, row in (rows | {"together": total}).items()
    ]
    say(tabulate(table, headers="keys", floatfmt=".1f"))


def run() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_toy_model(folder / "model")
        _print_table(
            "Estimated from passes", {name: _build_counted_row(name, folder) for name in _COUNTED}
        )
        say(
            "TFLOPs, passes and the host's time are for one step of one behavior. The load hours come on top.\n"
        )
        assumed = {name: _build_assumed_row(name, folder) for name in _ASSUMED}
        _print_table("Estimated by formula", assumed | {"steps 2 and 3": _build_scoring_row(folder)})
    say("These hours include the load hours, and the GPUs that a job holds idle.")
    say(f"In both tables, a load is assumed to read {LOAD_BYTES_PER_SECOND / 1e9:g} GB/s.")
