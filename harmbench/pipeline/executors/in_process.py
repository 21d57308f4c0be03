"""Does a plan's work in this process, for a caller whose model cannot be handed to another."""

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


def _run(options: StepOptions, configs: Configs) -> None:
    match options:
        case step_1.Options():
            # Here the target may use every GPU, unless its entry asks for none.
            step_1.run(replace(options, num_gpus=0 if options.num_gpus == 0 else None), configs)
        case merge.Options():
            merge.run(options)
        case step_2.Options():
            for completions in step_2.run(options, configs).outputs:
                step_2.report_errors(completions)
        case step_3.Options():
            step_3.run(options, configs)


class InProcessExecutor(Executor):
    """Runs a plan of one model, which then loads once for all its test cases, as does the judge. A failure raises."""

    def prepare(self, plan: Plan) -> None:
        """Do nothing, because the steps are handed the configs in memory."""

    def run(self, plan: Plan) -> None:
        configs = Configs(plan.grid.models, plan.grid.snapshot)
        batches: dict[StepOptions, list[Unit]] = defaultdict(list)
        for unit in plan.units:
            batches[unit.shared_options].append(unit)
        for shared, batch in batches.items():
            # Step 1's shared options choose no chunk, and so all the behaviors.
            _run(shared if isinstance(shared, step_1.Options) else merge_options(batch), configs)
            self.results.statuses |= {unit.name: 0 for unit in batch}
