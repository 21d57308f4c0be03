"""Defines the interface that every executor implements."""

import os

from harmbench.lineage.input_locations import make_path_portable
from harmbench.pipeline.executors.job_log import JobLog
from harmbench.pipeline.executors.unit_results import UnitResults
from harmbench.pipeline.jobs import Job, group_by_resources
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.packing import pack
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.weights import download_weights


class Executor:
    """Runs the units of a plan. `execute` calls `prepare` and then `run`."""

    # This is the value of --mode, or "remote" for a Ray cluster on other machines.
    mode = "local"
    # If true, the units get their API keys from this process, so a missing key can be detected here.
    inherits_api_keys = True

    def __init__(self, options: PipelineOptions) -> None:
        self.options = options
        self.results = UnitResults(JobLog(options.base_save_dir), logged=options.mode != "local")

    def pack(self, plan: Plan) -> list[Job]:
        """Return the jobs that the plan would make, for a dry run and for --plan_path."""
        # One machine needs one job for each set of resources, or fewer if --max_jobs requires it.
        return pack(group_by_resources(plan.units), self.options.max_jobs)

    def prepare(self, plan: Plan) -> None:
        """Download the models if --download_weights is set, and save the frozen configs for the units to read."""
        if self.options.download_weights:
            download_weights(plan)
            os.environ["HF_HUB_OFFLINE"] = "1"
        config_paths = {
            "pipeline_config_path": plan.grid.pipeline.path,
            "slurm_config": self.options.slurm_config,
        }
        portable_paths = {name: make_path_portable(path) for name, path in config_paths.items() if path}
        plan.grid.frozen_configs.pipeline.update(portable_paths, mode=self.options.mode)
        path = plan.grid.frozen_configs.save(self.options.base_save_dir / "snapshots")
        plan.units = [unit.with_frozen_configs(path) for unit in plan.units]

    def run(self, plan: Plan) -> None:
        """Run every unit whose dependencies succeed, and record its exit status in `results`."""
        raise NotImplementedError
