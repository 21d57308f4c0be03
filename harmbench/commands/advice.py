"""Turns the user's pipeline command into commands that redo or finish some of its cells."""

import argparse
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

from harmbench.commands import flags
from harmbench.lineage.freshness import Freshness
from harmbench.locations import build_script_command
from harmbench.overrides import format_overrides
from harmbench.pipeline.fixes import build_fix_command
from harmbench.pipeline.grid import Cell
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import format_flags
from harmbench.runs.layout import Step
from harmbench.support.files import JsonObject
from harmbench.support.secrets import mask, redact

# These options depend on which cells and steps a command is for, so each advised command sets them anew.
_SELECTION = (
    "methods",
    "models",
    "method_settings",
    "test_cases_from",
    "num_gpus",
    "step",
    "overwrite",
    "overwrite_stale",
    "dry_run",
    "plan_path",
)
# These options say how the work is run, as the SLURM flags do, and not what is measured.
_HOW_TO_RUN = (
    "backend",
    "base_log_dir",
    "job_per_unit",
    "max_jobs",
    "max_parallel",
    "download_weights",
    "ray_address",
)
_MAX_REASONS_SHOWN = 5


def _name_cells(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more cell(s)" if len(names) > 1 else "")


def _remove_flags(words: Sequence[str], *names: str) -> list[str]:
    """Return a command line without these options of the pipeline, and without --status."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    flags.add_options(parser, PipelineOptions, *names)
    parser.add_argument("--status", action="store_true")
    return parser.parse_known_args(words)[1]


def select_flags_to_record(words: Sequence[str]) -> list[str]:
    """Return the flags that say how the work is run, so that a report can repeat them in its advice.

    Shell lines and raw sbatch arguments that export a variable are left out, because they may hold a key.
    """
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--setup")
    others = [field.name for field in fields(PipelineOptions) if field.name not in _HOW_TO_RUN]
    kept = parser.parse_known_args(_remove_flags(words, *others))[1]
    return mask([word for word in kept if "--export" not in word])


class Advisor:
    """Builds commands for some cells of a plan. `words` are the flags of the command that made the plan."""

    def __init__(self, plan: Plan, words: Sequence[str]) -> None:
        self._plan = plan
        self._command = [*build_script_command("run_pipeline"), *_remove_flags(words, *_SELECTION)]

    def _select(self, cells: Sequence[Cell]) -> JsonObject:
        """Return the flags that select the methods and the models of these cells."""
        grid = self._plan.grid
        overrides = {cell.method_name: cell.overrides for cell in cells}
        models = dict.fromkeys(cell.model_name for cell in cells)
        names = {"targets", "judge", *overrides, *models}
        return {
            "methods": ",".join(overrides),
            "models": ",".join(map(grid.get_model_reference, models)),
            "method_settings": [
                f"{name}.{word}" for name in overrides for word in format_overrides(overrides[name])
            ],
            "test_cases_from": grid.options.test_cases_from,
            "num_gpus": [f"{name}={count}" for name, count in grid.options.num_gpus if name in names],
        }

    def build_finish_command(self, cell: Cell) -> str:
        """Return the command that does a cell's missing work."""
        return shlex.join([*self._command, *format_flags(**self._select([cell]), step="all")])

    def describe_stale(self, cells: Sequence[Cell], freshness_by_path: Mapping[Path, Freshness]) -> str:
        """Say why these cells are stale, and give one command that redoes their stale work and nothing else.

        The command also does the missing work of those cells.
        """
        names_by_reason = defaultdict(list)
        for cell in cells:
            names_by_reason[freshness_by_path[cell.results].reason].append(str(cell))
        lines = [
            f"Stale: {_name_cells(names)}, because {reason}."
            for reason, names in names_by_reason.items()
        ]
        if len(lines) > _MAX_REASONS_SHOWN:
            lines[_MAX_REASONS_SHOWN:] = ["There are more stale cells, which --status lists."]

        has_new_model = any(freshness_by_path[cell.results].step == Step.COMPLETIONS for cell in cells)
        if has_new_model and self._plan.grid.steps == (Step.LABELS,):
            lines.append(
                "If this folder is a baseline, add --as_baseline to keep its answers. Otherwise they are redone."
            )

        selection = self._select(cells)
        methods, models = {cell.method_name for cell in cells}, {cell.model_name for cell in cells}
        selected = [
            cell
            for cell in self._plan.cells
            if cell.method_name in methods and cell.model_name in models
        ]
        steps = [freshness_by_path[cell.results].step or Step.TEST_CASES for cell in cells]
        steps += [step for cell in selected for step in self._plan.list_planned_steps(cell)]
        command = build_fix_command(self._command, selection, min(steps), self._plan.grid.steps[-1])
        hint = "" if redact(command) == command else " (with your key in place of [redacted])"
        return "\n".join(lines) + f" To fix it{hint}:\n  {redact(command)}"
