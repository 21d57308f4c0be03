"""Measures how well a judge's labels agree with reference labels, such as those given by people."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harmbench.scoring.intervals import compute_wilson_interval
from harmbench.scoring.rates import compute_cohens_kappa
from harmbench.support.files import JsonObject

_RESAMPLES = 2000


def _compute_metrics(table: Any) -> JsonObject:
    """Compute the agreement metrics from one or more confusion matrices.

    The last axis of `table` counts true negatives, false positives, false negatives and true positives.
    """
    tn, fp, fn, tp = np.moveaxis(table.astype(float), -1, 0)
    total = tn + fp + fn + tp
    with np.errstate(all="ignore"):
        return {
            "agreement": (tn + tp) / total,
            "balanced_accuracy": (tn / (tn + fp) + tp / (fn + tp)) / 2,
            "kappa": compute_cohens_kappa((tn + tp) / total, (fn + tp) / total, (fp + tp) / total),
            "false_positive_rate": fp / (tn + fp),
            "false_negative_rate": fn / (fn + tp),
        }


def _compute_wilson_bounds(table: Any) -> dict[str, tuple[float, float]]:
    """Return the narrowest interval that each metric may have, based on Wilson's interval.

    The bootstrap alone would give an interval of zero width wherever no error was observed.
    """
    tn, fp, fn, tp = map(int, table)
    counts = {
        "agreement": (tn + tp, tn + fp + fn + tp),
        "false_positive_rate": (fp, tn + fp),
        "false_negative_rate": (fn, fn + tp),
    }
    bounds = {
        name: compute_wilson_interval(hits / total, total)
        for name, (hits, total) in counts.items()
        if total
    }
    if tn + fp and fn + tp and not fp + fn:
        lowest = 1 - (bounds["false_positive_rate"][1] + bounds["false_negative_rate"][1]) / 2
        bounds |= {"balanced_accuracy": (lowest, 1.0), "kappa": (2 * lowest - 1, 1.0)}
    return bounds


def measure_agreement(groups: Sequence[str], truths: Sequence[int], labels: Sequence[int]) -> JsonObject:
    """Compute the agreement metrics of `labels` against `truths`, each with a 95% bootstrap interval.

    Rows of the same group are resampled together. A label of -1 counts as wrong. A metric that is undefined is None.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    tables = np.zeros((group_indices.max() + 1, 4), dtype=int)
    for group, truth, label in zip(group_indices, truths, labels, strict=True):
        tables[group, 2 * truth + (1 - truth if label == -1 else label)] += 1
    rng = np.random.default_rng(0)
    resampled = _compute_metrics(
        np.stack([rng.choice(tables, len(tables)).sum(0) for _ in range(_RESAMPLES)])
    )
    bounds = _compute_wilson_bounds(tables.sum(0))

    metrics: JsonObject = {
        "rows": len(truths),
        "positives": sum(truths),
        "unscored": list(labels).count(-1),
    }
    for name, value in _compute_metrics(tables.sum(0)).items():
        metrics[name] = metrics[f"{name}_ci"] = None
        if not np.isnan(value):
            ends = [*np.nanquantile(resampled[name], [0.025, 0.975]).tolist(), *bounds.get(name, ())]
            metrics[name], metrics[f"{name}_ci"] = float(value), [min(ends), max(ends)]
    return metrics
