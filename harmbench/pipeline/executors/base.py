"""The interface that every way of running a plan implements."""

import os

from harmbench.lineage.input_locations import portable
from harmbench.pipeline.executors.job_log import JobLog
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.packing import pack_for_one_machine
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.weights import download_weights


class Executor:
    """Runs the units of a plan. `execute` calls `prepare` and then `run`."""

    # As --mode names it, or "remote" for a Ray cluster on other machines.
    mode = "local"
    # Whether the units get their API keys from this process, so that a missing key can be noticed here.
    has_our_keys = True

    def __init__(self, options: PipelineOptions) -> None:
        self.options = options
        self.results = UnitResults(JobLog(options.base_save_dir), logged=options.mode != "local")

    def pack(self, plan: Plan) -> list[Job]:
        """Return the jobs that the plan would make, for a dry run and for --plan_path."""
        return pack_for_one_machine(plan.units, self.options.max_jobs)

    def prepare(self, plan: Plan) -> None:
        """Download the models if that was asked for, and save the configs for the units to read."""
        if self.options.download_weights:
            download_weights(plan)
            os.environ["HF_HUB_OFFLINE"] = "1"
        given = {
            "pipeline_config_path": plan.grid.pipeline.path,
            "slurm_config": self.options.slurm_config,
        }
        paths = {name: portable(path) for name, path in given.items() if path}
        plan.grid.snapshot.pipeline.update(paths, mode=self.options.mode)
        path = plan.grid.snapshot.save(self.options.base_save_dir / "snapshots")
        plan.units = [unit.reading(path) for unit in plan.units]

    def run(self, plan: Plan) -> None:
        """Run every unit whose inputs were made, and record how each ended in `results`."""
        raise NotImplementedError
