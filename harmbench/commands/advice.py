"""Turns the user's pipeline command into commands that redo or finish some of its cells."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from harmbench.lineage.freshness import Freshness
from harmbench.locations import build_script_command
from harmbench.overrides import format_overrides
from harmbench.pipeline.fixes import build_fix_command
from harmbench.pipeline.grid import Cell
from harmbench.pipeline.options import STEPS_BY_FLAG
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.run_record import Invocation
from harmbench.pipeline.settings import ONE_TIME, format_settings, omit, omit_defaults
from harmbench.pipeline.units import format_flags
from harmbench.runs.layout import Step
from harmbench.support.files import JsonObject
from harmbench.support.secrets import redact

# These options depend on which cells and steps a command is for, so each advised command sets them anew.
_SELECTION = ("methods", "models", "method_settings", "test_cases_from", "num_gpus", "step")


def name_cells(names: Sequence[str]) -> str:
    """Return the first name, followed by the number of other cells if there are any."""
    return names[0] + (f" and {len(names) - 1} more cell(s)" if len(names) > 1 else "")


def _show_command(introduction: str, command: str) -> str:
    """Return a sentence that ends with a command, from which any key has been removed."""
    hint = "" if redact(command) == command else " (with your key in place of [redacted])"
    return f"{introduction}{hint}:\n  {redact(command)}"


class Advisor:
    """Builds commands for some cells of a plan. `settings` are those of the run that made the plan."""

    def __init__(self, plan: Plan, settings: JsonObject, invocation: Invocation) -> None:
        self._plan = plan
        self._settings = settings
        self.invocation = invocation
        shared_settings = omit_defaults(omit(settings, (*_SELECTION, *ONE_TIME)))
        self._command = [*build_script_command("run_pipeline"), *format_settings(shared_settings)]
        self._change_folder = (
            "" if invocation.folder.samefile(".") else f"cd {shlex.quote(str(Path.cwd()))} && "
        )

    def _select(self, cells: Sequence[Cell]) -> JsonObject:
        """Return the flags that select the methods and the models of these cells.

        Safe prompts are sent beside whichever methods a command has, so their cells select one of the run's methods.
        """
        grid = self._plan.grid
        attacks = [cell for cell in cells if cell.grid is grid] or self._plan.cells[:1]
        overrides = (
            {}
            if grid.options.test_cases_path
            else {cell.method_name: cell.overrides for cell in attacks}
        )
        models = dict.fromkeys(cell.model_name for cell in cells)
        names = {"targets", "judge", *overrides, *models}
        return {
            "methods": ",".join(overrides) or None,
            "models": ",".join(map(grid.get_model_reference, models)),
            "method_settings": [
                f"{name}.{word}" for name in overrides for word in format_overrides(overrides[name])
            ],
            "test_cases_from": grid.options.test_cases_from,
            "num_gpus": [f"{name}={count}" for name, count in grid.options.num_gpus if name in names],
        }

    def describe_unfinished(self, cells: Sequence[Cell]) -> list[str]:
        """Return the commands that do the missing work of these cells, each with an introduction."""
        if self.invocation.command and cells:
            # A run of steps 2 and 3 still makes the test cases of its safe prompts.
            own_steps = STEPS_BY_FLAG[self._settings["step"]]
            limited = [cell for cell in cells if cell.grid is self._plan.grid or len(own_steps) == 1]
            planned = {step for cell in limited for step in self._plan.list_planned_steps(cell)}
            steps = (
                "" if planned.issubset(own_steps) or self._settings.get("as_baseline") else " --step all"
            )
            return [_show_command("To finish", self.invocation.command + steps)]
        commands = {
            shlex.join([*self._command, *format_flags(**self._select([cell]), step="all")]): cell
            for cell in reversed(cells)
        }
        return [
            _show_command(f"To finish {cell}", command) for command, cell in reversed(commands.items())
        ]

    def describe_stale(
        self,
        cells: Sequence[Cell],
        freshness_by_path: Mapping[Path, Freshness],
        max_reasons: int | None = 5,
    ) -> str:
        """Say why these cells are stale, and give one command that redoes their stale work and nothing else.

        The command also does the missing work of those cells.
        """
        names_by_reason = defaultdict(list)
        for cell in cells:
            names_by_reason[freshness_by_path[cell.results].reason].append(str(cell))
        lines = [
            f"Stale: {name_cells(names)}, because {reason}." for reason, names in names_by_reason.items()
        ]
        if max_reasons and len(lines) > max_reasons:
            lines[max_reasons:] = ["There are more stale cells, which --status lists."]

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
        own_steps = STEPS_BY_FLAG[self._settings["step"]]
        can_redo = min(steps) >= own_steps[0] and not (
            selection["test_cases_from"] and min(steps) < Step.COMPLETIONS
        )
        if self.invocation.command and can_redo:
            command = f"{self.invocation.command} --overwrite_stale"
        else:
            last_step = self._plan.grid.steps[-1]
            command = self._change_folder + build_fix_command(
                self._command, selection, min(steps), last_step
            )
        return "\n".join(lines) + _show_command(" To fix it", command)
