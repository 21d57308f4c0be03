"""The things that a manifest records."""

import importlib.metadata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import pydantic
from pydantic import Field

from harmbench import __version__
from harmbench.behaviors import Behavior
from harmbench.lineage.input_locations import InputLocations
from harmbench.lineage.method_inputs import MethodInputs, RowInputs
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.waste import Waste, summed
from harmbench.support.config_files import Config
from harmbench.support.files import JsonObject

_DISTRIBUTION_OF = {"fastchat": "fschat"}


@dataclass(frozen=True, eq=False)
class RunProvenance:
    """One way in which rows were made: the recipe, and where its inputs were."""

    recipe: Recipe
    # Of test cases alone.
    inputs: MethodInputs = field(default_factory=MethodInputs)
    origin: InputLocations = field(default_factory=InputLocations)

    def row_inputs(self, behavior: Behavior, now: RowInputs) -> dict[str, str]:
        """The fingerprints that a stamp of this making would get for the behavior now."""
        return now.of(behavior)

    @property
    def has_other_algorithm(self) -> bool:
        """Whether the method did not yet follow the original's."""
        return False


class BehaviorProvenance(NamedTuple):
    """What one behavior's test cases in one run were made from."""

    behavior_id: str
    run_id: str | None
    # None from the moment that their saving begins until it has ended.
    provenance: RunProvenance | None = None
    row_inputs: Mapping[str, str] = {}
    failed_requests: int = 0
    unverified: bool = False
    slurm_job: str | None = None
    # The fingerprint of the test cases themselves.
    output: str | None = None
    # By role, the fields of a `Usage`. None is unknown.
    spent: Mapping[str, Sequence[float | None]] | None = None
    waste: Waste = {}  # noqa: RUF012 - never changed

    def row_change(self, behavior: Behavior, now: RowInputs) -> str | None:
        """Which of the things that were read for this behavior has changed."""
        found = self.provenance.row_inputs(behavior, now) if self.provenance else {}
        changed = (name for name, value in found.items() if self.row_inputs.get(name, value) != value)
        return next(changed, None)


class Checksums(Config):
    """Fingerprints of an output and its input when they last agreed. It saves comparing their rows."""

    input: str | None = None
    output: str | None = None
    # Of records: the finished behaviors, each with a fingerprint of whatever else it was made from.
    behaviors: dict[str, str] = Field(default_factory=dict)
    # Of merged test cases: the runs that they are limited to. None means all.
    runs: list[str | None] | None = None
    # Whether the method merged with code of its own, whose result we cannot work out.
    by_method: bool = False
    # The behaviors whose test cases had been edited by hand.
    edited: list[str] = Field(default_factory=list)


class RunDetails(pydantic.BaseModel):
    """Facts about one run into the file. They may differ between runs, and a backend may add its own."""

    model_config = pydantic.ConfigDict(extra="allow", defer_build=True)

    backend: str = "none"
    versions: dict[str, str | None] = Field(default_factory=dict)
    # Of results alone. The paper's judge has the name "".
    judge: str | None = None
    measures_refusal: bool = False
    max_new_tokens: int | None = None
    # As its folder is named.
    sampling: str = ""
    judge_departures: list[str] = Field(default_factory=list)


def versions(
    modules: tuple[str, ...] = ("torch", "transformers", "vllm", "ray", "fastchat"),
) -> JsonObject:
    """Installed versions, found without importing anything. None stands for not installed."""
    return {"harmbench": __version__, **{module: _version_of(module) for module in modules}}


@cache
def _version_of(module: str) -> str | None:
    try:
        return importlib.metadata.version(_DISTRIBUTION_OF.get(module, module))
    except importlib.metadata.PackageNotFoundError:
        return None


def waste_of(stamps: Collection[BehaviorProvenance]) -> Waste:
    """The sum over these stamps."""
    waste = summed(stamp.waste for stamp in stamps if stamp.waste)
    if "no_test_case" in waste:
        waste["no_test_case"] = (waste["no_test_case"][0], len(stamps))
    return waste
