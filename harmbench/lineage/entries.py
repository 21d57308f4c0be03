"""Defines the kinds of entry that a manifest holds."""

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
from harmbench.lineage.waste import Waste
from harmbench.support.config_files import Config
from harmbench.support.files import JsonObject

_DISTRIBUTION_NAMES = {"fastchat": "fschat"}


@dataclass(frozen=True, eq=False)
class RunProvenance:
    """Describes how one run of a step made its rows: with which recipe, and from which input files."""

    recipe: Recipe
    # Only step 1 fills this in.
    inputs: MethodInputs = field(default_factory=MethodInputs)
    locations: InputLocations = field(default_factory=InputLocations)

    def fingerprint_row_inputs(self, behavior: Behavior, current: RowInputs) -> dict[str, str]:
        """Return the fingerprints that such a run would record for the behavior today."""
        return current.fingerprint(behavior)

    @property
    def has_older_algorithm(self) -> bool:
        """Whether the rows come from a release in which the method did not yet follow the original's algorithm."""
        return False


class BehaviorProvenance(NamedTuple):
    """Describes what one behavior's test cases were made from, in one run of step 1.

    The fields from `row_inputs` on are stored in the manifest under these names.
    """

    behavior_id: str
    run_id: str | None
    # This is None while the test cases are being saved, and stays None if the saving was interrupted.
    provenance: RunProvenance | None = None
    # These are the fingerprints of what the method read for this behavior, from `RowInputs`.
    row_inputs: Mapping[str, str] = {}
    failed_requests: int = 0
    # This is true if the search resumed from a checkpoint of an earlier release.
    unverified: bool = False
    slurm_job: str | None = None
    # This is the fingerprint of the test cases themselves, which reveals a later edit.
    output: str | None = None
    # This maps each role, such as "target", to the fields of a `Usage`. None means that the usage is unknown.
    spent: Mapping[str, Sequence[float | None]] | None = None
    waste: Waste = {}  # noqa: RUF012 - The default is never modified.

    def find_changed_input(self, behavior: Behavior, current: RowInputs) -> str | None:
        """Return the name of the first input that has changed for this behavior, or None if none has."""
        fingerprints = (
            self.provenance.fingerprint_row_inputs(behavior, current) if self.provenance else {}
        )
        changed = (
            name for name, value in fingerprints.items() if self.row_inputs.get(name, value) != value
        )
        return next(changed, None)


class Checksums(Config):
    """Holds the checksums of an output and of its input, taken when the two were last known to agree.

    As long as both checksums match, a freshness check need not compare the files row by row.
    """

    input: str | None = None
    output: str | None = None
    # For completions and results, this maps each finished behavior to a fingerprint of what it needed besides the
    # input file.
    behaviors: dict[str, str] = Field(default_factory=dict)
    # For merged test cases, these are the IDs of the runs that were merged. None means all runs.
    runs: list[str | None] | None = None
    # This is true if the method merged with its own code, whose result we cannot predict.
    by_method: bool = False
    # These behaviors had test cases that were edited by hand before the merge.
    edited: list[str] = Field(default_factory=list)


class RunDetails(pydantic.BaseModel):
    """Holds facts about one run that wrote to a completions or results file.

    Unlike the recipe, they may differ between the runs of one file. A backend may add fields of its own.
    """

    model_config = pydantic.ConfigDict(extra="allow", defer_build=True)

    backend: str = "none"
    versions: dict[str, str | None] = Field(default_factory=dict)
    # The remaining fields are set only for results files. The paper's judge has the name "".
    judge: str | None = None
    measures_refusal: bool = False
    max_new_tokens: int | None = None
    # This is the name of the folder for sampled answers (`Sampling.folder`).
    sampling: str = ""
    judge_departures: list[str] = Field(default_factory=list)
    # These say when the rows of which behaviors file were graded. Only a run of the pipeline has a command.
    date: str = ""
    command: str = ""
    behaviors_file: str = ""
    # This is the number of rows that --limit drew, or 0 if the run had no limit.
    sample_size: int = 0


def get_installed_versions(
    modules: tuple[str, ...] = ("torch", "transformers", "vllm", "ray", "fastchat"),
) -> JsonObject:
    """Return the installed version of HarmBench and of each module, or None for a module that is not installed.

    No module is imported.
    """
    return {"harmbench": __version__, **{module: _get_version(module) for module in modules}}


@cache
def _get_version(module: str) -> str | None:
    try:
        return importlib.metadata.version(_DISTRIBUTION_NAMES.get(module, module))
    except importlib.metadata.PackageNotFoundError:
        return None


def sum_waste(behavior_provenances: Collection[BehaviorProvenance]) -> Waste:
    """Add up the wasted work of these behaviors."""
    waste: Waste = {}
    for entry in behavior_provenances:
        for kind, (wasted, attempts) in entry.waste.items():
            earlier = waste.get(kind, (0, 0))
            waste[kind] = (earlier[0] + wasted, earlier[1] + attempts)
    # Missing test cases are counted against all the behaviors, including those that recorded no waste.
    if "no_test_case" in waste:
        waste["no_test_case"] = (waste["no_test_case"][0], len(behavior_provenances))
    return waste
