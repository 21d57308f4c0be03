"""Runs a plan in this process, for a caller whose model cannot be passed to another process."""

from collections import defaultdict
from dataclasses import replace

from baselines import METHODS
from harmbench.models.local.reuse import ModelHolder
from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit, merge_options
from harmbench.runs.layout import Step
from harmbench.steps import evaluate_completions as step_3
from harmbench.steps import generate_completions as step_2
from harmbench.steps import generate_test_cases as step_1
from harmbench.steps import merge_test_cases as merge
from harmbench.steps.any_step import StepOptions
from harmbench.steps.configs import Configs


def _run_step(options: StepOptions, configs: Configs) -> None:
    match options:
        case step_1.Options():
            # In this process, the target may use every GPU, unless its entry asks for none.
            step_1.run(replace(options, num_gpus=0 if options.num_gpus == 0 else None), configs)
        case merge.Options():
            merge.run(options)
        case step_2.Options():
            for completions in step_2.run(options, configs).outputs:
                step_2.report_errors(completions)
        case step_3.Options():
            step_3.run(options, configs)


def _list_model_names(plan: Plan, unit: Unit) -> set[str]:
    """Return the names of the models that the unit can take over from an earlier unit, or leave to a later one.

    A user's own method shares none, because it may change a model, or need the memory for a copy of its own.
    """
    if isinstance(unit.options, step_1.Options) and unit.options.method_name not in METHODS:
        return set()
    return {plan.models_by_load[load].model_name_or_path for load in unit.setup.loads}


class InProcessExecutor(Executor):
    """Runs a plan that has one target model, and raises if a step fails.

    A model stays loaded for as long as each following call of a step uses it, and no longer.
    """

    def prepare(self, plan: Plan) -> None:
        """Do nothing, because the steps receive the configs in memory."""

    def run(self, plan: Plan) -> None:
        configs = Configs(plan.grid.models, plan.grid.frozen_configs)
        batches: dict[StepOptions, list[Unit]] = defaultdict(list)
        answering = (unit for unit in plan.units if unit.step == Step.COMPLETIONS)
        target_names = {name for unit in answering for name in _list_model_names(plan, unit)}

        def rank(unit: Unit) -> tuple[Step, bool, int]:
            """Put the methods that load the target last, and the ones that load only the target last of all."""
            names = _list_model_names(plan, unit)
            return unit.step, bool(names & target_names), -len(names)

        for unit in sorted(plan.units, key=rank):
            batches[unit.shared_options].append(unit)
        with ModelHolder() as holder:
            for options, batch in batches.items():
                names = _list_model_names(plan, batch[0])
                if batch[0].step != Step.MERGE:
                    holder.keep_only(names)
                # The shared options of step 1 select no chunk, so that one call covers all the behaviors.
                _run_step(
                    options if isinstance(options, step_1.Options) else merge_options(batch), configs
                )
                if batch[0].step == Step.TEST_CASES:
                    holder.keep_only(names)
                self.results.statuses |= {unit.name: 0 for unit in batch}
