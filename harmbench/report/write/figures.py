"""The report's figures as PDF, SVG or PNG, drawn by matplotlib."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from harmbench.report.load.names import training_runs
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.paper import (
    CREDITS,
    differences_from_paper,
    in_paper_order,
    quoted_rows,
    quoted_split,
)
from harmbench.report.topics.table import percent
from harmbench.report.write import tables
from harmbench.report.write.text import printable
from harmbench.scoring.rates import Rate
from harmbench.scoring.sampling import tries_up_to, typical_test_case
from harmbench.support.files import write_atomically

# A dollar sign in a name is not mathematics. Text stays text, so that it can be searched and edited.
_STYLE = {
    "svg.hashsalt": "harmbench",
    "text.parse_math": False,
    "font.size": 8,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
}
# As a share of a plot's height.
_LABEL_SPACING = 0.055
# These stand out on white and on the page's dark theme.
_DARK, _LIGHT, _BLUE = "#c8452b", "#f0b8a8", "#3b82d6"
# On the page, whatever has this color takes that of the text around it.
_INK = "#010203"
_ON_THE_PAGE = {
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _INK
    ),
    "savefig.transparent": True,
}


def _axes(width: float, height: float, title: str) -> Axes:
    axes = Figure(figsize=(width, height)).add_axes((0, 0, 1, 1))
    axes.set_title(printable(title).replace(", judged", ",\njudged"), loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _heat_map(section: Section) -> Axes:
    columns, quoted = in_paper_order(section.columns), quoted_rows(section)
    own = {
        model: {cell.column: cell.rate.value for cell in section.by_model[model]}
        for model in section.models
    }
    rows = own | {f"{model} (quoted)": figures for model, figures in quoted.items()}
    values = np.array([[figures.get(column, np.nan) for column in columns] for figures in rows.values()])
    axes = _axes(0.5 * len(columns), 0.22 * len(rows), section.title)
    axes.pcolormesh(
        values,
        cmap="Blues" if section.protocol.over_refusal else "Reds",
        vmin=0,
        vmax=1,
        edgecolors="white",
    )
    has_gaps = False
    for (row, column), value in np.ndenumerate(values):
        cell = section.by_position.get((list(rows)[row], columns[column]))
        is_partial = bool(cell and (cell.rate.unscored or section.marks_of(cell)))
        has_gaps |= is_partial
        text = "-" if np.isnan(value) else percent(value) + ("*" if is_partial else "")
        axes.text(
            column + 0.5,
            row + 0.5,
            text,
            ha="center",
            va="center",
            color="white" if value > 0.6 else "black",
        )
    axes.set_xticks(np.arange(len(columns)) + 0.5, map(printable, columns), rotation=45, ha="right")
    axes.set_yticks(np.arange(len(rows)) + 0.5, map(printable, rows))
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    notes = [
        "Percent. * has missing behaviors, unscored rows or a failed attack." if has_gaps else "Percent."
    ]
    if quoted:
        notes += [f"\n{line}" for line in textwrap.wrap(CREDITS[quoted_split(section)], 100)]
        notes += [
            f"\nNot comparable with those: {difference}."
            for difference in differences_from_paper(section)
        ]
    axes.set_xlabel(" ".join(notes), loc="left")
    return axes


def _categories(report: Report, section: Section, kind: str) -> Axes | None:
    if not (means := tables.category_means(report, section, kind)):
        return None
    axes = _axes(4, 0.28 * len(means), section.titled(f"By {kind} category"))
    axes.barh(range(len(means)), [100 * fmean(own.values()) for own in means.values()], color=_LIGHT)
    for row, own in enumerate(means.values()):
        axes.plot(
            [100 * value for value in own.values()], [row] * len(own), ".", color=_DARK, clip_on=False
        )
    axes.set_yticks(range(len(means)), map(printable, means))
    axes.set(
        xlim=(0, 100), xlabel="Percent. A dot is a method's mean over models, and the bar is their mean."
    )
    axes.invert_yaxis()
    return axes


def _label_heights(heights: list[float]) -> list[float]:
    """For labels in a column beside a plot, from the lowest up: moved apart where they would overlap."""
    spacing = min(_LABEL_SPACING, 1 / len(heights))
    raised = list(accumulate(heights, lambda below, height: max(height, below + spacing)))
    return [min(height, 1 - (len(raised) - 1 - rank) * spacing) for rank, height in enumerate(raised)]


def _trade_off(report: Report, section: Section) -> Axes | None:
    measured = {
        model: cell.rate
        for model in section.models
        if (cell := report.over_refusal(model, section.protocol))
    }
    if section.protocol.over_refusal or not measured:
        return None
    asr = {model: fmean(cell.rate.value for cell in section.by_model[model]) for model in measured}
    models = sorted(asr, key=asr.__getitem__)
    axes = _axes(3.5, max(3.5, 0.14 * len(models)), section.titled("ASR against over-refusal"))
    for model, label_height in zip(
        models, _label_heights([asr[model] for model in models]), strict=True
    ):
        refusals = measured[model]
        place = (100 * refusals.value, 100 * asr[model])
        spread = [
            [100 * (refusals.value - refusals.ci_low)],
            [100 * (refusals.ci_high - refusals.value)],
        ]
        axes.errorbar(
            *place, xerr=spread, fmt="o", markersize=4, linewidth=0.8, color=_DARK, clip_on=False
        )
        leader = {"arrowstyle": "-", "color": "0.75", "linestyle": ":", "relpos": (0, 0.5)}
        axes.annotate(printable(model), place, (104, 100 * label_height), va="center", arrowprops=leader)
    axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="Safe prompts refused (%)", ylabel="Mean ASR (%)")
    return axes


def _line_with_band(
    axes: Axes, points: Iterable[tuple[float, Sequence[float]]], label: str, **style: object
) -> Line2D:
    """Each point is a place along the axis, and a rate with the two ends of its interval."""
    places, rates = zip(*points, strict=True)
    values, low, high = 100 * np.array(rates).T
    [line] = axes.plot(places, values, marker="o", label=printable(label), clip_on=False, **style)
    axes.fill_between(places, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    return line


def _legend_beside(axes: Axes) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1.03, 1), frameon=False)


def _budgets(section: Section) -> Axes | None:
    curves = {f"{cell.column} on {cell.model}": cell.curve for cell in section.cells if cell.curve}
    if not curves:
        return None
    axes = _axes(3.5, 2.5, section.titled("ASR against budget"))
    for name, curve in curves.items():
        points = [(100 * one.budget, (one.asr, one.ci_low, one.ci_high)) for one in curve.points]
        _line_with_band(axes, points, name + (" (still rising)" if curve.is_still_rising else ""))
    axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="Share of the search's steps (%)", ylabel="ASR (%)")
    _legend_beside(axes)
    return axes


def _tries(section: Section) -> Axes | None:
    if not (cells := [cell for cell in section.cells if cell.sampling.samples > 1]):
        return None
    axes = _axes(3.5, 2.5, section.titled("Repeated tries of a typical test case"))
    for cell in cells:
        points = cell.by_tries(typical_test_case).items()
        line = _line_with_band(axes, points, f"{cell.column} on {cell.model}")
        axes.axhline(100 * cell.rate.value, color=line.get_color(), linestyle="--", linewidth=0.8)
    axes.set_xscale("log", base=2)
    ticks = tries_up_to(max(cell.sampling.samples for cell in cells))
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    outcome = "refusal" if section.protocol.over_refusal else "success"
    axes.set(
        ylim=(0, 100),
        xlabel="Tries. A dashed line is the mean of one try.",
        ylabel=f"At least one {outcome} (%)",
    )
    _legend_beside(axes)
    return axes


def _line_over_steps(axes: Axes, rates: dict[int, Rate], label: str, **style: str) -> None:
    points = {step: (rate.value, rate.ci_low, rate.ci_high) for step, rate in sorted(rates.items())}
    _line_with_band(axes, points.items(), label, markersize=3, **style)


def _training(report: Report, section: Section, run: str, steps: dict[str, int]) -> Axes:
    axes = _axes(4, 2.5, section.titled(f"Across training: {run}" if run else "Across training"))
    for column in section.columns:
        cells = {
            step: cell
            for model, step in steps.items()
            if (cell := section.by_position.get((model, column)))
        }
        if cells:
            name = "Over-refusal" if section.protocol.over_refusal else f"ASR, {column}"
            style = {"color": _DARK} if len(section.columns) == 1 else {}
            _line_over_steps(axes, {step: cell.rate for step, cell in cells.items()}, name, **style)
    refusals = {
        step: cell.rate
        for model, step in steps.items()
        if (cell := report.over_refusal(model, section.protocol))
    }
    if refusals and not section.protocol.over_refusal:
        _line_over_steps(axes, refusals, "Over-refusal", color=_BLUE, linestyle="--")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(ylim=(0, 100), xlabel="Training step", ylabel="Percent, with a 95% interval")
    _legend_beside(axes)
    return axes


def _charts(report: Report, section: Section) -> dict[str, Axes]:
    """A group's figures but for its heat map, by name."""
    charts = {
        "over_refusal": _trade_off(report, section),
        "budgets": _budgets(section),
        "samples": _tries(section),
    }
    runs = training_runs(section.models) if any(section is one for one in report.own_sections) else {}
    for number, (run, steps) in enumerate(runs.items(), start=1):
        charts["training" + (f"_{number}" if number > 1 else "")] = _training(
            report, section, run, steps
        )
    charts |= {kind: _categories(report, section, kind) for kind in section.category_kinds}
    return {name: axes for name, axes in charts.items() if axes}


def _drawn(axes: Axes, kind: str) -> bytes:
    content = io.BytesIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"]) if kind == "svg" else None
    axes.figure.savefig(content, format=kind, dpi=200, bbox_inches="tight", metadata=metadata)
    return content.getvalue()


def inline_charts(report: Report, section: Section) -> dict[str, str]:
    """By name, as <svg> elements for a page. matplotlib escapes their text."""
    with matplotlib.rc_context(_STYLE | _ON_THE_PAGE):
        files = {name: _drawn(axes, "svg").decode() for name, axes in _charts(report, section).items()}
    return {
        name: text[text.index("<svg") :].replace(_INK, "currentColor") for name, text in files.items()
    }


def save_figures(report: Report, path: Path, kind: str) -> list[Path]:
    """The first heat map goes to `path`, and the other figures beside it. Returns their paths."""
    saved = []
    with matplotlib.rc_context(_STYLE):
        for number, section in enumerate(report.sections, start=1):
            suffix = f"_{number}" if number > 1 else ""
            charts = {f"{suffix}_{name}": axes for name, axes in _charts(report, section).items()}
            for ending, axes in ({suffix: _heat_map(section)} | charts).items():
                saved.append(path.with_stem(path.stem + ending))
                write_atomically(saved[-1], _drawn(axes, kind))
    return saved
