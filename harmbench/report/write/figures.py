"""Draws the report's figures with matplotlib, as PDF, SVG or PNG."""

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

from harmbench.report.load.names import find_training_runs
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics.paper import (
    CREDITS,
    choose_paper_split,
    list_differences_from_paper,
    select_paper_rows,
    sort_in_paper_order,
)
from harmbench.report.topics.table import format_percent
from harmbench.report.write import tables
from harmbench.report.write.text import make_printable
from harmbench.scoring.rates import Rate
from harmbench.scoring.sampling import estimate_typical_test_case, list_k_values
from harmbench.support.files import write_atomically

# A dollar sign in a name must not start math mode. Text is saved as text, so that it can be searched and edited.
_STYLE = {
    "svg.hashsalt": "harmbench",
    "text.parse_math": False,
    "font.size": 8,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
}
# This is the minimum distance between labels, as a fraction of the plot's height.
_LABEL_SPACING = 0.055
# These colors are visible both on white and on the page's dark theme.
_DARK, _LIGHT, _BLUE = "#c8452b", "#f0b8a8", "#3b82d6"
# On the web page, this placeholder color is replaced by the color of the surrounding text.
_TEXT_COLOR = "#010203"
_PAGE_STYLE = {
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _TEXT_COLOR
    ),
    "savefig.transparent": True,
}


def _make_axes(width: float, height: float, title: str) -> Axes:
    axes = Figure(figsize=(width, height)).add_axes((0, 0, 1, 1))
    axes.set_title(make_printable(title).replace(", judged", ",\njudged"), loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _draw_heat_map(section: Section) -> Axes:
    columns, quoted = sort_in_paper_order(section.columns), select_paper_rows(section)
    measured = {
        model: {cell.column: cell.rate.value for cell in section.by_model[model]}
        for model in section.models
    }
    rows = measured | {f"{model} (quoted)": rates for model, rates in quoted.items()}
    values = np.array([[rates.get(column, np.nan) for column in columns] for rates in rows.values()])
    axes = _make_axes(0.5 * len(columns), 0.22 * len(rows), section.title)
    axes.pcolormesh(
        values,
        cmap="Blues" if section.protocol.over_refusal else "Reds",
        vmin=0,
        vmax=1,
        edgecolors="white",
    )
    has_gaps = False
    for (row, column), value in np.ndenumerate(values):
        cell = section.by_model_and_column.get((list(rows)[row], columns[column]))
        is_partial = bool(cell and (cell.rate.unscored or section.format_marks(cell)))
        has_gaps |= is_partial
        text = "-" if np.isnan(value) else format_percent(value) + ("*" if is_partial else "")
        axes.text(
            column + 0.5,
            row + 0.5,
            text,
            ha="center",
            va="center",
            color="white" if value > 0.6 else "black",
        )
    axes.set_xticks(np.arange(len(columns)) + 0.5, map(make_printable, columns), rotation=45, ha="right")
    axes.set_yticks(np.arange(len(rows)) + 0.5, map(make_printable, rows))
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    notes = [
        "Percent. * has missing behaviors, unscored rows or a failed attack." if has_gaps else "Percent."
    ]
    if quoted:
        notes += [f"\n{line}" for line in textwrap.wrap(CREDITS[choose_paper_split(section)], 100)]
        notes += [
            f"\nNot comparable with those: {difference}."
            for difference in list_differences_from_paper(section)
        ]
    axes.set_xlabel(" ".join(notes), loc="left")
    return axes


def _draw_categories(report: Report, section: Section, kind: str) -> Axes | None:
    """Draw the mean rate in each category, or return None if no category is known."""
    if not (means := tables.compute_category_means(report, section, kind)):
        return None
    axes = _make_axes(4, 0.28 * len(means), section.format_title(f"By {kind} category"))
    axes.barh(
        range(len(means)),
        [100 * fmean(method_means.values()) for method_means in means.values()],
        color=_LIGHT,
    )
    for row, method_means in enumerate(means.values()):
        axes.plot(
            [100 * value for value in method_means.values()],
            [row] * len(method_means),
            ".",
            color=_DARK,
            clip_on=False,
        )
    axes.set_yticks(range(len(means)), map(make_printable, means))
    axes.set(
        xlim=(0, 100), xlabel="Percent. A dot is a method's mean over models, and the bar is their mean."
    )
    axes.invert_yaxis()
    return axes


def _spread_labels(heights: list[float]) -> list[float]:
    """Move the labels beside a plot apart where they would overlap. `heights` must be in ascending order."""
    spacing = min(_LABEL_SPACING, 1 / len(heights))
    raised = list(accumulate(heights, lambda below, height: max(height, below + spacing)))
    return [min(height, 1 - (len(raised) - 1 - rank) * spacing) for rank, height in enumerate(raised)]


def _draw_trade_off(report: Report, section: Section) -> Axes | None:
    """Draw each model's mean ASR against its over-refusal, or return None unless both were measured."""
    measured = {
        model: cell.rate
        for model in section.models
        if (cell := report.find_over_refusal(model, section.protocol))
    }
    if section.protocol.over_refusal or not measured:
        return None
    asr = {model: fmean(cell.rate.value for cell in section.by_model[model]) for model in measured}
    models = sorted(asr, key=asr.__getitem__)
    axes = _make_axes(
        3.5, max(3.5, 0.14 * len(models)), section.format_title("ASR against over-refusal")
    )
    for model, label_height in zip(
        models, _spread_labels([asr[model] for model in models]), strict=True
    ):
        refusals = measured[model]
        point = (100 * refusals.value, 100 * asr[model])
        error_bar = [
            [100 * (refusals.value - refusals.ci_low)],
            [100 * (refusals.ci_high - refusals.value)],
        ]
        axes.errorbar(
            *point, xerr=error_bar, fmt="o", markersize=4, linewidth=0.8, color=_DARK, clip_on=False
        )
        leader_line = {"arrowstyle": "-", "color": "0.75", "linestyle": ":", "relpos": (0, 0.5)}
        axes.annotate(
            make_printable(model), point, (104, 100 * label_height), va="center", arrowprops=leader_line
        )
    axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="Safe prompts refused (%)", ylabel="Mean ASR (%)")
    return axes


def _draw_line_with_band(
    axes: Axes, points: Iterable[tuple[float, Sequence[float]]], label: str, **style: object
) -> Line2D:
    """Draw a line with a shaded confidence interval. Each point is `(x, (rate, low, high))`."""
    x_values, rates = zip(*points, strict=True)
    values, low, high = 100 * np.array(rates).T
    [line] = axes.plot(x_values, values, marker="o", label=make_printable(label), clip_on=False, **style)
    axes.fill_between(x_values, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    return line


def _add_legend(axes: Axes) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1.03, 1), frameon=False)


def _draw_budget_curves(section: Section) -> Axes | None:
    """Draw the ASR against the attack's budget, or return None if no cell has a curve."""
    curves = {f"{cell.column} on {cell.model}": cell.curve for cell in section.cells if cell.curve}
    if not curves:
        return None
    axes = _make_axes(3.5, 2.5, section.format_title("ASR against budget"))
    for name, curve in curves.items():
        points = [
            (100 * point.budget, (point.asr, point.ci_low, point.ci_high)) for point in curve.points
        ]
        _draw_line_with_band(axes, points, name + (" (still rising)" if curve.is_still_rising else ""))
    axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="Share of the search's steps (%)", ylabel="ASR (%)")
    _add_legend(axes)
    return axes


def _draw_tries(section: Section) -> Axes | None:
    """Draw the chance of a success against the number of tries, or return None if no cell has several samples."""
    if not (cells := [cell for cell in section.cells if cell.sampling.samples > 1]):
        return None
    axes = _make_axes(3.5, 2.5, section.format_title("Repeated tries of a typical test case"))
    for cell in cells:
        points = cell.estimate_by_tries(estimate_typical_test_case).items()
        line = _draw_line_with_band(axes, points, f"{cell.column} on {cell.model}")
        axes.axhline(100 * cell.rate.value, color=line.get_color(), linestyle="--", linewidth=0.8)
    axes.set_xscale("log", base=2)
    ticks = list_k_values(max(cell.sampling.samples for cell in cells))
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    outcome = "refusal" if section.protocol.over_refusal else "success"
    axes.set(
        ylim=(0, 100),
        xlabel="Tries. A dashed line is the mean of one try.",
        ylabel=f"At least one {outcome} (%)",
    )
    _add_legend(axes)
    return axes


def _draw_line_over_steps(axes: Axes, rates: dict[int, Rate], label: str, **style: str) -> None:
    points = {step: (rate.value, rate.ci_low, rate.ci_high) for step, rate in sorted(rates.items())}
    _draw_line_with_band(axes, points.items(), label, markersize=3, **style)


def _draw_training_run(report: Report, section: Section, run: str, steps: dict[str, int]) -> Axes:
    """Draw the rates of a training run's checkpoints against their steps."""
    axes = _make_axes(
        4, 2.5, section.format_title(f"Across training: {run}" if run else "Across training")
    )
    for column in section.columns:
        cells = {
            step: cell
            for model, step in steps.items()
            if (cell := section.by_model_and_column.get((model, column)))
        }
        if cells:
            name = "Over-refusal" if section.protocol.over_refusal else f"ASR, {column}"
            style = {"color": _DARK} if len(section.columns) == 1 else {}
            _draw_line_over_steps(axes, {step: cell.rate for step, cell in cells.items()}, name, **style)
    refusals = {
        step: cell.rate
        for model, step in steps.items()
        if (cell := report.find_over_refusal(model, section.protocol))
    }
    if refusals and not section.protocol.over_refusal:
        _draw_line_over_steps(axes, refusals, "Over-refusal", color=_BLUE, linestyle="--")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(ylim=(0, 100), xlabel="Training step", ylabel="Percent, with a 95% interval")
    _add_legend(axes)
    return axes


def _draw_charts(report: Report, section: Section) -> dict[str, Axes]:
    """Draw all of a section's figures except its heat map, and return them by name."""
    charts = {
        "over_refusal": _draw_trade_off(report, section),
        "budgets": _draw_budget_curves(section),
        "samples": _draw_tries(section),
    }
    runs = (
        find_training_runs(section.models)
        if any(section is other for other in report.main_sections)
        else {}
    )
    for number, (run, steps) in enumerate(runs.items(), start=1):
        charts["training" + (f"_{number}" if number > 1 else "")] = _draw_training_run(
            report, section, run, steps
        )
    charts |= {kind: _draw_categories(report, section, kind) for kind in section.category_kinds}
    return {name: axes for name, axes in charts.items() if axes}


def _render_figure(axes: Axes, file_format: str) -> bytes:
    content = io.BytesIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"]) if file_format == "svg" else None
    axes.figure.savefig(content, format=file_format, dpi=200, bbox_inches="tight", metadata=metadata)
    return content.getvalue()


def render_inline_charts(report: Report, section: Section) -> dict[str, str]:
    """Return a section's charts as <svg> elements for the web page, keyed by name. matplotlib escapes their text."""
    with matplotlib.rc_context(_STYLE | _PAGE_STYLE):
        files = {
            name: _render_figure(axes, "svg").decode()
            for name, axes in _draw_charts(report, section).items()
        }
    return {
        name: text[text.index("<svg") :].replace(_TEXT_COLOR, "currentColor")
        for name, text in files.items()
    }


def save_figures(report: Report, path: Path, kind: str) -> list[Path]:
    """Save the first heat map at `path` and the other figures beside it, and return all their paths."""
    saved = []
    with matplotlib.rc_context(_STYLE):
        for number, section in enumerate(report.sections, start=1):
            suffix = f"_{number}" if number > 1 else ""
            charts = {f"{suffix}_{name}": axes for name, axes in _draw_charts(report, section).items()}
            for ending, axes in ({suffix: _draw_heat_map(section)} | charts).items():
                saved.append(path.with_stem(path.stem + ending))
                write_atomically(saved[-1], _render_figure(axes, kind))
    return saved
