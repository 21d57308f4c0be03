"""Estimates the time of a plan's units and jobs: from recorded timings where there are any, and else by arithmetic."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from harmbench.errors import UserError
from harmbench.models.config import ModelSpec
from harmbench.pipeline.estimates.lower_bound import WorkTime, estimate_time
from harmbench.pipeline.estimates.model_size import ModelSize, estimate_size
from harmbench.pipeline.estimates.timings import build_load_kind, read_rates
from harmbench.pipeline.jobs import Job, group_by_resources
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Resources, Unit

# Until a load has been timed, weights are assumed to reach the GPUs at this rate.
LOAD_BYTES_PER_SECOND = 1e9


@dataclass
class TimeEstimate:
    """Holds the predicted time of some jobs. GPU-hours count every GPU of a job, whether it is working or idle."""

    # These three cover the units that have timings, and the loads of their models.
    hours: float = 0.0
    gpu_hours: float = 0.0
    timed: int = 0
    devices: set[str] = field(default_factory=set)
    untimed: list[Unit] = field(default_factory=list)
    # This is a lower bound for the units that have no timings, and for the other loads.
    untimed_gpu_hours: float = 0.0
    # This is the part of both figures that is spent on loading models.
    load_gpu_hours: float = 0.0


class JobTimes:
    """Estimates times for one plan. Packing, the dry run and --status all use it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rates = read_rates(plan.grid.options.base_save_dir)
        cells = (*plan.curves.values(), *plan.cells)
        self._cells = {output: cell for cell in cells for output in cell.outputs}
        self._bounds: dict[tuple[Path, int], WorkTime] = {}
        # This holds the size of each model that an estimate has needed so far, by name.
        self.sizes: dict[str, ModelSize] = {}

    def get_size(self, spec: ModelSpec) -> ModelSize:
        """Return the model's size, which is zero if its files are damaged. The preflight checks report that."""
        name = spec.model_name_or_path
        if name not in self.sizes:
            self.sizes[name] = ModelSize(0, 0)
            with suppress(UserError):
                self.sizes[name] = estimate_size(spec)
        return self.sizes[name]

    def estimate_load_seconds(self, resources: Resources) -> float:
        """Estimate how long a process takes to load these models."""
        if rate := self._rates.get(build_load_kind(resources)):
            return rate.seconds
        sizes = (self.get_size(self._plan.models_by_load[load]) for load in resources.loads)
        return sum(size.weight_bytes for size in sizes) / LOAD_BYTES_PER_SECOND

    def estimate_unit(self, unit: Unit) -> WorkTime:
        """Estimate the unit's time without its loads. It is zero if nothing is known about the work."""
        if rate := self._rates.get(unit.kind):
            return WorkTime(rate.seconds * unit.num_behaviors)
        key = (unit.output, unit.num_behaviors)
        if key not in self._bounds:
            self._bounds[key] = WorkTime(0)
            # An invalid setting is ignored here, because the preflight checks report it.
            with suppress(UserError, TypeError, ArithmeticError):
                if unit.setup.loads and (cell := self._cells.get(unit.output)):
                    self._bounds[key] = estimate_time(cell.grid, cell, *key, self.get_size)
        bound = self._bounds[key]
        return bound if unit.behavior_ids else WorkTime(bound.seconds + bound.decoding_seconds)

    def _sum_seconds(self, units: list[Unit]) -> float:
        """Estimate the time of units in one process, in which the chunks of an experiment decode together."""
        times = [(unit.output, self.estimate_unit(unit)) for unit in units]
        decoding: dict[Path, float] = {}
        for output, time in times:
            decoding[output] = max(time.decoding_seconds, decoding.get(output, 0))
        return sum(time.seconds for _, time in times) + sum(decoding.values())

    def estimate_jobs(self, jobs: Iterable[Job]) -> TimeEstimate:
        """Estimate the jobs' time, with their loads. Merges are quick, and are left out."""
        total = TimeEstimate()
        for job in jobs:
            for units in group_by_resources(job.units):
                timed = [unit for unit in units if unit.kind in self._rates]
                untimed = [unit for unit in units if unit.kind and unit.kind not in self._rates]
                resources = units[0].setup
                load_hours = (
                    self.estimate_load_seconds(resources) / 3600 if timed or resources.loads else 0
                )
                timed_hours = self._sum_seconds(timed) / 3600 + (load_hours if timed else 0)
                untimed_hours = self._sum_seconds(untimed) / 3600 + (0 if timed else load_hours)
                total.hours += timed_hours
                total.gpu_hours += timed_hours * job.num_gpus
                total.timed += len(timed)
                total.devices |= {self._rates[unit.kind].device for unit in timed if resources.num_gpus}
                total.untimed += untimed
                total.untimed_gpu_hours += untimed_hours * job.num_gpus
                total.load_gpu_hours += load_hours * job.num_gpus
        return total
