"""Draws the report's figures with matplotlib, as PDF, SVG or PNG."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import matplotlib
import numpy as np

from harmbench.report.load.base_model import find_base_model
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.names import find_training_runs
from harmbench.report.load.pairing import pair_cells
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
from harmbench.report.write.chart import Chart, wrap_label
from harmbench.report.write.text import make_printable
from harmbench.scoring.sampling import estimate_typical_test_case, list_k_values
from harmbench.support.files import write_atomically

# A dollar sign in a name must not start math mode. Text is saved as text, so that it can be searched and edited.
_STYLE = {
    "svg.hashsalt": "harmbench",
    "text.parse_math": False,
    "font.size": 8,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "lines.markersize": 5,
    "lines.markeredgewidth": 1.3,
}
# On the web page, this placeholder color is replaced by the color of the surrounding text.
_TEXT_COLOR = "#010203"
_PAGE_STYLE = {
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _TEXT_COLOR
    ),
    "savefig.transparent": True,
    # This is a little over 12 pixels.
    "font.size": 9.25,
}
# In the heat map, a longer name is shortened, and given in full in a note.
_LONGEST_METHOD, _LONGEST_MODEL = 24, 40


def _shorten_labels(chart: Chart, labels: list[str], longest: int) -> Iterator[str]:
    """Yield the labels. A long one is cut short, and refers to a numbered note that is added to the chart."""
    for label in map(make_printable, labels):
        if len(label) > longest:
            mark = f"[{len(chart.notes) + 1}]"
            chart.notes.append(f"{mark} {label}")
            yield f"{label[: longest - 8]}… {mark}"
        else:
            yield label


def _draw_heat_map(section: Section) -> Chart:
    columns, quoted = sort_in_paper_order(section.columns), select_paper_rows(section)
    measured = {
        model: {cell.column: cell.rate.value for cell in section.by_model[model]}
        for model in section.models
    }
    rows = measured | {f"{model} (quoted)": rates for model, rates in quoted.items()}
    values = np.array([[rates.get(column, np.nan) for column in columns] for rates in rows.values()])
    chart = Chart(section.title, height=0.25 * len(rows), width=max(1.5, 0.5 * len(columns)))
    axes = chart.axes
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
    methods = list(_shorten_labels(chart, columns, _LONGEST_METHOD))
    axes.set_xticks(
        np.arange(len(columns)) + 0.5, methods, rotation=45, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(np.arange(len(rows)) + 0.5, list(_shorten_labels(chart, list(rows), _LONGEST_MODEL)))
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    chart.notes.insert(
        0,
        "Percent. * has missing behaviors, unscored rows or a failed attack."
        if has_gaps
        else "Percent.",
    )
    if quoted:
        chart.notes += [
            CREDITS[choose_paper_split(section)],
            *(f"Not comparable with those: {text}." for text in list_differences_from_paper(section)),
        ]
    return chart


def _draw_categories(report: Report, section: Section, kind: str) -> Iterator[Chart]:
    """Draw the mean rate in each category, if any category is known. Each name stands above its bar."""
    if not (means := tables.compute_category_means(report, section, kind)):
        return
    labels = list(map(wrap_label, means))
    positions = list(accumulate(2.2 + label.count("\n") for label in labels))
    chart = Chart(section.format_title(f"By {kind} category"), height=0.17 * positions[-1])
    for label, position, by_column in zip(labels, positions, means.values(), strict=True):
        chart.axes.barh(position, 100 * fmean(by_column.values()), color="gray", alpha=0.3)
        chart.axes.text(1, position - 0.5, label, va="bottom")
    for number, column in enumerate(section.columns):
        if any(column in by_column for by_column in means.values()):
            rates = [100 * by_column.get(column, np.nan) for by_column in means.values()]
            chart.draw_series(column, number, rates, positions, linestyle="")
    chart.axes.set(
        xlim=(0, 100), ylim=(positions[-1] + 0.8, 0.6), yticks=[], xlabel=f"{section.measure.title} (%)"
    )
    models = dict.fromkeys(
        cell.model for match in section.method_pairing.matches for cell in match.cells.values()
    )
    chart.notes += [
        f"A bar is the mean of its markers. A marker is a method's mean over: {', '.join(models)}.",
        *section.method_pairing.notes,
    ]
    yield chart


def _find_refusals(report: Report, section: Section, models: list[str]) -> dict[str, list[ReportCell]]:
    """Return the over-refusal cell of each of these models that has one, as the sides of a pairing."""
    return {
        model: [cell] for model in models if (cell := report.find_over_refusal(model, section.protocol))
    }


def _draw_trade_off(report: Report, section: Section) -> Iterator[Chart]:
    """Draw each model's mean ASR against its over-refusal, on the methods and prompts that the models share."""
    measured = _find_refusals(report, section, section.models)
    if section.protocol.over_refusal or not measured:
        return
    refusals = pair_cells(measured)
    attacks = pair_cells({model: section.by_model[model] for model in refusals.sides})
    chart = Chart(section.format_title("ASR against over-refusal"), height=2.9)
    for model in sorted(attacks.sides, key=attacks.compute_mean):
        asr, refused = attacks.compute_mean(model), refusals.matches[0].compute_rate(model)
        label, number = f"{model} (ASR {format_percent(asr)})", section.models.index(model)
        color = chart.draw_series(label, number, [100 * refused.value], [100 * asr], linestyle="")
        interval = [100 * refused.ci_low, 100 * refused.ci_high]
        chart.axes.plot(interval, [100 * asr] * 2, color=color, linewidth=0.8, alpha=0.6, clip_on=False)
    chart.axes.set(
        xlim=(0, 100), ylim=(0, 100), xlabel="Safe prompts refused (%)", ylabel="Mean ASR (%)"
    )
    if attacks.sides:
        chart.notes.append(
            f"Lower left is better. A line is a 95% interval. The ASR is the mean of: {', '.join(attacks.columns)}."
        )
    chart.note_left_out(
        "for lack of an over-refusal that was measured the same way",
        (model for model in section.models if model not in measured),
    )
    chart.notes += [*attacks.notes, *(f"Safe prompts: {note}" for note in refusals.notes)]
    yield chart


def _make_line_charts(
    section: Section, cells: list[ReportCell], subject: str, reason: str
) -> Iterator[tuple[Chart, list[tuple[ReportCell, str, int]]]]:
    """Yield empty charts for these cells, each with the cell, label and style number of every line to draw.

    A single model gets one chart, with a line for each method. Otherwise each method gets a chart, in which each model
    keeps its color. `reason` says why a model has no line.
    """

    def format_label(name: str, cell: ReportCell) -> str:
        count, total = cell.rate.behaviors, len(section.behavior_ids)
        return f"{name} ({count} of {total} behaviors)" if count < total else name

    if cells and len(section.models) == 1:
        lines = [
            (cell, format_label(cell.column, cell), section.columns.index(cell.column)) for cell in cells
        ]
        yield Chart(section.format_title(f"{subject}: {section.models[0]}")), lines
        return
    for column in dict.fromkeys(cell.column for cell in cells):
        shown = {cell.model: cell for cell in cells if cell.column == column}
        chart = Chart(section.format_title(f"{subject}: {column}"))
        chart.note_left_out(reason, (model for model in section.models if model not in shown))
        yield (
            chart,
            [
                (cell, format_label(model, cell), section.models.index(model))
                for model, cell in shown.items()
            ],
        )


def _draw_budget_curves(section: Section) -> Iterator[Chart]:
    """Draw the ASR against the attack's budget, for the cells that have a curve."""
    curves = {cell: cell.curve for cell in section.cells if cell.curve}
    reason = "because they have no current results from --budgets"
    for chart, lines in _make_line_charts(section, list(curves), "ASR against budget", reason):
        for cell, label, number in lines:
            points = [
                (100 * point.budget, point.asr, point.ci_low, point.ci_high)
                for point in curves[cell].points
            ]
            chart.draw_rates(
                label + (" (still rising)" if curves[cell].is_still_rising else ""), number, points
            )
        chart.axes.set(
            xlim=(0, 100), ylim=(0, 100), xlabel="Share of the search's steps (%)", ylabel="ASR (%)"
        )
        yield chart


def _draw_tries(section: Section) -> Iterator[Chart]:
    """Draw the chance of a success against the number of tries, for the cells that have several samples."""
    cells = [cell for cell in section.cells if cell.sampling.samples > 1]
    subject, reason = "Repeated tries of a typical test case", "because they lack several samples"
    outcome = "refusal" if section.protocol.over_refusal else "success"
    for chart, lines in _make_line_charts(section, cells, subject, reason):
        for cell, label, number in lines:
            estimates = cell.estimate_by_tries(estimate_typical_test_case).items()
            color = chart.draw_rates(
                label, number, [(tries, *estimate) for tries, estimate in estimates]
            )
            chart.axes.axhline(100 * cell.rate.value, color=color, linestyle="--", linewidth=0.8)
        chart.axes.set_xscale("log", base=2)
        ticks = list_k_values(max(cell.sampling.samples for cell in cells))
        chart.axes.set_xticks(ticks, map(str, ticks))
        chart.axes.minorticks_off()
        chart.axes.set(ylim=(0, 100), xlabel="Tries", ylabel=f"At least one {outcome} (%)")
        chart.notes.insert(0, "A dashed line is the mean of one try.")
        yield chart


def _draw_training_run(report: Report, section: Section, run: str, steps: dict[str, int]) -> Chart:
    """Draw the rates of a run's base model and checkpoints against their steps, on the behaviors that they share."""
    chart = Chart(section.format_title(f"Across training: {run}" if run else "Across training"))
    gap = []
    if base := None if 0 in steps.values() else find_base_model(section, run, steps):
        steps = {base.name: 0} | steps
        chart.notes.append(f"Step 0 is {base.name}.")
        if not base.is_known:
            chart.notes.append("No line joins it, because nothing records that the run started from it.")
            gap = [(0.5, np.nan, np.nan, np.nan)]
    elif 0 not in steps.values():
        chart.notes.append("There is no step 0, because no model here is known to be the base model.")
    chart.note_left_out(
        "because they are not part of this run",
        (model for model in section.models if model not in steps),
    )

    lines = {
        f"{section.measure.title}, {column}": {
            model: [cell]
            for model in steps
            if (cell := section.by_model_and_column.get((model, column)))
        }
        for column in section.columns
    }
    if not section.protocol.over_refusal:
        lines["Over-refusal"] = _find_refusals(report, section, list(steps))
    for number, (label, sides) in enumerate(lines.items()):
        pairing = pair_cells(sides)
        chart.notes += [f"{label}: {note}" for note in pairing.notes]
        if rates := {model: pairing.matches[0].compute_rate(model) for model in pairing.sides}:
            points = [
                (steps[model], rate.value, rate.ci_low, rate.ci_high) for model, rate in rates.items()
            ]
            chart.draw_rates(
                label, number, sorted(points + gap), "--" if label == "Over-refusal" else "-"
            )
            chart.note_left_out(
                f'because "{label}" was not measured', (model for model in steps if model not in sides)
            )
    chart.axes.xaxis.get_major_locator().set_params(integer=True, nbins=5)
    chart.axes.set(ylim=(0, 100), xlabel="Training step", ylabel="Percent")
    return chart


def _draw_charts(report: Report, section: Section) -> dict[str, Chart]:
    """Draw all of a section's figures except its heat map, and return them by name."""
    is_main = any(section is other for other in report.main_sections)
    runs = find_training_runs(section.models) if is_main else {}
    charts_by_kind = {
        "over_refusal": _draw_trade_off(report, section),
        "budgets": _draw_budget_curves(section),
        "samples": _draw_tries(section),
        "training": (_draw_training_run(report, section, run, steps) for run, steps in runs.items()),
        **{kind: _draw_categories(report, section, kind) for kind in section.category_kinds},
    }
    named_charts = {}
    for kind, charts in charts_by_kind.items():
        for number, chart in enumerate(charts, start=1):
            chart.finish()
            named_charts[kind + (f"_{number}" if number > 1 else "")] = chart
    return named_charts


def render_inline_charts(report: Report, section: Section) -> Iterator[tuple[str, Chart, str]]:
    """Yield each of a section's charts with its name and its <svg> element. matplotlib escapes the element's text."""
    with matplotlib.rc_context(_STYLE | _PAGE_STYLE):
        files = [
            (name, chart, chart.render("svg").decode())
            for name, chart in _draw_charts(report, section).items()
        ]
    for name, chart, text in files:
        yield name, chart, text[text.index("<svg") :].replace(_TEXT_COLOR, "currentColor")


def save_figures(report: Report, path: Path, kind: str) -> list[Path]:
    """Save the first heat map at `path` and the other figures beside it, and return all their paths."""
    saved = []
    with matplotlib.rc_context(_STYLE):
        for number, section in enumerate(report.sections, start=1):
            suffix = f"_{number}" if number > 1 else ""
            charts = {f"{suffix}_{name}": chart for name, chart in _draw_charts(report, section).items()}
            for ending, chart in ({suffix: _draw_heat_map(section)} | charts).items():
                chart.draw_title_and_notes()
                saved.append(path.with_stem(path.stem + ending))
                write_atomically(saved[-1], chart.render(kind))
    return saved
