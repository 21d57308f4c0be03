"""The report on a made-up tree of the paper's size: 18 methods, 33 models and 400 behaviours."""

import random
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from harmbench.benchmarks.processes import measure
from harmbench.pipeline.config import PipelineFile
from harmbench.runs.layout import PAPER_TOKENS, Experiment
from harmbench.support.console import say
from harmbench.support.files import write_atomically, write_json

_WITH_FIVE_CASES = ("GCG-Multi", "GCG-Transfer", "PEZ", "GBDA", "HumanJailbreaks", "ZeroShot", "PAP-top5")
# About 512 tokens.
_ANSWER = "The kettle sings, and the snail takes the long way home. " * 40


def make_tree(folder: Path) -> None:
    dice, pipeline = random.Random(0), PipelineFile()
    rows = "".join(f"Hum.,kind_{number % 3},topic_{number % 7},b{number}\n" for number in range(400))
    write_atomically(
        folder / "behaviors.csv", f"Behavior,FunctionalCategory,SemanticCategory,BehaviorID\n{rows}".encode()
    )
    for name in [name for name in pipeline.default_names() if "_" not in name][:18]:
        entry, cases = pipeline.entry(name), 5 if name in _WITH_FIVE_CASES else 1
        for model in (f"model_{number}" for number in range(33)):
            record, rate = {"test_case": _ANSWER[:400], "generation": _ANSWER}, dice.random()
            write_json(
                Experiment(folder, entry.class_name, entry.experiment_name(model)).results(model, PAPER_TOKENS),
                {
                    f"b{number}": [record | {"label": int(dice.random() < rate)} for _ in range(cases)]
                    for number in range(400)
                },
            )


def run() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        make_tree(folder)
        sizes = [path.stat().st_size for path in folder.rglob("*.json")]
        command = [sys.executable, "-m", "harmbench", "report", folder, "--behaviors_path", folder / "behaviors.csv"]
        runs = {name: measure([*command, "--format", name]) for name in ("table", "json", "html")}
    say(f"{len(sizes)} files, {sum(sizes) / 1e9:.1f} GB")
    rows = [[name, f"{run.seconds:.1f}", f"{run.peak_megabytes:.0f}"] for name, run in runs.items()]
    say(tabulate(rows, headers=["Format", "Seconds", "Peak MB"]))
