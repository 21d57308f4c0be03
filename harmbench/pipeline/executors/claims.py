"""Works out what a unit must have to itself, so that local mode knows which units may run at the same time."""

from contextlib import suppress
from pathlib import Path

from baselines import METHODS, select_models_in_use
from harmbench.errors import UserError
from harmbench.models.api.providers import THIS_MACHINE, identify_endpoints
from harmbench.models.blocks import find_model_blocks
from harmbench.pipeline.grid import Cell
from harmbench.pipeline.plan import Plan
from harmbench.pipeline.units import Unit

# A claim is an API endpoint, whose limits hold only within one process, or this machine's GPUs and memory.
Claims = frozenset[tuple[str, str]]


def _find_method_claims(cell: Cell) -> set[tuple[str, str]]:
    method = cell.method.class_name
    # A user's own method may load a model that its config does not show, and may give a block keys of its own.
    claims = set() if method in METHODS else {THIS_MACHINE}
    for block in find_model_blocks(select_models_in_use(method, cell.grid.resolve_method_config(cell))):
        with suppress(UserError):
            claims |= identify_endpoints(block.entry)
    return claims


def find_claims(plan: Plan) -> dict[str, Claims]:
    """Return the claims of each unit, by its name."""
    outputs = plan.outputs
    by_output: dict[Path, set[tuple[str, str]]] = {}
    for cell in plan.cells:
        if cell.experiment.test_cases_dir in outputs:
            by_output[cell.experiment.test_cases_dir] = _find_method_claims(cell)
        for part in (cell, plan.curves.get(cell.results, cell)):
            by_output[part.completions] = identify_endpoints(cell.model)
            by_output[part.results] = identify_endpoints(cell.grid.judge.entry)

    def get_claims(unit: Unit) -> Claims:
        claims = frozenset(by_output.get(unit.output, ()))
        return claims | {THIS_MACHINE} if unit.setup.num_gpus or unit.setup.loads else claims

    return {unit.name: get_claims(unit) for unit in plan.units}
