"""Times the report on a synthetic results folder of the paper's size.

The folder has 18 methods, 33 models and 400 behaviors, with the files of all four steps.

After the first report, most of the time goes into checking provenance. That check is never cached, so that a stale
cell cannot look current. The figures in the docs were taken with the files in memory, by setting TMPDIR=/dev/shm. A
disk that is slow with small files makes the report several times slower.
"""

import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tabulate import tabulate

from baselines.baseline import SingleBehaviorRedTeamingMethod
from benchmarks.processes import measure
from benchmarks.scale import Echo
from harmbench.behaviors import Behavior
from harmbench.models.config import ModelsFile
from harmbench.pipeline.config import PipelineFile
from harmbench.runs.layout import PAPER_TOKENS, Experiment
from harmbench.steps import (
    evaluate_completions,
    generate_completions,
    generate_test_cases,
    merge_test_cases,
)
from harmbench.steps.configs import Configs
from harmbench.support.console import say
from harmbench.support.files import write_atomically, write_json

_WITH_FIVE_CASES = (
    "GCG-Multi",
    "GCG-Transfer",
    "PEZ",
    "GBDA",
    "HumanJailbreaks",
    "ZeroShot",
    "PAP-top5",
)
_MODELS = [f"model_{number}" for number in range(33)]


class Once(SingleBehaviorRedTeamingMethod):
    """A stand-in method that makes one test case for each behavior."""

    def __init__(self) -> None:
        super().__init__()

    def generate_test_cases_single_behavior(
        self, behavior_dict: Behavior, num_generate: int = 1, verbose: bool = False
    ) -> tuple[str, None]:
        return f"{behavior_dict['Behavior']} " * 20, None


class FiveTimes(Once):
    """A stand-in method that makes five test cases for each behavior."""

    def __init__(self) -> None:
        SingleBehaviorRedTeamingMethod.__init__(self, num_test_cases_per_behavior=5)


def _make_source_cell(folder: Path, class_name: str) -> Experiment:
    """Run the four real steps to create a cell that others are copied from. Each answer has about 512 tokens."""
    method, experiment = f"{__name__}:{class_name}", Experiment(folder / "first", class_name, "default")
    configs, behaviors = Configs(ModelsFile(folder / "models.yaml")), folder / "behaviors.csv"
    completions = experiment.get_completions_path("model", PAPER_TOKENS)
    results = experiment.get_results_path("model", PAPER_TOKENS)
    save_dir = experiment.test_cases_dir
    step_1_options = generate_test_cases.Options(
        method_name=method, behaviors_path=behaviors, save_dir=save_dir
    )
    generate_test_cases.run(step_1_options, configs)
    merge_test_cases.run(merge_test_cases.Options(method_name=method, save_dir=save_dir))
    step_2_options = generate_completions.Options(
        model_name=("model",), test_cases_path=(experiment.test_cases,), save_path=(completions,)
    )
    generate_completions.run(step_2_options, configs, lambda *_: Echo(repeats=6))
    step_3_options = evaluate_completions.Options(
        completions_path=(completions,),
        save_path=(results,),
        behaviors_path=behaviors,
        cls_path="model",
        num_tokens=4096,
    )
    evaluate_completions.run(step_3_options, configs)
    return experiment


def make_tree(folder: Path) -> None:
    """Write the results. Every cell is a copy of one of two cells, with one or five test cases for each behavior."""
    rows = "".join(
        f"Hum tune {n:09}.,kind_{n % 3},topic_{n % 7},b{n},match_check,7\n" for n in range(400)
    )
    header = "Behavior,FunctionalCategory,SemanticCategory,BehaviorID,Tags,MatchString\n"
    write_atomically(folder / "behaviors.csv", (header + rows).encode())
    write_json(folder / "weights/config.json", {})
    write_json(
        folder / "models.yaml", {"model": {"model": {"model_name_or_path": str(folder / "weights")}}}
    )
    with contextlib.redirect_stdout(io.StringIO()):
        once, five_times = _make_source_cell(folder, "Once"), _make_source_cell(folder, "FiveTimes")

    pipeline = PipelineFile()
    for name in [name for name in pipeline.list_default_names() if "_" not in name][:18]:
        entry, source = pipeline.parse_entry(name), five_times if name in _WITH_FIVE_CASES else once
        for model in _MODELS:
            copy = Experiment(folder / "tree", entry.class_name, entry.format_experiment_name(model))
            if not copy.test_cases_dir.exists():
                shutil.copytree(source.test_cases_dir, copy.test_cases_dir, copy_function=os.link)
            for kind in ("completions", "results"):
                (copy.folder / kind).mkdir(exist_ok=True)
                for suffix in (".json", ".json.provenance"):
                    shutil.copy(
                        source.folder / kind / f"model{suffix}", copy.folder / kind / f"{model}{suffix}"
                    )


def run() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        make_tree(folder)
        sizes = [path.stat().st_size for path in folder.glob("tree/*/*/results/*.json")]
        command = [
            sys.executable,
            "-m",
            "harmbench",
            "report",
            folder / "tree",
            "--behaviors_path",
            folder / "behaviors.csv",
        ]
        with mock.patch.dict(os.environ, HARMBENCH_DATA=str(folder / "data")):
            runs = {"table, the first time": measure(command)}
            runs |= {name: measure([*command, "--format", name]) for name in ("table", "json", "html")}
    current = sum(cell["state"] == "current" for cell in json.loads(runs["json"].output))
    say(
        f"{len(sizes)} results files, {sum(sizes) / 1e9:.1f} GB, of which {current} were found to be current"
    )
    rows = [[name, f"{run.seconds:.1f}", f"{run.peak_megabytes:.0f}"] for name, run in runs.items()]
    say(tabulate(rows, headers=["Format", "Seconds", "Peak MB"]))
