"""Converts units to and from JSON, so that they can be saved in a job file or sent to a worker."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from harmbench.lineage import legacy
from harmbench.pipeline.units import Unit
from harmbench.runs.layout import Step
from harmbench.steps.any_step import OPTIONS_BY_STEP
from harmbench.support.files import JsonObject

_get_adapter: Callable[[object], TypeAdapter[Any]] = cache(TypeAdapter)


def dump_units(units: Sequence[Unit]) -> list[object]:
    """Convert units to JSON values, leaving out the fields that have their default value."""
    return _get_adapter(list[Unit]).dump_python(list(units), mode="json", exclude_defaults=True)


def load_unit(stored: JsonObject) -> Unit:
    """Rebuild a unit that `dump_units` stored, in this release or an earlier one."""
    step = Step(stored["setup"]["step"])
    options = _get_adapter(OPTIONS_BY_STEP[step]).validate_python(legacy.upgrade_unit(stored)["options"])
    if step == Step.COMPLETIONS:
        # The pipeline keeps answers that have no provenance, because its paths say which model gave them.
        # A job that an earlier release queued does not set this option.
        options = replace(options, incremental_update=True)
    return _get_adapter(Unit).validate_python(stored | {"options": options})


@dataclass(frozen=True)
class Batch:
    """Holds the units that a worker runs in one call of a step.

    A batch is sent as JSON text, because the Ray actor that passes it on cannot import this package.
    """

    units: list[Unit]
    # If true, the worker writes its output to the units' log files.
    logged: bool
    timings_path: Path

    def to_json(self) -> str:
        return json.dumps([dump_units(self.units), self.logged, str(self.timings_path)])

    @classmethod
    def from_json(cls, text: str) -> Self:
        units, logged, timings_path = json.loads(text)
        return cls(list(map(load_unit, units)), logged, Path(timings_path))
