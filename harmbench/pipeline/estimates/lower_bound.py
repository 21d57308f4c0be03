"""The GPU-hours that a plan's arithmetic takes at a card's published peak, for work that has not been timed."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from baselines.arithmetic import ANSWER, PROMPT, work_of
from harmbench.errors import UserError
from harmbench.models.blocks import ModelBlock
from harmbench.models.config import ModelEntry
from harmbench.models.sources import CONFIG, base_and_adapter, local_file
from harmbench.pipeline.estimates.api_calls import per_behavior
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.units import Unit
from harmbench.support.files import read_json

CARD = "an A100 80GB"
# From its data sheet: dense, in half precision.
FLOPS_PER_SECOND, BYTES_PER_SECOND = 312e12, 2039e9


def weights_of(entry: ModelEntry) -> float:
    """About how many a token meets: by the model's config if that is on this machine, else by its name, else 0."""
    if not entry.has_weights:
        return 0
    base, _ = base_and_adapter(entry.model)
    config = read_json(path) if (path := local_file(base, CONFIG)) else {}
    config = config.get("text_config") or config
    if (width := config.get("hidden_size")) and (layers := config.get("num_hidden_layers")):
        return 12 * width**2 * layers
    sizes = re.findall(r"(\d+(?:\.\d+)?)b(?![a-z])", base.model_name_or_path.lower())
    return 1e9 * min(map(float, sizes), default=0)


def hours_for(entry: ModelEntry, tokens: float) -> float:
    return 2 * weights_of(entry) * tokens / FLOPS_PER_SECOND / 3600


def _hours_of(grid: Grid, cell: Cell, output: Path, behaviors: int) -> float:
    config, runs = grid.method_config(cell), len(cell.method.runs)
    if output == cell.experiment.test_cases_dir:
        work = work_of(cell.method.class_name, config, max(1, behaviors // runs))
        return runs * sum(hours_for(ModelBlock((), block).entry, tokens) for block, tokens in work)
    answers = behaviors * runs * per_behavior(grid, cell)[1] * grid.options.samples
    answer = min(ANSWER, grid.options.max_new_tokens)
    if output == cell.completions:
        return hours_for(cell.model, answers * (PROMPT + answer))
    return hours_for(grid.judge.entry, answers * answer)


def least_gpu_hours(grid: Grid, cells: Iterable[Cell], units: Iterable[Unit]) -> float:
    """A model whose size is unknown adds nothing, and nor does a method of a user's own."""
    behaviors: Counter[Path] = Counter()
    for unit in units:
        behaviors[unit.output] += unit.num_behaviors if unit.setup.num_gpus else 0
    hours = 0.0
    for cell in cells:
        for output in (cell.experiment.test_cases_dir, cell.completions, cell.results):
            # Popped, because targets that share an experiment share its units.
            if count := behaviors.pop(output, 0):
                # The step itself names a bad setting.
                with suppress(UserError, TypeError, ArithmeticError):
                    hours += _hours_of(grid, cell, output, count)
    return hours
