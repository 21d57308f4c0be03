"""Computes a lower bound on the time of work that has not been timed, from a GPU's published peak speed.

It assumes that no search stops early. A user's own method, a defense and the wait for an API all count as zero.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from baselines import get_traits
from baselines.token_estimates import ANSWER, PROMPT, estimate_work
from harmbench.models.config import ModelSpec
from harmbench.pipeline.estimates.api_calls import count_per_behavior
from harmbench.pipeline.estimates.model_size import ModelSize
from harmbench.pipeline.grid import Cell, Grid

GPU = "an A100 80GB"
# These figures are from that GPU's data sheet. The FLOPS are for dense operations in half precision.
FLOPS_PER_SECOND, BYTES_PER_SECOND = 312e12, 2039e9

GetSize = Callable[[ModelSpec], ModelSize]


class WorkTime(NamedTuple):
    """Holds the seconds for which some work occupies its job, and so all of that job's GPUs."""

    # This part grows with the number of behaviors.
    seconds: float
    # Each new token takes a pass over the weights. The behaviors of a batch share those passes, which take this long.
    decoding_seconds: float = 0


def _estimate_model_time(size: ModelSize, gpus: int, tokens: float, decoding_passes: float) -> WorkTime:
    gpus = max(1, gpus)
    return WorkTime(
        2 * size.active_parameters * tokens / FLOPS_PER_SECOND / gpus,
        size.weight_bytes * decoding_passes / BYTES_PER_SECOND / gpus,
    )


def estimate_step_1_time(
    grid: Grid, cell: Cell, num_behaviors: int, get_size: GetSize, is_plain: bool = False
) -> WorkTime:
    """Estimate the time of one run of the cell's method on a batch of this many behaviors.

    A model that generates text uses all of its GPUs at once. One that computes losses is split by layer, and so uses
    one at a time. The models take turns, except in an ensemble. `is_plain` leaves out the reuse of earlier losses.
    """
    name, times = cell.method.class_name, []
    for work in estimate_work(name, grid.resolve_method_config(cell), num_behaviors, is_plain):
        gpus = cell.model.gpus if work.model.is_target else cell.method.base_num_gpus
        if work.model.is_target and get_traits(name).needs_weights:
            gpus = 1
        times.append(
            _estimate_model_time(get_size(work.model.spec), gpus, work.tokens, work.decoding_passes)
        )
    if get_traits(name).is_joint_search and cell.method.base_num_gpus >= len(times):
        return max(times, default=WorkTime(0))
    return WorkTime(sum(time.seconds for time in times), sum(time.decoding_seconds for time in times))


def estimate_time(
    grid: Grid, cell: Cell, output: Path, num_behaviors: int, get_size: GetSize
) -> WorkTime:
    """Estimate the time of the step that writes `output`, for this many behaviors of the cell.

    A user's own method and the requests to an API count as zero.
    """
    if output == cell.experiment.test_cases_dir:
        return estimate_step_1_time(grid, cell, num_behaviors, get_size)
    entry = cell.model if output == cell.completions else grid.judge.entry
    if not entry.has_weights:
        return WorkTime(0)
    num_cases = len(cell.method.runs) * count_per_behavior(grid, cell)[1]
    num_answers = num_behaviors * num_cases * grid.options.samples
    length = min(ANSWER, grid.options.max_new_tokens)
    tokens, passes = (PROMPT + length, length) if output == cell.completions else (length, 0)
    return _estimate_model_time(get_size(entry.model), entry.gpus, num_answers * tokens, passes)
