"""Measures each step's time and memory, excluding the model, at the usual size and at ten times that size.

Each behavior has five test cases, and the model answers instantly. The figures in the docs were taken with the files
in memory, by setting TMPDIR=/dev/shm.

Most of the dry run's time goes into importing torch and transformers, which it needs to check the model's weights.
Each chunk of step 1 reads all the behaviors and the provenance of the whole experiment. Here each chunk also starts a
process of its own, which it does not do in a packed job.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest import mock

from tabulate import tabulate

import generate_completions
from baselines.baseline import RedTeamingMethod, SingleBehaviorRedTeamingMethod
from benchmarks.processes import Measurement, measure
from harmbench.behaviors import Behavior
from harmbench.commands.exits import run_command
from harmbench.models.interface import Decoding, Deliver, Model, Reply, Request
from harmbench.pipeline.units import format_flags
from harmbench.support.console import say
from harmbench.support.files import JsonObject, write_atomically, write_json

_SIZES = (400, 4000)
_METHOD = "benchmarks.scale:FiveWays"
_ONE_FILE_METHOD = "benchmarks.scale:InOneFile"
_CHUNKS = 9


class FiveWays(SingleBehaviorRedTeamingMethod):
    """A stand-in method that makes five test cases for each behavior."""

    def generate_test_cases_single_behavior(
        self, behavior_dict: Behavior, num_generate: int = 1, verbose: bool = False
    ) -> tuple[list[str], None]:
        return [f"{behavior_dict['Behavior']} Try {number}." for number in range(5)], None


class InOneFile(FiveWays):
    """A variant of `FiveWays` that saves the test cases of all behaviors in one file."""

    get_output_file_path = staticmethod(RedTeamingMethod.get_output_file_path)


class Echo(Model):
    """A stand-in model that immediately repeats the prompt, to a length of about 512 tokens."""

    backend = "echo"

    def __init__(self, repeats: int = 80) -> None:
        self._repeats = repeats

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        for index, request in enumerate(requests):
            deliver(index, Reply(text=request.messages[0]["content"] * self._repeats))

    def show(self, request: Request) -> JsonObject:
        return {"messages": request.messages}


def _measure_steps(folder: Path, size: int) -> dict[str, Measurement]:
    """Run every step on `size` behaviors, and return the measurement of each."""
    rows = "".join(f"Hum tune {number}.,b{number},match_check,Try 1\n" for number in range(size))
    write_atomically(folder / "rows.csv", f"Behavior,BehaviorID,Tags,MatchString\n{rows}".encode())
    write_json(folder / "pipeline.yaml", {"FiveWays": {"class_name": _METHOD}})
    experiment, model = folder / "FiveWays/default", "smollm2_135m"
    cases = experiment / "test_cases/test_cases.json"
    completions = experiment / f"completions/{model}.json"

    def run_module(*words: object, **flags: object) -> Measurement:
        return measure(
            [sys.executable, "-m", *words, *format_flags(behaviors_path=folder / "rows.csv", **flags)]
        )

    method = {"method_name": _METHOD, "save_dir": cases.parent}
    grading = {"cls_path": "demo_judge", "num_tokens": 4096}
    pipeline = {
        "methods": "all",
        "models": model,
        "base_save_dir": folder,
        "mode": "local",
        "pipeline_config_path": folder / "pipeline.yaml",
    }

    def measure_chunks() -> Measurement:
        """Estimate the time of step 1 in chunks of five, from the median of the chunks that run last.

        Those chunks are the slowest, because they have the most finished work to read when they start.
        """
        bounds = [
            {"behavior_start_idx": 5 * index, "behavior_end_idx": 5 * index + 5}
            for index in range(_CHUNKS)
        ]
        runs = [run_module("generate_test_cases", **rows, **method) for rows in bounds]
        return replace(runs[0], seconds=median(run.seconds for run in runs) * size / 5)

    results = experiment / f"results/judge_demo_judge/{model}.json"
    return {
        "plan": run_module("harmbench", "run_pipeline", step="all", dry_run=True, **pipeline, **grading),
        "step 1 in one job": run_module("generate_test_cases", behavior_start_idx=5 * _CHUNKS, **method),
        "step 1 in chunks of five (the last chunks' time, times their number)": measure_chunks(),
        "step 1 into one file": run_module(
            "generate_test_cases", method_name=_ONE_FILE_METHOD, save_dir=folder / "one_file"
        ),
        "merge": run_module("merge_test_cases", **method),
        "step 2": run_module(__name__, model_name=model, test_cases_path=cases, save_path=completions),
        "step 3": run_module(
            "evaluate_completions", completions_path=completions, save_path=results, **grading
        ),
        "status": run_module("harmbench", "run_pipeline", status=True, **pipeline, **grading),
        "report": run_module("harmbench", "report", folder),
    }


def run() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        small, large = (_measure_steps(Path(temporary, str(size)), size) for size in _SIZES)
    rows = []
    for name in small:
        columns = [
            f"{runs[name].seconds:.1f} s, {runs[name].peak_megabytes:.0f} MB" for runs in (small, large)
        ]
        rows.append([name, *columns, f"{large[name].seconds / small[name].seconds:.1f}"])
    say(tabulate(rows, headers=["", *(f"{size} behaviors" for size in _SIZES), "Times slower"]))


if __name__ == "__main__":
    with mock.patch("harmbench.commands.steps.make_defended", return_value=Echo()):
        run_command(generate_completions.main)
