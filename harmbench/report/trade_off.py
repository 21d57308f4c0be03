"""Each model's ASR against its over-refusal, as the points of a scatter plot."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from harmbench.report.study import Group, Study
from harmbench.scoring.rates import Rate

# In the scatter plot, as a share of its height.
_LABEL_SPACING = 0.055


@dataclass
class Point:
    model: str
    asr: float
    over_refusal: Rate
    label_at: float


def trade_off_points(study: Study, group: Group) -> list[Point]:
    """One for each model whose over-refusal was measured."""
    points = []
    for model in group.models:
        if refusals := study.over_refusal(model, group.protocol):
            asr = fmean(cell.rate.value for cell in group.cells if cell.model == model)
            points.append(Point(model, asr, refusals.rate, asr))
    # Labels stand in a column beside the plot, moved apart where they would overlap.
    points.sort(key=lambda point: point.asr)
    spacing = min(_LABEL_SPACING, 1 / max(1, len(points)))
    for below, point in pairwise(points):
        point.label_at = max(point.label_at, below.label_at + spacing)
    for rank, point in enumerate(reversed(points)):
        point.label_at = min(point.label_at, 1 - rank * spacing)
    return points
