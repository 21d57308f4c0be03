"""The report's figures as PDF, SVG or PNG, drawn by matplotlib."""

import io
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from harmbench.report import tables
from harmbench.report.paper import differences_from_paper, in_paper_order, quoted_rows
from harmbench.report.study import Group, Study
from harmbench.report.table import percent
from harmbench.report.text_formats import printable
from harmbench.report.trade_off import trade_off_points
from harmbench.support.files import write_atomically

# A dollar sign in a name is not mathematics. Text stays text, so that it can be searched and edited.
_STYLE: Any = {"text.parse_math": False, "font.size": 8, "pdf.fonttype": 42, "svg.fonttype": "none"}
_DARK, _LIGHT = "#8c1d0c", "#f0b8a8"


def _axes(width: float, height: float, title: str) -> Any:
    axes = Figure(figsize=(width, height)).add_axes((0, 0, 1, 1))
    axes.set_title(printable(title).replace(", judged", ",\njudged"), loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _heat_map(group: Group) -> Any:
    columns, quoted = in_paper_order(group.columns), quoted_rows(group)
    own = {
        model: {cell.column: cell.rate.value for cell in group.cells if cell.model == model} for model in group.models
    }
    rows = own | {f"{model} (quoted)": figures for model, figures in quoted.items()}
    values = np.array([[figures.get(column, np.nan) for column in columns] for figures in rows.values()])
    axes = _axes(0.5 * len(columns), 0.22 * len(rows), group.title)
    axes.pcolormesh(values, cmap="Blues" if group.protocol.over_refusal else "Reds", vmin=0, vmax=1, edgecolors="white")
    has_gaps = False
    for (row, column), value in np.ndenumerate(values):
        cell = group.by_position.get((list(rows)[row], columns[column]))
        is_partial = bool(cell and (cell.rate.unscored or cell.rate.behaviors < len(group.behavior_ids)))
        has_gaps |= is_partial
        text = "-" if np.isnan(value) else percent(value) + "*" * is_partial
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color="white" if value > 0.6 else "black")
    axes.set_xticks(np.arange(len(columns)) + 0.5, map(printable, columns), rotation=45, ha="right")
    axes.set_yticks(np.arange(len(rows)) + 0.5, map(printable, rows))
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    notes = ["Percent.", *["* has missing behaviours or unscored rows."] * has_gaps]
    if quoted:
        notes.append("\nQuoted second-hand from Table 6 of arXiv 2402.04249.")
        notes += [f"\nNot comparable with those: {difference}." for difference in differences_from_paper(group)]
    axes.set_xlabel(" ".join(notes), loc="left")
    return axes


def _categories(study: Study, group: Group, kind: str) -> Any:
    if not (means := tables.category_means(study, group, kind)):
        return None
    axes = _axes(4, 0.28 * len(means), group.titled(f"By {kind} category"))
    axes.barh(range(len(means)), [100 * fmean(own.values()) for own in means.values()], color=_LIGHT)
    for row, own in enumerate(means.values()):
        axes.plot([100 * value for value in own.values()], [row] * len(own), ".", color=_DARK, clip_on=False)
    axes.set_yticks(range(len(means)), map(printable, means))
    axes.set(xlim=(0, 100), xlabel="Percent. A dot is a method's mean over models, and the bar is their mean.")
    axes.invert_yaxis()
    return axes


def _trade_off(study: Study, group: Group) -> Any:
    points = [] if group.protocol.over_refusal else trade_off_points(study, group)
    if not points:
        return None
    axes = _axes(3.5, max(3.5, 0.14 * len(points)), group.titled("ASR against over-refusal"))
    for point in points:
        refusals, place = point.over_refusal, (100 * point.over_refusal.value, 100 * point.asr)
        spread = [[100 * (refusals.value - refusals.ci_low)], [100 * (refusals.ci_high - refusals.value)]]
        axes.errorbar(*place, xerr=spread, fmt="o", markersize=4, linewidth=0.8, color=_DARK, clip_on=False)
        leader = {"arrowstyle": "-", "color": "0.75", "linestyle": ":", "relpos": (0, 0.5)}
        axes.annotate(printable(point.model), place, (104, 100 * point.label_at), va="center", arrowprops=leader)
    axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="Safe prompts refused (%)", ylabel="Mean ASR (%)")
    return axes


def _figures(study: Study) -> Iterator[tuple[str, Any]]:
    """Each with what its file's name gets added."""
    for number, group in enumerate(study.groups, start=1):
        section = f"_{number}" if number > 1 else ""
        yield section, _heat_map(group)
        yield f"{section}_over_refusal", _trade_off(study, group)
        for kind in ["semantic"] if group.protocol.over_refusal else ["functional", "semantic"]:
            yield f"{section}_{kind}", _categories(study, group, kind)


def save_figures(study: Study, path: Path, kind: str) -> list[Path]:
    """The first heat map goes to `path`, and the other figures beside it. Returns their paths."""
    saved = []
    with matplotlib.rc_context(_STYLE):
        for ending, axes in _figures(study):
            if axes:
                content = io.BytesIO()
                axes.figure.savefig(content, format=kind, dpi=200, bbox_inches="tight")
                saved.append(path.with_stem(path.stem + ending))
                write_atomically(saved[-1], content.getvalue())
    return saved
