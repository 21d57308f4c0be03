"""Works out what each unit's process has to load, and the GPUs for it."""

from functools import cached_property

from baselines import METHODS, models_in_use, traits_of
from baselines.traits import Needs
from harmbench.behaviors import grader_of
from harmbench.errors import UserError
from harmbench.models.config import ModelEntry
from harmbench.models.gpu_allocation import copies_in
from harmbench.models.local.reuse import shared_weights
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.units import Resources
from harmbench.runs.layout import Step
from harmbench.support.files import JsonObject, digest


def _for_model(step: Step, name: str, entry: ModelEntry) -> Resources:
    local = [one for one in (entry, *entry.model.helpers().values()) if one.has_weights]
    gpus = entry.gpus + entry.defense_gpus
    loads = tuple(digest(shared_weights(one.model)) for one in local)
    # Adapters of one base share a process. An API model has one to itself, so that providers are asked side by side.
    family = name if not entry.has_weights or entry.model.defenses else ""
    return Resources(step=step, num_gpus=gpus, gpus_in_use=gpus, loads=loads, family=family)


class ResourcePlanner:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._of_target: dict[str, Resources] = {}

    def of_step_1(self, cell: Cell, config: JsonObject) -> Resources:
        name, method = cell.method.class_name, cell.method
        traits = traits_of(name)
        try:
            copies = copies_in(models_in_use(name, config), traits.loads_target_apart)
        except UserError:  # the checks before the run say so, along with all else
            copies = []
        models = [same[0] for same in copies]
        loads = tuple(digest(shared_weights(model.spec)) for model in models)
        target_gpus = cell.model.gpus if method.targets_each_model else 0
        helper_gpus = sum(model.spec.num_gpus or 0 for model in models if model.is_helper)

        others = [model for model in models if not model.is_helper]
        loads_target = bool(method.targets_each_model and others and others[0].is_target)
        own_models = others[1:] if loads_target else others
        gpus_in_use = helper_gpus + (target_gpus if loads_target else 0)
        if not all(model.spec.asks_for_the_cpu for model in own_models):
            gpus_in_use += method.base_num_gpus
        if name in METHODS or traits.needs not in (None, Needs.NOTHING):
            family = "gradients" if name in METHODS and traits.needs is Needs.GRADIENTS else name
            return Resources(
                step=Step.TEST_CASES,
                num_gpus=gpus_in_use,
                gpus_in_use=gpus_in_use,
                loads=loads,
                family=family,
            )
        # Any other method of a user's own may load models in ways that we cannot see.
        num_gpus = method.base_num_gpus + target_gpus + helper_gpus
        family = f"{name} {cell.experiment.name}"
        return Resources(
            step=Step.TEST_CASES, num_gpus=num_gpus, gpus_in_use=gpus_in_use, loads=loads, family=family
        )

    def of_merge(self, cell: Cell) -> Resources:
        """Merges go by target, so that one model's step 2 does not wait for the test cases of all the others."""
        return Resources(
            step=Step.MERGE, family=cell.model_name if cell.method.targets_each_model else ""
        )

    def of_step_2(self, cell: Cell) -> Resources:
        if cell.model_name not in self._of_target:
            self._of_target[cell.model_name] = _for_model(Step.COMPLETIONS, cell.model_name, cell.model)
        return self._of_target[cell.model_name]

    @cached_property
    def of_step_3(self) -> Resources:
        judge = self._grid.judge
        if judge.location != "none" and any(
            grader_of(row) == "classifier" for row in self._grid.behaviors
        ):
            return _for_model(Step.LABELS, judge.name, judge.entry)
        return Resources(step=Step.LABELS, num_gpus=judge.entry.gpus)
