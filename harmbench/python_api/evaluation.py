"""Implements `harmbench.evaluate`, which runs all four steps on one model in this process."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from harmbench.assets.named_sets import resolve_behaviors_file
from harmbench.behaviors import read_behaviors
from harmbench.errors import UserError
from harmbench.lineage.record_file import set_aside_records
from harmbench.models.config import ModelsFile
from harmbench.models.functions import find_sampling_parameters
from harmbench.pipeline.executors.in_process import InProcessExecutor
from harmbench.pipeline.given_test_cases import GivenTestCases, add_test_cases
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.plan import make_plan
from harmbench.pipeline.published_sets import set_aside
from harmbench.pipeline.run import execute
from harmbench.python_api.methods import build_pipeline
from harmbench.python_api.results import Run, read_run
from harmbench.python_api.targets import GivenModel, preserve_random_state, register_target
from harmbench.report.load.options import ReportOptions
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.sampling import Sampling
from harmbench.steps.configs import Configs
from harmbench.support.console import warn
from harmbench.support.files import StrPath, digest, write_atomically

GivenBehaviors = StrPath | Iterable[str | Mapping[str, object]]

_DEFAULT_METHODS = ("DirectRequest",)
# These files hold a target's answers, and what a search has found.
_PAID_WORK = ("completions/**/*.json", "*.json.journal", "logs*.json", "checkpoints/*")


def evaluate(
    model: GivenModel,
    methods: Sequence[str] = _DEFAULT_METHODS,
    behaviors: GivenBehaviors = "val",
    judge: StrPath | None = None,
    max_new_tokens: int = 512,
    save_dir: StrPath | None = None,
    *,
    test_cases: GivenTestCases | None = None,
    name: str | None = None,
    model_settings: Mapping[str, Any] | None = None,
    method_settings: Mapping[str, Mapping[str, Any]] | None = None,
    backend: str = "auto",
    overwrite: bool = False,
    overwrite_stale: bool = False,
    temperature: float | None = None,
    top_p: float = 1.0,
    samples: int = 1,
    seed: int = 0,
    num_tokens: int | None = None,
) -> Run:
    """Attack a model, grade its answers, and return the scores. docs/reference/python.md has examples.

    model: anything that --models takes, a (model, tokenizer) pair, or a function from a list of conversations to a
        list of answers.
    methods: entries of the pipeline config, or `package.module:Class`.
    behaviors: a set's name, such as val or advbench; a file's path; or a list of strings or dictionaries.
    judge: the judge, in any form that --cls_path takes. None means the paper's classifier.
    save_dir: the folder for the same files that the scripts write. Finished work in it is reused. With None, files
        are kept only if the run fails after it has got some answers.
    test_cases: the path or the content of a test_cases.json, to use in place of `methods`.
    name: the model's name in the files and in the cells.
    model_settings: keys of a models.yaml `model` block, such as system_message.
    method_settings: for each method, settings that override its config, such as {"GCG": {"num_steps": 50}}.
    backend, overwrite, overwrite_stale, temperature, top_p, samples, seed: the same as the flags with those names.
    num_tokens: how many tokens of each answer are graded. None means 512, or `max_new_tokens` if that is more.
    """
    methods = [methods] if isinstance(methods, str) else list(methods or ())
    if test_cases is not None and (method_settings or methods not in ([], list(_DEFAULT_METHODS))):
        raise UserError("Give methods or test_cases, not both.")
    if test_cases is None and not methods:
        raise UserError("methods is empty. Name at least one method, or give test_cases.")
    for argument, count in (
        ("max_new_tokens", max_new_tokens),
        ("num_tokens", 1 if num_tokens is None else num_tokens),
    ):
        if not (isinstance(count, int) and count > 0):
            raise UserError(f"{argument} must be a whole number above 0, not {count!r}.")
    sampling = _adapt_sampling(
        Sampling(temperature=temperature, top_p=top_p, samples=samples, seed=seed), model
    )

    with ExitStack() as stack:
        stack.enter_context(preserve_random_state())
        folder = Path(save_dir or tempfile.mkdtemp(prefix="harmbench-")).absolute()
        run = None
        if not save_dir:
            stack.callback(
                lambda: _remove_unless_needed(folder, run, isinstance(model, str | os.PathLike))
            )
        behaviors_path = _resolve_behaviors_file(behaviors, folder)
        takes_images = any(row.get("ImageFileName") for row in read_behaviors(behaviors_path))
        models = ModelsFile()
        default_name, entry = stack.enter_context(register_target(model, models, takes_images))
        name = name or default_name
        entry = entry | {"model": entry["model"] | dict(model_settings or {})}
        if entry != models.entries.get(name):
            models = models.with_entries({name: entry})
        pipeline = build_pipeline(
            methods if test_cases is None else (),
            method_settings or {},
            with_demo_budgets=isinstance(behaviors, str) and behaviors == "demo",
        )
        options = PipelineOptions(
            methods=tuple(methods),
            models=(name,),
            mode="local",
            step="all" if test_cases is None else "2_and_3",
            base_save_dir=folder,
            behaviors_path=behaviors_path,
            max_new_tokens=max_new_tokens,
            num_tokens=num_tokens or max(PAPER_TOKENS, max_new_tokens),
            cls_path=str(judge) if judge else None,
            backend=backend,
            overwrite=overwrite,
            overwrite_stale=overwrite_stale,
            **vars(sampling),
        )
        if test_cases is not None:
            options = add_test_cases(test_cases, options, pipeline)
        grid = Grid(options, pipeline, Configs(models))
        if any(cell.model.location in ("memory", "function") for cell in grid.cells):
            _set_aside_earlier_work(grid)
        plan = make_plan(grid)
        for conflict in plan.conflicts.values():
            raise UserError(
                f"Some work is stale, because {conflict.reason}.",
                "To redo only such work, pass overwrite_stale=True.",
            )
        for reason, cells in plan.skipped.items():
            if left_out := [str(cell) for cell in cells if cell not in plan.cells]:
                raise UserError(f"Cannot run {' or '.join(left_out)}: {reason}")
        execute(plan, InProcessExecutor(options))
        run = read_run(
            ReportOptions(
                results_dir=folder,
                behaviors_path=behaviors_path,
                transcripts=True,
                files=[cell.results for cell in plan.cells],
            )
        )
        return run


def _remove_unless_needed(folder: Path, run: Run | None, can_resume: bool) -> None:
    """Delete a temporary folder, unless it holds paid work that gave no reliable rate.

    `run` is None after an error. A call can resume only if its model has a name, and so can be recognized again.
    """
    if (run and not run.unreliable) or not any(any(folder.rglob(pattern)) for pattern in _PAID_WORK):
        shutil.rmtree(folder)
    else:
        remedy = (
            "Pass it as save_dir to continue."
            if can_resume
            else "evaluate_completions.py can grade them."
        )
        warn(f"The test cases and answers so far are kept in {folder}. {remedy}")


def _resolve_behaviors_file(behaviors: GivenBehaviors, folder: Path) -> Path | str:
    """Return the path of the behaviors file.

    A list of behaviors is first saved as a file in `folder`, so that a report can check the results against it.
    """
    if isinstance(behaviors, str | os.PathLike):
        return resolve_behaviors_file(behaviors)
    if isinstance(behaviors, Mapping) or hasattr(behaviors, "columns"):
        raise UserError('behaviors takes a list of rows. For a DataFrame, give its .to_dict("records").')
    rows = [dict(row) if isinstance(row, Mapping) else row for row in behaviors]
    text = "".join(json.dumps(row, default=str) + "\n" for row in rows)
    path = folder / "behaviors" / f"list_{digest(text)[:8]}.jsonl"
    write_atomically(path, text.encode())
    return path


def _adapt_sampling(sampling: Sampling, model: GivenModel) -> Sampling:
    """Validate the sampling settings, and drop the temperature if the model is a function that does not take one.

    Otherwise the results would record a setting that the function never received.
    """
    sampling.check_sampling(needs_temperature=False)
    if not callable(model) or hasattr(model, "modules"):
        return sampling
    if sampling.temperature and "temperature" not in find_sampling_parameters(model):
        warn(
            "The function has no `temperature` parameter, so the results record that it chose its own decoding."
        )
        return replace(sampling, temperature=None, top_p=1.0)
    return sampling


def _set_aside_earlier_work(grid: Grid) -> None:
    """Move the files of an earlier call to backup names, because a model in memory cannot be compared with them.

    The earlier model had the same name, but may have been quite different. Test cases that all models share stay.
    """
    for cell in grid.cells:
        if cell.method.targets_each_model and cell.experiment.test_cases_dir.exists():
            set_aside(cell.experiment.test_cases_dir)
        for path in (cell.completions, cell.results):
            set_aside_records(path)
