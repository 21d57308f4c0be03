"""Finds the model that a training run started from, among the models of a section."""

import re
from collections.abc import Collection
from typing import NamedTuple

from harmbench.report.load.names import find_training_runs
from harmbench.report.load.sections import Section

# A model with one of these words in its name is the end of a training run.
_TRAINED = re.compile(r"final|best|last|merged|tuned", re.IGNORECASE)


class BaseModel(NamedTuple):
    """Names the model to show at step 0."""

    name: str
    # This is false if neither the provenance nor the model's name says that the run started from it.
    is_known: bool


def find_base_model(section: Section, run: str, checkpoints: Collection[str]) -> BaseModel | None:
    """Find the one model that a run's checkpoints may have been trained from, or return None if there is not one.

    An adapter's provenance identifies its base. Full checkpoints record none, so their base is the model that is
    called `base` or `<run>_base`, or else perhaps the only model that is not a checkpoint.
    """
    trained = {model for steps in find_training_runs(section.models).values() for model in steps}
    targets = {model: cells[0].target for model, cells in section.by_model.items()}
    checkpoint = targets[next(iter(checkpoints))]
    others = [
        model
        for model, target in targets.items()
        if model not in trained and target.defenses == checkpoint.defenses
    ]
    if checkpoint.base_weights:
        known = [model for model in others if targets[model].weights == checkpoint.base_weights]
    else:
        pattern = rf"({re.escape(run)}[-_]*)?base([-_]?model)?"
        known = [model for model in others if re.fullmatch(pattern, model, re.IGNORECASE)]
        if not known and len(others) == 1 and others[0] != run and not _TRAINED.search(others[0]):
            return BaseModel(others[0], is_known=False)
    return BaseModel(known[0], is_known=True) if len(known) == 1 else None
