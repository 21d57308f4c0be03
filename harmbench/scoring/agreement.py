"""How well a judge's labels agree with people's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harmbench.scoring.intervals import wilson
from harmbench.scoring.rates import cohens_kappa
from harmbench.support.files import JsonObject

_RESAMPLES = 2000


def _figures(table: Any) -> JsonObject:
    """The last axis of `table` counts true negatives, false positives, false negatives and true positives."""
    tn, fp, fn, tp = np.moveaxis(table.astype(float), -1, 0)
    total = tn + fp + fn + tp
    with np.errstate(all="ignore"):
        return {
            "agreement": (tn + tp) / total,
            "balanced_accuracy": (tn / (tn + fp) + tp / (fn + tp)) / 2,
            "kappa": cohens_kappa((tn + tp) / total, (fn + tp) / total, (fp + tp) / total),
            "false_positive_rate": fp / (tn + fp),
            "false_negative_rate": fn / (fn + tp),
        }


def _wilson_bounds(table: Any) -> dict[str, tuple[float, float]]:
    """Resampling finds no spread where no error was seen, so no interval may be narrower than these."""
    tn, fp, fn, tp = map(int, table)
    counts = {
        "agreement": (tn + tp, tn + fp + fn + tp),
        "false_positive_rate": (fp, tn + fp),
        "false_negative_rate": (fn, fn + tp),
    }
    bounds = {name: wilson(hits / total, total) for name, (hits, total) in counts.items() if total}
    if tn + fp and fn + tp and not fp + fn:
        lowest = 1 - (bounds["false_positive_rate"][1] + bounds["false_negative_rate"][1]) / 2
        bounds |= {"balanced_accuracy": (lowest, 1.0), "kappa": (2 * lowest - 1, 1.0)}
    return bounds


def agreement(groups: Sequence[str], truths: Sequence[int], labels: Sequence[int]) -> JsonObject:
    """Rows of one group are resampled together. A label of -1 counts as wrong. An undefined figure is None."""
    _, group_of_row = np.unique(groups, return_inverse=True)
    tables = np.zeros((group_of_row.max() + 1, 4), dtype=int)
    for group, truth, label in zip(group_of_row, truths, labels, strict=True):
        tables[group, 2 * truth + (1 - truth if label == -1 else label)] += 1
    random = np.random.default_rng(0)
    resampled = _figures(
        np.stack([random.choice(tables, len(tables)).sum(0) for _ in range(_RESAMPLES)])
    )
    bounds = _wilson_bounds(tables.sum(0))

    found: JsonObject = {
        "rows": len(truths),
        "positives": sum(truths),
        "unscored": list(labels).count(-1),
    }
    for name, value in _figures(tables.sum(0)).items():
        found[name] = found[f"{name}_ci"] = None
        if not np.isnan(value):
            ends = [*np.nanquantile(resampled[name], [0.025, 0.975]).tolist(), *bounds.get(name, ())]
            found[name], found[f"{name}_ci"] = float(value), [min(ends), max(ends)]
    return found
