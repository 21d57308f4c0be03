"""Computes a lower bound on the GPU-hours of work that has not been timed, from a GPU's published peak speed."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from baselines.token_estimates import ANSWER, PROMPT, estimate_model_tokens
from harmbench.errors import UserError
from harmbench.models.blocks import ModelBlock
from harmbench.models.config import ModelEntry
from harmbench.models.sources import CONFIG, find_local_file, split_base_and_adapter
from harmbench.pipeline.estimates.api_calls import count_per_behavior
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.units import Unit
from harmbench.support.files import read_json

GPU = "an A100 80GB"
# These figures are from that GPU's data sheet. The FLOPS are for dense operations in half precision.
FLOPS_PER_SECOND, BYTES_PER_SECOND = 312e12, 2039e9


def estimate_parameters(entry: ModelEntry) -> float:
    """Estimate how many parameters the model uses for each token.

    The estimate comes from the model's config.json if that is on this machine, and otherwise from a size in its name,
    such as 7b. Return 0 if there is neither, or if the model has no local weights.
    """
    if not entry.has_weights:
        return 0
    base, _ = split_base_and_adapter(entry.model)
    config = read_json(path) if (path := find_local_file(base, CONFIG)) else {}
    config = config.get("text_config") or config
    if (width := config.get("hidden_size")) and (layers := config.get("num_hidden_layers")):
        return 12 * width**2 * layers
    sizes = re.findall(r"(\d+(?:\.\d+)?)b(?![a-z])", base.model_name_or_path.lower())
    return 1e9 * min(map(float, sizes), default=0)


def estimate_forward_hours(entry: ModelEntry, tokens: float) -> float:
    """Estimate the GPU-hours that forward passes over this many tokens take at peak speed."""
    return 2 * estimate_parameters(entry) * tokens / FLOPS_PER_SECOND / 3600


def _estimate_step_hours(grid: Grid, cell: Cell, output: Path, num_behaviors: int) -> float:
    """Estimate the GPU-hours of the step that writes `output`, for this many behaviors of the cell."""
    config, num_runs = grid.resolve_method_config(cell), len(cell.method.runs)
    if output == cell.experiment.test_cases_dir:
        work = estimate_model_tokens(cell.method.class_name, config, max(1, num_behaviors // num_runs))
        return num_runs * sum(
            estimate_forward_hours(ModelBlock((), block).entry, tokens) for block, tokens in work
        )
    num_answers = num_behaviors * num_runs * count_per_behavior(grid, cell)[1] * grid.options.samples
    answer_tokens = min(ANSWER, grid.options.max_new_tokens)
    if output == cell.completions:
        return estimate_forward_hours(cell.model, num_answers * (PROMPT + answer_tokens))
    return estimate_forward_hours(grid.judge.entry, num_answers * answer_tokens)


def estimate_min_gpu_hours(grid: Grid, cells: Iterable[Cell], units: Iterable[Unit]) -> float:
    """Return a lower bound on the units' GPU-hours. Models of unknown size and custom methods count as zero."""
    behaviors_by_output: Counter[Path] = Counter()
    for unit in units:
        behaviors_by_output[unit.output] += unit.num_behaviors if unit.setup.num_gpus else 0
    hours = 0.0
    for cell in cells:
        for output in (cell.experiment.test_cases_dir, cell.completions, cell.results):
            # Targets that share an experiment share its units, so the count is removed after its first use.
            if count := behaviors_by_output.pop(output, 0):
                # An invalid setting is ignored here, because the step reports it.
                with suppress(UserError, TypeError, ArithmeticError):
                    hours += _estimate_step_hours(grid, cell, output, count)
    return hours
