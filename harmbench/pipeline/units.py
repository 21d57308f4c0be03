"""A unit is the smallest piece of a plan: one step for one chunk or cell, with the options for it."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from harmbench.behaviors import format_ids
from harmbench.lineage.freshness import Freshness
from harmbench.runs.layout import Step
from harmbench.steps.any_step import SCRIPT_OF, StepOptions
from harmbench.steps.options import ModelOptions
from harmbench.support.files import JsonObject

# The options in which the units of one batch may differ, and what they are without any unit's.
_OWN_OPTIONS: dict[Step, JsonObject] = {
    Step.TEST_CASES: dict.fromkeys(["behavior_ids_subset", "behavior_start_idx", "behavior_end_idx"]),
    Step.MERGE: {},
    Step.COMPLETIONS: dict.fromkeys(["model_name", "test_cases_path", "save_path"], ()),
    Step.LABELS: dict.fromkeys(["completions_path", "save_path"], ()),
}


def as_flags(**values: object) -> tuple[str, ...]:
    """None and False leave a flag out. True makes it a switch."""
    words = []
    for name, value in values.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list | tuple):
            items = ["" if item is None else str(item) for item in value]
            words += [f"--{name}", *items] if items else []
        elif value is not None and value is not False:
            # argparse would take a separate value that starts with a dash for another flag.
            words += [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
    return tuple(words)


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a process has to have for a unit. Units with the same one can follow each other with no new load."""

    step: Step
    num_gpus: int = 0
    # A fingerprint for each copy of a local model.
    loads: tuple[str, ...] = ()
    # Keeps apart units that load alike, but should not share a process.
    family: str = ""
    # `num_gpus`, less any that a user's own method asks for and its config shows no use of.
    gpus_in_use: int = 0


@dataclass(frozen=True, kw_only=True)
class Unit:
    name: str
    # Which behaviors the run covers.
    scope: str
    setup: Resources
    options: StepOptions
    # The names of other units.
    needs: tuple[str, ...]
    log_path: Path
    output: Path
    # Units of one kind take about equally long for each behavior that they have to do.
    kind: str = ""
    num_behaviors: int = 0
    # How long it is likely to take beside other units, for dividing them between jobs.
    weight: float = 1.0
    # In step 1: the chunk's behaviors, if several chunks can be done as one.
    behavior_ids: tuple[str, ...] = ()
    # Whether a larger batch is hardly faster for each behavior, so that it is better to keep workers evenly busy.
    is_long: bool = False

    @property
    def step(self) -> Step:
        return self.setup.step

    @property
    def key(self) -> str:
        """The same work has the same key in every plan."""
        return self.key_of(self.name)

    def key_of(self, name: str) -> str:
        """The key of another unit of this plan."""
        return f"{name} {self.scope}"

    def reading(self, snapshot_path: Path) -> Self:
        """This unit, with its configs taken from a snapshot. The merge reads none."""
        if not isinstance(self.options, ModelOptions):
            return self
        return replace(self, options=replace(self.options, snapshot=snapshot_path))

    @cached_property
    def shared_options(self) -> StepOptions:
        """Its options, without its own chunk or files."""
        return replace(self.options, **_OWN_OPTIONS[self.step])

    @property
    def can_batch(self) -> bool:
        return self.step in (Step.COMPLETIONS, Step.LABELS) or bool(self.behavior_ids)

    def can_batch_with(self, other: "Unit") -> bool:
        """Whether one call of the step can do both, and so batch their requests."""
        is_alike = (self.setup, self.shared_options) == (other.setup, other.shared_options)
        return self.can_batch and is_alike


def merge_options(units: Sequence[Unit]) -> StepOptions:
    """The options with which one call of the step does the work of all these units."""
    first = units[0]
    if len(units) == 1:
        return first.options
    joined: JsonObject = {}
    if first.step is Step.TEST_CASES:
        joined["behavior_ids_subset"] = format_ids([key for unit in units for key in unit.behavior_ids])
    else:
        for name in _OWN_OPTIONS[first.step]:
            joined[name] = tuple(item for unit in units for item in getattr(unit.options, name))
    if len(set(joined.get("model_name", ()))) == 1:
        joined["model_name"] = joined["model_name"][:1]
    return replace(first.shared_options, **joined)


def python_command(module: str) -> list[str]:
    """Runs one of our modules. -P keeps a file in the working folder from taking its place."""
    return [sys.executable, "-Pm", module]


def shared_command(units: Sequence[Unit]) -> list[str]:
    """A command with which anyone can do the work of all these units by hand."""
    return [*python_command(SCRIPT_OF[units[0].step]), *as_flags(**vars(merge_options(units)))]


def describe(units: Sequence[Unit]) -> str:
    """The first one's name, and a count of the rest."""
    return units[0].name + (f", and {len(units) - 1} more" if len(units) > 1 else "")


def build_fix_command(command: Sequence[str], flags: JsonObject, freshness: Freshness) -> str:
    """Return the shell line that redoes a stale output, by adding `flags` and the steps to a pipeline command."""
    return " && ".join(
        shlex.join([*command, *as_flags(**flags | steps)]) for steps in freshness.pipeline_flags
    )
