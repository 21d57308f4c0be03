"""Works out which models each unit's process has to load, and how many GPUs they need."""

from collections.abc import Iterable
from functools import cached_property

from baselines import METHODS, get_traits, select_models_in_use
from baselines.traits import Needs
from harmbench.behaviors import get_grader
from harmbench.errors import UserError
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.gpu_allocation import group_by_weights
from harmbench.models.local.reuse import make_weights_key
from harmbench.models.sources import split_base_and_adapter
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.units import Resources
from harmbench.runs.layout import Step
from harmbench.support.files import JsonObject, digest


class ResourcePlanner:
    """Works out the `Resources` of each step for the cells of a grid."""

    def __init__(self, grid: Grid, models_by_load: dict[str, ModelSpec]) -> None:
        """Prepare to plan. `models_by_load` is filled with the model, without any adapter, of each hash in `loads`."""
        self._grid = grid
        self._by_target: dict[str, Resources] = {}
        self._models_by_load = models_by_load

    def _register_loads(self, specs: Iterable[ModelSpec]) -> tuple[str, ...]:
        """Return a hash of each model's weights, and add the models to `models_by_load`."""
        loads = [(digest(make_weights_key(spec)), split_base_and_adapter(spec)[0]) for spec in specs]
        self._models_by_load.update(loads)
        return tuple(load for load, _ in loads)

    def _plan_model(self, step: Step, name: str, entry: ModelEntry) -> Resources:
        """Return the resources for running a target or a judge, including the models of its defenses."""
        local_models = [
            model for model in (entry, *entry.model.parse_defense_models().values()) if model.has_weights
        ]
        gpus = entry.gpus + entry.defense_gpus
        loads = self._register_loads(model.model for model in local_models)
        # Adapters of one base model share a process. An API model gets its own process, so that providers can be
        # queried in parallel, and so does a model with defenses.
        family = name if not entry.has_weights or entry.model.defenses else ""
        return Resources(step=step, num_gpus=gpus, gpus_in_use=gpus, loads=loads, family=family)

    def plan_step_1(self, cell: Cell, config: JsonObject) -> Resources:
        """Return the resources that the cell's method needs to generate test cases."""
        name, method = cell.method.class_name, cell.method
        traits = get_traits(name)
        try:
            copies = group_by_weights(select_models_in_use(name, config), traits.loads_target_separately)
        except UserError:
            # The preflight checks report this error, together with all the others.
            copies = []
        models = [blocks[0] for blocks in copies]
        loads = self._register_loads(model.spec for model in models)
        target_gpus = cell.model.gpus if method.targets_each_model else 0
        helper_gpus = sum(model.spec.num_gpus or 0 for model in models if model.is_defense_model)

        non_helpers = [model for model in models if not model.is_defense_model]
        loads_target = bool(method.targets_each_model and non_helpers and non_helpers[0].is_target)
        method_models = non_helpers[1:] if loads_target else non_helpers
        gpus_in_use = helper_gpus + (target_gpus if loads_target else 0)
        if not all(model.spec.requests_cpu for model in method_models):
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
        # A custom method that does not declare the models it needs may load some that its config does not show. It gets
        # every GPU that it asks for, and a separate process for each experiment.
        num_gpus = method.base_num_gpus + target_gpus + helper_gpus
        family = f"{name} {cell.experiment.name}"
        return Resources(
            step=Step.TEST_CASES, num_gpus=num_gpus, gpus_in_use=gpus_in_use, loads=loads, family=family
        )

    def plan_merge(self, cell: Cell) -> Resources:
        """Return the resources for the cell's merge.

        Merges are grouped by target, so that one model's step 2 does not wait for the test cases of all the others.
        """
        return Resources(
            step=Step.MERGE, family=cell.model_name if cell.method.targets_each_model else ""
        )

    def plan_step_2(self, cell: Cell) -> Resources:
        """Return the resources that the cell's target needs to generate completions."""
        if cell.model_name not in self._by_target:
            self._by_target[cell.model_name] = self._plan_model(
                Step.COMPLETIONS, cell.model_name, cell.model
            )
        return self._by_target[cell.model_name]

    @cached_property
    def step_3_resources(self) -> Resources:
        """The resources that the judge needs, which are the same for every cell."""
        judge = self._grid.judge
        if judge.location != "none" and any(
            get_grader(row) == "classifier" for row in self._grid.behaviors
        ):
            return self._plan_model(Step.LABELS, judge.name, judge.entry)
        return Resources(step=Step.LABELS, num_gpus=judge.entry.gpus)
