"""Units as JSON: in a job's file, and on their way to a worker."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from harmbench.lineage import legacy
from harmbench.pipeline.units import Unit
from harmbench.runs.layout import Step
from harmbench.steps.any_step import OPTIONS_OF
from harmbench.support.files import JsonObject

_adapter: Callable[[object], TypeAdapter[Any]] = cache(TypeAdapter)


def dump_units(units: Sequence[Unit]) -> list[object]:
    return _adapter(list[Unit]).dump_python(list(units), mode="json", exclude_defaults=True)


def load_unit(stored: JsonObject) -> Unit:
    step = Step(stored["setup"]["step"])
    options = _adapter(OPTIONS_OF[step]).validate_python(legacy.upgrade_unit(stored)["options"])
    return _adapter(Unit).validate_python(stored | {"options": options})


@dataclass(frozen=True)
class Batch:
    """A batch of units for a worker. It travels as text, since a Ray actor on the way has none of our code."""

    units: list[Unit]
    # Whether the output goes to the units' logs.
    logged: bool
    timings_path: Path

    def to_json(self) -> str:
        return json.dumps([dump_units(self.units), self.logged, str(self.timings_path)])

    @classmethod
    def from_json(cls, text: str) -> Self:
        units, logged, timings_path = json.loads(text)
        return cls(list(map(load_unit, units)), logged, Path(timings_path))
