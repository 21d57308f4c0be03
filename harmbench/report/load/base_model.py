"""Finds the model that a training run started from, among the models of a section."""

import re
from collections.abc import Collection
from typing import NamedTuple

from harmbench.lineage.manifest import Manifest
from harmbench.lineage.recipe import Content
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.names import find_training_runs
from harmbench.report.load.sections import Section

# A model with one of these words in its name is the end of a training run.
_TRAINED = re.compile(r"final|best|last|merged|tuned", re.IGNORECASE)


class BaseModel(NamedTuple):
    """Names the model to show at step 0."""

    name: str
    # This is false if neither the provenance nor the model's name says that the run started from it.
    is_known: bool


def _read_weights(cell: ReportCell) -> tuple[Content, Content]:
    """Return the fingerprint of a model's weights, and None. For an adapter, return None and that of its base.

    Both are None if they were not recorded.
    """
    inputs = (
        Manifest.read_for_records(cell.path).locations.find_input_files(cell.path) if cell.path else []
    )
    provenance = Manifest.read_for_records(inputs[-1]).provenance if inputs else None
    contents = provenance.recipe.contents if provenance else {}
    if "model.adapter" in contents:
        return None, contents["model"]
    return (
        (None, contents["model's base"]) if "model's base" in contents else (contents.get("model"), None)
    )


def find_base_model(section: Section, run: str, checkpoints: Collection[str]) -> BaseModel | None:
    """Find the one model that a run's checkpoints may have been trained from, or return None if there is not one.

    An adapter's provenance identifies its base. Full checkpoints record none, so their base is the model that is
    called `base` or `<run>_base`, or else perhaps the only model that is not a checkpoint.
    """
    trained = {model for steps in find_training_runs(section.models).values() for model in steps}
    first_cells = {model: cells[0] for model, cells in section.by_model.items()}
    defenses = first_cells[next(iter(checkpoints))].target.defenses
    others = [
        model
        for model, cell in first_cells.items()
        if model not in trained and cell.target.defenses == defenses
    ]
    if base_weights := _read_weights(first_cells[next(iter(checkpoints))])[1]:
        known = [model for model in others if _read_weights(first_cells[model])[0] == base_weights]
    else:
        pattern = rf"({re.escape(run)}[-_]*)?base([-_]?model)?"
        known = [model for model in others if re.fullmatch(pattern, model, re.IGNORECASE)]
        if not known and len(others) == 1 and others[0] != run and not _TRAINED.search(others[0]):
            return BaseModel(others[0], is_known=False)
    return BaseModel(known[0], is_known=True) if len(known) == 1 else None
