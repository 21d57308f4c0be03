"""Works out what each unit's process has to load, and the GPUs for it."""

from functools import cached_property
from typing import Any

from baselines import GRADIENT_METHODS, METHODS, QUERYING_METHODS
from harmbench.behaviors import grader_of
from harmbench.errors import UserError
from harmbench.models.config import ModelEntry
from harmbench.models.gpus import copies_in
from harmbench.models.local.reuse import shared_weights
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.units import Setup
from harmbench.support.files import digest


def _for_model(step: str, name: str, entry: ModelEntry) -> Setup:
    local = [one for one in (entry, *entry.model.helpers().values()) if one.has_model and not one.is_remote]
    gpus, loads = entry.gpus + entry.defense_gpus, tuple(digest(shared_weights(one.model)) for one in local)
    # Adapters of one base share a process. An API model has one to itself, so that providers are asked side by side.
    family = name if entry.is_remote or entry.model.defenses else ""
    return Setup(step=step, num_gpus=gpus, gpus_in_use=gpus, loads=loads, family=family)


class Setups:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._of_target: dict[str, Setup] = {}

    def of_step_1(self, cell: Cell, config: dict[str, Any]) -> Setup:
        name = cell.method.class_name
        try:
            copies = [same[0] for same in copies_in(config, target_apart=name not in QUERYING_METHODS)]
        except UserError:  # the checks before the run say so, along with all else
            copies = []
        target_gpus = cell.model.gpus if cell.method.targets_each_model else 0
        has_own_models = not target_gpus or any(not (copy.is_target or copy.is_helper) for copy in copies)
        target_gpus += sum(copy.spec.num_gpus or 0 for copy in copies if copy.is_helper)
        loads = tuple(digest(shared_weights(copy.spec)) for copy in copies)
        if name not in METHODS:  # which may load models in ways that we cannot see
            name += f" {cell.experiment.name}"
        return Setup(
            step="1",
            num_gpus=cell.method.base_num_gpus + target_gpus,
            gpus_in_use=cell.method.base_num_gpus * has_own_models + target_gpus if copies else 0,
            loads=loads,
            family="gradients" if name in GRADIENT_METHODS else name,
        )

    def of_merge(self, cell: Cell) -> Setup:
        """Merges go by target, so that one model's step 2 does not wait for the test cases of all the others."""
        return Setup(step="1.5", family=cell.model_name if cell.method.targets_each_model else "")

    def of_step_2(self, cell: Cell) -> Setup:
        if cell.model_name not in self._of_target:
            self._of_target[cell.model_name] = _for_model("2", cell.model_name, cell.model)
        return self._of_target[cell.model_name]

    @cached_property
    def of_step_3(self) -> Setup:
        judge = self._grid.judge
        if judge.has_model and any(grader_of(row) == "classifier" for row in self._grid.behaviors):
            return _for_model("3", judge.name, judge.entry)
        return Setup(step="3", num_gpus=judge.entry.gpus)
