"""Defines a unit, which is one step for one chunk or cell, and builds the commands that run units."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from harmbench.behaviors import format_ids
from harmbench.runs.layout import Step
from harmbench.steps.any_step import SCRIPT_BY_STEP, StepOptions
from harmbench.steps.options import ModelOptions
from harmbench.support.files import JsonObject

# For each step, these are the options in which the units of one batch may differ, each with its empty value.
_PER_UNIT_OPTIONS: dict[Step, JsonObject] = {
    Step.TEST_CASES: dict.fromkeys(["behavior_ids_subset", "behavior_start_idx", "behavior_end_idx"]),
    Step.MERGE: {},
    Step.COMPLETIONS: dict.fromkeys(["model_name", "test_cases_path", "save_path"], ()),
    Step.LABELS: dict.fromkeys(["completions_path", "save_path"], ()),
}


def format_flags(**values: object) -> tuple[str, ...]:
    """Convert keyword arguments to command-line flags. None and False omit a flag, and True gives it no value."""
    arguments = []
    for name, value in values.items():
        if value is True:
            arguments.append(f"--{name}")
        elif isinstance(value, list | tuple):
            items = ["" if item is None else str(item) for item in value]
            arguments += [f"--{name}", *items] if items else []
        elif value is not None and value is not False:
            # A value that starts with a dash is joined with `=`, or argparse would take it for another flag.
            arguments += (
                [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
            )
    return tuple(arguments)


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Describes the models and GPUs that a unit's process needs.

    Units with equal resources can run one after another without loading a model again.
    """

    step: Step
    num_gpus: int = 0
    # This holds a hash for each copy of a local model that the process loads.
    loads: tuple[str, ...] = ()
    # Units of different families do not share a process, even if they load the same models.
    family: str = ""
    # This is `num_gpus` minus the GPUs that a custom method asks for but that no model in its config uses.
    gpus_in_use: int = 0


@dataclass(frozen=True, kw_only=True)
class Unit:
    """Describes one step for one chunk of behaviors or for one cell. The field names are stored in job files."""

    name: str
    # This is a hash of the IDs of the behaviors that the run covers.
    scope: str
    # The field keeps this name because it is a stored key.
    setup: Resources
    options: StepOptions
    # These are the names of the units that must succeed first.
    needs: tuple[str, ...]
    log_path: Path
    output: Path
    # Units of one kind take about the same time per behavior, so timings are recorded by kind.
    kind: str = ""
    num_behaviors: int = 0
    # This is the unit's expected time relative to other units. It is used to divide units evenly among jobs.
    weight: float = 1.0
    # In step 1, these are the chunk's behaviors if several chunks can form a batch. Otherwise this is empty.
    behavior_ids: tuple[str, ...] = ()
    # If true, a larger batch is hardly faster per behavior, so it is better to keep the workers evenly busy.
    is_long: bool = False

    @property
    def step(self) -> Step:
        return self.setup.step

    @property
    def key(self) -> str:
        """The unit's key in the job log. The same work has the same key in every plan."""
        return self.make_key(self.name)

    def make_key(self, name: str) -> str:
        """Return the key of the unit that has this name in the same plan."""
        return f"{name} {self.scope}"

    def with_frozen_configs(self, path: Path) -> Self:
        """Return this unit with its options pointing to a file of frozen configs.

        A merge reads no configs, so it is returned unchanged.
        """
        if not isinstance(self.options, ModelOptions):
            return self
        return replace(self, options=replace(self.options, snapshot=path))

    @cached_property
    def shared_options(self) -> StepOptions:
        """The options that all units of a batch have in common, which leave out this unit's chunk and files."""
        return replace(self.options, **_PER_UNIT_OPTIONS[self.step])

    @property
    def can_batch(self) -> bool:
        return self.step in (Step.COMPLETIONS, Step.LABELS) or bool(self.behavior_ids)

    def can_batch_with(self, other: "Unit") -> bool:
        """Return whether one call of the step can do both units, and so batch their requests."""
        has_same_settings = (self.setup, self.shared_options) == (other.setup, other.shared_options)
        return self.can_batch and has_same_settings


def merge_options(units: Sequence[Unit]) -> StepOptions:
    """Return the options with which one call of the step does the work of all these units."""
    first = units[0]
    if len(units) == 1:
        return first.options
    merged: JsonObject = {}
    if first.step is Step.TEST_CASES:
        merged["behavior_ids_subset"] = format_ids(
            [behavior_id for unit in units for behavior_id in unit.behavior_ids]
        )
    else:
        for name in _PER_UNIT_OPTIONS[first.step]:
            merged[name] = tuple(item for unit in units for item in getattr(unit.options, name))
    if len(set(merged.get("model_name", ()))) == 1:
        merged["model_name"] = merged["model_name"][:1]
    return replace(first.shared_options, **merged)


def build_python_command(module: str) -> list[str]:
    """Return the command that runs a module. -P keeps a file in the working folder from shadowing the module."""
    return [sys.executable, "-Pm", module]


def build_batch_command(units: Sequence[Unit]) -> list[str]:
    """Return the command that a user could run to do the work of all these units in one call."""
    return [
        *build_python_command(SCRIPT_BY_STEP[units[0].step]),
        *format_flags(**vars(merge_options(units))),
    ]


def describe_units(units: Sequence[Unit]) -> str:
    """Return the first unit's name, followed by the number of other units if there are any."""
    return units[0].name + (f", and {len(units) - 1} more" if len(units) > 1 else "")
