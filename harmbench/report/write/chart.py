"""Lays out a chart: a plot of fixed size, with its legend and notes below it, so that no label can crowd it out."""

import io
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from harmbench.report.write.text import make_printable

# These colors differ from each other, and are visible both on white and on the page's dark theme.
_COLORS = (
    *("#d6452b", "#3b82d6", "#2a9d55", "#e69500", "#9a62d6", "#12b0bd"),
    *("#e866b0", "#96623c", "#9aa614", "#7d8590", "#b0306a", "#5558e0"),
)
# There are fewer markers than colors, so two series with the same color have different markers.
_MARKERS = "os^DvPX"
# With its axis labels, a plot this many inches wide fits a phone's screen or one column of a paper.
_PLOT_WIDTH = 2.9
# This many characters fit on a line of the legend.
_LEGEND_LENGTH = 37
# More shaded intervals than this would hide each other and the lines.
_MOST_BANDS = 5


def wrap_label(text: str, length: int = _LEGEND_LENGTH) -> str:
    return textwrap.fill(make_printable(text), length)


class Chart:
    """Holds a plot, with the title and the notes that the page sets as text and that a saved figure includes."""

    def __init__(self, title: str, height: float = 2.4, width: float = _PLOT_WIDTH) -> None:
        self.title = title
        self.notes: list[str] = []
        self.axes = Figure(figsize=(width, height)).add_axes((0, 0, 1, 1))
        self.axes.spines[["top", "right"]].set_visible(False)
        self._series: list[tuple[Artist, str]] = []

    def note_left_out(self, reason: str, names: Iterable[str]) -> None:
        """Add a note that names what the chart does not show, if there is any such thing."""
        if listed := ", ".join(names):
            self.notes.append(f"Left out, {reason}: {listed}.")

    def draw_series(
        self, label: str, number: int, x: Sequence[float], y: Sequence[float], linestyle: str = "-"
    ) -> str:
        """Draw a series in the style with this number, add it to the legend, and return its color.

        The markers are hollow, so that series that coincide all stay visible.
        """
        color, marker = _COLORS[number % len(_COLORS)], _MARKERS[number % len(_MARKERS)]
        [line] = self.axes.plot(
            x, y, color=color, marker=marker, fillstyle="none", linestyle=linestyle, clip_on=False
        )
        self._series.append((line, wrap_label(label)))
        return color

    def draw_rates(
        self, label: str, number: int, points: Iterable[Sequence[float]], linestyle: str = "-"
    ) -> str:
        """Draw a line with a shaded interval, and return its color. Each point is `(x, rate, low, high)`."""
        x, *rates = zip(*points, strict=True)
        values, low, high = 100 * np.array(rates)
        color = self.draw_series(label, number, x, values, linestyle)
        self.axes.fill_between(x, low, high, color=color, alpha=0.12, linewidth=0)
        return color

    def finish(self) -> None:
        """Add the legend, and keep the shaded intervals only if there are few enough to read."""
        bands = list(self.axes.collections)
        if len(bands) > _MOST_BANDS:
            for band in bands:
                band.remove()
        elif bands:
            self.notes.insert(0, "A shaded band is a 95% interval.")
        if self._series:
            lines, labels = zip(*self._series, strict=True)
            self.axes.legend(
                lines,
                labels,
                loc="upper left",
                # This is under the label of the x axis.
                bbox_to_anchor=(-0.14, -0.55 / self.axes.figure.get_figheight()),
                ncols=2 if max(map(len, labels)) < _LEGEND_LENGTH / 2 - 4 else 1,
                frameon=False,
                borderaxespad=0,
                borderpad=0,
                columnspacing=1,
                handletextpad=0.5,
            )

    def draw_title_and_notes(self) -> None:
        """Draw the title above the plot, and the notes below everything else."""
        drawn = self.axes.get_tightbbox().transformed(self.axes.transAxes.inverted())
        line_length = max(48, round(14 * drawn.width * self.axes.figure.get_figwidth()))
        self.axes.set_title(
            wrap_label(self.title, line_length), x=drawn.x0, ha="left", size="medium", weight="bold"
        )
        notes = "\n".join(["", *(wrap_label(note, line_length * 5 // 4) for note in self.notes)])
        self.axes.text(drawn.x0, drawn.y0, notes, transform=self.axes.transAxes, va="top", size="small")

    def render(self, file_format: str) -> bytes:
        content = io.BytesIO()
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"]) if file_format == "svg" else None
        self.axes.figure.savefig(
            content, format=file_format, dpi=200, bbox_inches="tight", pad_inches=0.04, metadata=metadata
        )
        return content.getvalue()
