"""Runs a plan in this process, for a caller whose model cannot be passed to another process."""

from collections import defaultdict
from dataclasses import replace

from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit, merge_options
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


class InProcessExecutor(Executor):
    """Runs a plan that has one target model, and raises if a step fails.

    The target is loaded once for all its test cases, and so is the judge.
    """

    def prepare(self, plan: Plan) -> None:
        """Do nothing, because the steps receive the configs in memory."""

    def run(self, plan: Plan) -> None:
        configs = Configs(plan.grid.models, plan.grid.frozen_configs)
        batches: dict[StepOptions, list[Unit]] = defaultdict(list)
        for unit in plan.units:
            batches[unit.shared_options].append(unit)
        for options, batch in batches.items():
            # The shared options of step 1 select no chunk, so that one call covers all the behaviors.
            _run_step(options if isinstance(options, step_1.Options) else merge_options(batch), configs)
            self.results.statuses |= {unit.name: 0 for unit in batch}
