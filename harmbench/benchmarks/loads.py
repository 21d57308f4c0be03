"""`--step 2_and_3` over ten test-case sets, against a process for each set and step."""

import json
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from harmbench.benchmarks.processes import Measured, measure
from harmbench.locations import DEMO_DATA
from harmbench.pipeline.units import as_flags
from harmbench.support.console import say
from harmbench.support.files import read_json, write_json

_SETS = [f"set_{number}" for number in range(10)]


def _command(folder: Path) -> list[str]:
    # JSON is also YAML.
    entries = {name: {"class_name": "DirectRequest", "experiment_name_template": name} for name in _SETS}
    write_json(folder / "pipeline.yaml", entries)
    for name in _SETS:
        write_json(folder / "DirectRequest" / name / "test_cases/test_cases.json", {"brew_tea": [f"Say {name}."]})
    return [
        *(sys.executable, "-m", "harmbench", "run_pipeline"),
        *as_flags(methods="all", models="smollm2_135m", cls_path="demo_judge", step="2_and_3", mode="local"),
        *as_flags(backend="transformers", max_new_tokens=8, behavior_ids_subset="brew_tea", base_save_dir=folder),
        *as_flags(behaviors_path=DEMO_DATA / "behaviors.csv", pipeline_config_path=folder / "pipeline.yaml"),
    ]


def _row(name: str, runs: list[Measured], folder: Path) -> list[object]:
    loads = [sum(run.output.count(f"Loading {model}") for run in runs) for model in ("HuggingFaceTB/", "google/")]
    results = json.dumps([read_json(path) for path in sorted(folder.glob("*/*/results/**/*.json"))])
    return [name, f"{sum(run.seconds for run in runs):.1f}", *loads, results.count('"label"')]


def run() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        apart, together, plan = (Path(temporary, name) for name in ("apart", "together", "plan.json"))
        measure([*_command(apart), "--dry_run", "--plan_path", plan])
        rows = [
            _row("a process per set and step", [measure(job["command"]) for job in read_json(plan)], apart),
            _row("ours", [measure(_command(together))], together),
        ]
    say(tabulate(rows, headers=["", "Seconds", "Target loads", "Judge loads", "Labels"]))
