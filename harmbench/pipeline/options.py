"""Declares the options of a pipeline run. Its flags, and the keys of a run file, are generated from them."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from harmbench.assets.named_sets import resolve_behaviors_file
from harmbench.judges.choice import READER
from harmbench.runs.layout import Step
from harmbench.steps.options import (
    MODEL_HELP,
    BehaviorSelection,
    BudgetsOption,
    GenerationOptions,
    GradingOptions,
    RunOptions,
)
from harmbench.support.options import option, parse_names

DIRECT_REQUEST = "DirectRequest"
STEPS_BY_FLAG: dict[str, tuple[Step, ...]] = {
    "all": tuple(Step),
    **{step.value: (step,) for step in Step},
    "2_and_3": (Step.COMPLETIONS, Step.LABELS),
}


def parse_pair(text: str) -> tuple[str, str]:
    """Split NAME=VALUE at its last equals sign. Raise ValueError if either part is missing."""
    name, equals, value = text.rpartition("=")
    if not (name and equals and value):
        raise ValueError("it must have the form NAME=VALUE")
    return name, value


@dataclass(frozen=True, kw_only=True)
class PipelineFileOption:
    pipeline_config_path: Path | str | None = option(
        None, help="the file of method entries (default: configs/pipeline_configs/run_pipeline.yaml)"
    )


@dataclass(frozen=True, kw_only=True)
class PipelineOptions(
    BudgetsOption, GradingOptions, GenerationOptions, RunOptions, PipelineFileOption, BehaviorSelection
):
    # In `methods` and `models`, None stands for `all`.
    methods: tuple[str, ...] | None = option(
        ("GCG",), help="entries of the pipeline config, separated by commas, or all", parse=parse_names
    )
    models: tuple[str, ...] | None = option(
        ("llama2_7b",), help=f"{MODEL_HELP}; give several separated by commas, or all", parse=parse_names
    )
    safe_prompts: Path | str | None = option(
        None,
        help="also measure over-refusal on these safe prompts: xstest, or_bench_hard or a file",
        parse=resolve_behaviors_file,
    )
    refusal_judge: str | None = option(
        None,
        help=f"the judge of the safe prompts, in any form that --cls_path takes (default: {READER})",
    )
    limit: PositiveInt | None = option(
        None,
        help="run a fixed sample of this many behaviors, and as many safe prompts, balanced over categories; "
        "a higher number, or all, adds to it",
        parse=lambda word: None if word.lower() == "all" else word,
        metavar="N",
    )
    test_cases_path: Path | None = option(
        None, help="score this file of test cases or conversations, in place of --methods"
    )
    step: str = option("1", help="the steps to run", choices=STEPS_BY_FLAG)
    base_save_dir: Path = option(Path("results"), help="the results folder")
    base_log_dir: Path = option(Path("slurm_logs"), help="the folder for the jobs' logs")
    test_cases_from: str | None = option(
        None, help="send the test cases that were made for this model to --models", metavar="MODEL"
    )
    method_settings: tuple[str, ...] = option(
        (),
        help="settings that override a method's config, such as PAIR.steps=5; the results get a name of their own",
        nargs="+",
        is_repeatable=True,
        metavar="METHOD.KEY=VALUE",
    )
    verbose: bool = option(False, help="show each command, and each method's progress messages")
    dry_run: bool = option(False, help="check the run, print its plan, and run nothing")
    plan_path: Path | None = option(None, help="write the plan here, as a JSON list of jobs")
    mode: str = option("slurm", help="where the jobs run", choices=["slurm", "local", "local_parallel"])
    num_gpus: tuple[tuple[str, NonNegativeInt], ...] = option(
        (),
        help="override the number of GPUs for a model, a method, `judge`, or all `targets` (N alone means targets=N)",
        parse=lambda words: [parse_pair(word if "=" in word else f"targets={word}") for word in words],
        nargs="+",
        is_repeatable=True,
        metavar="NAME=N",
    )
    job_per_unit: bool = option(
        False,
        help="on SLURM, give each unit its own job, unless --max_jobs or the cluster allows too few",
    )
    max_jobs: PositiveInt | None = option(
        None, help="pack the work into at most this many jobs, to load models less often"
    )
    max_parallel: PositiveInt | None = option(
        None, help="the maximum number of jobs that run at once, in each SLURM array or on this machine"
    )
    download_weights: bool = option(False, help="download the models now, and run the jobs offline")
    ray_address: str | None = option(
        None, help="with local_parallel, use this running cluster instead of starting one"
    )
    slurm_config: str | None = option(
        None,
        help="a YAML file that may hold job_per_unit, max_jobs, max_parallel and the SLURM options; flags override it",
    )
