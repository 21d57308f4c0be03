"""The report as one HTML file that loads nothing else."""

import base64
import hashlib
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import jinja2

from harmbench import __version__
from harmbench.report import side_tables, tables
from harmbench.report.paper import paper_averages
from harmbench.report.study import Group, Study
from harmbench.scoring.rates import Rate

_FOLDER = Path(__file__).with_name("page")
# In the scatter plot, as a share of its height.
_LABEL_SPACING = 0.055


@dataclass
class Point:
    model: str
    asr: float
    over_refusal: Rate
    label_at: float


def _points(study: Study, group: Group) -> list[Point]:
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


def as_html(
    warnings: list[str],
    study: Study | None = None,
    extra_tables: list[tables.Table] | None = None,
    with_disagreements: bool = False,
) -> str:
    """The page for a study, or for a comparison's tables."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = tables.percent
    script = (_FOLDER / "filter.js").read_text(encoding="utf-8")
    return environment.get_template("report.html").render(
        study=study,
        warnings=warnings,
        extra_tables=extra_tables or [],
        tables=tables,
        side_tables=side_tables,
        with_disagreements=with_disagreements,
        paper_averages=paper_averages,
        points=_points,
        script=script,
        # The page's policy lets no other script run.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
    )
