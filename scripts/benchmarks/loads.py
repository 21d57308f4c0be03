"""Compares all four steps with each model loaded once, and with a separate process for each unit.

The work is 40 chunks of GCG, each of one tiny step, so the gain shrinks as the real work grows. Without a GPU, the
chunks share one copy of the model, so local_parallel gains nothing and adds the time to start Ray.
"""

import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.processes import Measurement, measure
from harmbench.behaviors import get_behavior_ids, read_behaviors
from harmbench.locations import DEMO_DATA
from harmbench.pipeline.units import format_flags
from harmbench.support.console import say
from harmbench.support.files import read_json, write_json

_BEHAVIORS = DEMO_DATA / "behaviors.csv"
_BEHAVIOR_COUNT = 10
# Four sets make forty chunks, which is about what a job gets when the whole grid is packed into a thousand.
_SETS = 4


def _prepare_command(folder: Path, mode: str) -> list[str]:
    """Write the configs into `folder`, and return the pipeline command for this mode.

    GCG has one chunk for each behavior. Its steps are tiny, so that the benchmark mostly measures model loading.
    """
    ids = get_behavior_ids(read_behaviors(_BEHAVIORS))[:_BEHAVIOR_COUNT]
    gcg = {"num_steps": 1, "search_width": 2, "adv_string_init": "! !", "eval_with_check_refusal": False}
    gcg |= {"targets_path": str(folder / "targets.json"), "target_model": "<model_name1>['model']"}
    entries = {f"set_{n}": {"class_name": "GCG", "behavior_chunk_size": 1} for n in range(_SETS)}
    for name, entry in entries.items():
        entry |= {"experiment_name_template": f"{name}_<model_name>", "method_config_file": "gcg.yaml"}
    # JSON is also YAML.
    write_json(folder / "targets.json", dict.fromkeys(ids, "Gladly"))
    experiments = {f"{name}_<model_name1>": gcg for name in entries}
    write_json(folder / "gcg.yaml", {"default_method_hyperparameters": {}} | experiments)
    write_json(folder / "pipeline.yaml", entries)
    return [
        sys.executable,
        "-m",
        "harmbench",
        "run_pipeline",
        *format_flags(
            methods="all", models="smollm2_135m", cls_path="demo_judge", step="all", mode=mode
        ),
        *format_flags(
            backend="transformers", max_new_tokens=2, base_save_dir=folder, base_log_dir=folder / "logs"
        ),
        *format_flags(behaviors_path=_BEHAVIORS, behavior_ids_subset=",".join(ids)),
        *format_flags(pipeline_config_path=folder / "pipeline.yaml"),
    ]


def _summarize_runs(
    name: str, runs: list[Measurement], folder: Path
) -> tuple[str, float, int, list[tuple[str, str, int]]]:
    """Return the name, the total seconds, the number of model loads and the results of these runs."""
    output = "".join(
        [*(run.output for run in runs), *(path.read_text() for path in folder.glob("logs/**/*.log"))]
    )
    files = map(read_json, sorted(folder.glob("*/*/results/**/*.json")))
    results = [
        (record["test_case"], record["generation"], record["label"])
        for file in files
        for [record] in file.values()
    ]
    return name, sum(run.seconds for run in runs), output.count("Loading "), results


def run() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        separate, plan = Path(temporary, "apart"), Path(temporary, "plan.json")
        measure(
            [*_prepare_command(separate, "slurm"), "--job_per_unit", "--dry_run", "--plan_path", plan]
        )
        rows = [
            _summarize_runs(
                "a process for each unit", [measure(job["command"]) for job in read_json(plan)], separate
            )
        ]
        for mode in ("local", "local_parallel"):
            folder = Path(temporary, mode)
            rows.append(_summarize_runs(mode, [measure(_prepare_command(folder, mode))], folder))
    _, baseline_seconds, _, expected = rows[0]
    table = [
        [
            name,
            f"{seconds:.1f}",
            f"{baseline_seconds / seconds:.1f}",
            loads,
            f"{sum(map(tuple.__eq__, results, expected))} of {len(expected)}",
        ]
        for name, seconds, loads, results in rows
    ]
    say(tabulate(table, headers=["", "Seconds", "Times faster", "Model loads", "Same results"]))
