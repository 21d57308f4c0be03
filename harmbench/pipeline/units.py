"""A unit is the smallest piece of a plan: one step for one chunk or cell, as a command that anyone can repeat."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from harmbench.behaviors import format_ids

MODULE_OF_STEP = {
    "1": "generate_test_cases",
    "1.5": "merge_test_cases",
    "2": "generate_completions",
    "3": "evaluate_completions",
}
_INPUT_FLAG_OF_STEP = {"2": "--test_cases_path", "3": "--completions_path"}


def as_flags(**values: object) -> tuple[str, ...]:
    """None and False leave a flag out. True makes it a switch."""
    words = []
    for name, value in values.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)] if value else []
        elif value is not None and value is not False:
            # argparse would take a separate value that starts with a dash for another flag.
            words += [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
    return tuple(words)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a process has to have for a unit. Units with the same one can follow each other with no new load."""

    step: str
    num_gpus: int = 0
    # A fingerprint for each copy of a local model.
    loads: tuple[str, ...] = ()
    # Keeps apart units that load alike, but should not share a process.
    family: str = ""
    # `num_gpus`, less any that were set aside for a method's own models where it has none.
    gpus_in_use: int = 0


@dataclass(frozen=True, kw_only=True)
class Unit:
    name: str
    # Which behaviours the run covers.
    scope: str
    setup: Setup
    arguments: tuple[str, ...]
    # The names of other units.
    needs: tuple[str, ...]
    log_path: Path
    output: Path
    # Units of one kind take about equally long for each behaviour that they have to do.
    kind: str = ""
    num_behaviors: int = 0
    # How long it is likely to take beside other units, for dividing them between jobs.
    weight: float = 1.0
    # In step 1: the flags that choose the chunk, and its behaviours if several chunks can be done as one.
    chunk: tuple[str, ...] = ()
    behavior_ids: tuple[str, ...] = ()
    # In steps 2 and 3: the file that is read, and in step 2 the target.
    input: Path | None = None
    model: str | None = None

    @property
    def step(self) -> str:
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
        if self.step == "1.5":
            return self
        return replace(self, arguments=self.arguments + as_flags(snapshot=snapshot_path))

    def can_batch_with(self, other: "Unit") -> bool:
        """Whether one command can do both, and so batch their requests."""
        return bool(self.input or self.behavior_ids) and (self.setup, self.arguments) == (other.setup, other.arguments)


def step_flags(units: Sequence[Unit]) -> list[str]:
    """The flags with which the step's script does the work of all these units."""
    first = units[0]
    models = [unit.model for unit in units]
    flags = [*as_flags(model_name=models if len(set(models)) > 1 else first.model), *first.arguments]
    if first.input:
        flags += [_INPUT_FLAG_OF_STEP[first.step], *(str(unit.input) for unit in units)]
        return [*flags, "--save_path", *(str(unit.output) for unit in units)]
    if len(units) > 1:
        return [*flags, *as_flags(behavior_ids_subset=format_ids([key for unit in units for key in unit.behavior_ids]))]
    return [*flags, *first.chunk]


def python_command(module: str) -> list[str]:
    """Runs one of our modules. -P keeps a file in the working folder from taking its place."""
    return [sys.executable, "-Pm", module]


def shared_command(jobs: Sequence[Unit]) -> list[str]:
    """One command that does the work of all these units."""
    return [*python_command(MODULE_OF_STEP[jobs[0].step]), *step_flags(jobs)]


def describe(units: Sequence[Unit]) -> str:
    """The first one's name, and a count of the rest."""
    return units[0].name + (f", and {len(units) - 1} more" if len(units) > 1 else "")
